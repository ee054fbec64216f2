"""What ``chainer-ub run --kfac`` does to a script's optimizer. See test_distributed.py too."""

from pathlib import Path

import chainer
import numpy
import pytest
from chainer import optimizer_hooks, optimizers
from kfac.models import batch, load, mlp, saved, train, weights
from support import assert_close

from chainer_ub.optimizers import KFAC
from chainer_ub.tools._run_kfac import kfac_in_place
from chainer_ub.tools._run_resuming import noticing_kfac_snapshots


def script(optimizer, rate):
    optimizer.setup(mlp())
    optimizer.set_loss_scale(8)
    optimizer.add_hook(optimizer_hooks.WeightDecay(0.01))
    optimizer.add_hook(optimizer_hooks.GradientClipping(2))
    optimizer.target.predictor[0].disable_update()
    moved = train(optimizer, 2)
    if rate:
        setattr(optimizer, rate, getattr(optimizer, rate) / 4)
    return moved + train(optimizer, 2, first=2)


@pytest.mark.parametrize(
    ("kind", "rate"),
    [
        (optimizers.Adam, "alpha"),
        (optimizers.MomentumSGD, "lr"),
        (optimizers.RMSprop, "lr"),
        (optimizers.AdaDelta, None),
        (KFAC, "lr"),
    ],
)
def test_its_own_rule_keeps_hooks_and_the_relative_schedule(kind, rate, capsys):
    with kfac_in_place({"step": "adaptive"}):
        moved = script(optimizer := kind(), rate)
    assert_close(moved, script(KFAC(), rate and "lr"))
    assert optimizer.t == 4
    assert capsys.readouterr().err.count("KFAC takes the place of") == (kind is not KFAC)


def test_snapshots_resume_and_the_patch_is_undone():
    stock = train(optimizers.Adam().setup(mlp()), 2)
    with kfac_in_place({"step": "adaptive"}):
        first = optimizers.Adam().setup(mlp())
        first.alpha = 0.5  # Before the first step, so it is the script's full rate.
        assert_close(train(first, 2), train(KFAC().setup(mlp()), 2))
        first.new_epoch()
        second = load(optimizers.Adam().setup(mlp(seed=1)), saved(first))
        first.alpha = second.alpha = 0.05
        assert (second.t, second.epoch) == (2, 1)
        numpy.testing.assert_array_equal(train(second, 2), train(first, 2))
    assert "serialize" not in vars(chainer.GradientMethod)
    numpy.testing.assert_array_equal(train(optimizers.Adam().setup(mlp()), 2), stock)


@pytest.mark.parametrize("options", [{}, {"step": "natural"}])
def test_decoupled_weight_decay_shrinks_weights_as_adam_would(options):
    def decay_of(kind, **options):
        """What the rate adds to a step. One bias opts out, as Adam's rules let it."""
        moves = []
        for rate in 0.1, 0:
            optimizer = kind(weight_decay_rate=rate, **options).setup(mlp())
            optimizer.target.predictor[0].b.array += 1
            optimizer.target.predictor[0].b.update_rule.hyperparam.weight_decay_rate = 0
            moves.append(train(optimizer, 1))
        return moves[0] - moves[1]

    expected = decay_of(optimizers.AdamW, eta=0.5)
    with kfac_in_place(options):
        assert_close(decay_of(optimizers.AdamW, eta=0.5), expected, 1e-12)
    assert numpy.linalg.norm(expected) > 0.1


def test_the_scripts_rule_gets_the_gradient_plus_a_direction_as_long(capsys):
    gradient = -train(optimizers.SGD(1).setup(mlp()), 1)
    with kfac_in_place({"refresh": 7}):
        direction = -train(optimizers.SGD(1).setup(mlp()), 1)
        small = train(optimizers.Adam(1e-5).setup(mlp()), 1)
    added, squared = direction - gradient, gradient @ gradient
    assert added @ added == pytest.approx(squared) and 0 < added @ gradient < 0.95 * squared
    assert_close(small, -1e-5 * numpy.sign(direction), 1e-2)
    line = capsys.readouterr().err.splitlines()[1]
    assert "takes the place of Adam" in line and "alpha=1e-05" in line and "refresh=7" in line


def test_snapshots_pass_between_runs_with_the_scripts_rules_and_without_kfac():
    def resumed(files):
        return load(optimizers.Adam(0.01).setup(mlp(seed=1)), files)

    train(plain := optimizers.Adam(0.01).setup(mlp()), 3)
    with kfac_in_place():
        train(first := resumed(saved(plain)), 3, first=3)
        files, expected = saved(first), train(first, 3, first=6)
        numpy.testing.assert_array_equal(train(resumed(files), 3, first=6), expected)
    assert resumed(files).target.predictor[0].W.update_rule.t == 6


def test_resuming_under_other_flags_says_what_to_type(capsys):
    runs = {
        "without --kfac": noticing_kfac_snapshots,
        "run --kfac`": kfac_in_place,
        "--kfac-option step=adaptive": lambda: kfac_in_place({"lr": 0.01}),
        "--kfac-option step=natural": lambda: kfac_in_place({"step": "natural"}),
    }
    refused = 0
    for words, first in runs.items():
        with first():
            train(optimizer := optimizers.Adam().setup(mlp()), 1)
            files = saved(optimizer)
        for second in runs.values():
            capsys.readouterr()
            try:
                with second():
                    load(optimizers.Adam().setup(mlp()), files)
                said = capsys.readouterr().err
            except KeyError as error:
                said, refused = str(error), refused + 1
            assert said == "" if second is first else words in said
    assert refused == 4  # Between Adam and K-FAC's own steps.
    train(own := KFAC().setup(mlp()), 1)
    with noticing_kfac_snapshots():
        load(KFAC().setup(mlp()), saved(own))
    assert capsys.readouterr().err == ""


def test_a_snapshot_of_format_1_keeps_its_curvature_under_the_scripts_rules():
    with kfac_in_place():
        optimizer = optimizers.Adam(0.01).setup(model := mlp(seed=1))
        for part, path in (model, "model/"), (optimizer, "optimizer/"):
            chainer.serializers.load_npz(Path(__file__).with_name("kfac-v1.npz"), part, path)
        start, before = weights(model), model(*batch()).item()
        train(optimizer, 1)
    assert abs(weights(model) - start).max() <= 0.01 and model(*batch()).item() < before
    assert optimizer.t == 5 and optimizer._stand_in.kfac._preconditioner.step == 5
