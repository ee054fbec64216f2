"""The profile, mostly on a clock that moves only when a test says so."""

import copy
import json
import re
import threading
import time
import types

import chainer
import chainer.functions as F
import chainer.links as L
import chainermn
import numpy
import pytest
from ranks import on_ranks
from stand_in_cupy import counting, switched_on
from support import random, settings

import chainer_ub as ub
from chainer_ub.tools._profile import ledger

X, LABELS = random(8, 3, 16, 16), numpy.arange(8) % 2


@pytest.fixture
def spend(monkeypatch):
    """Lets so many milliseconds pass."""
    spent = []
    monkeypatch.setattr(ledger, "time", types.SimpleNamespace(perf_counter=lambda: sum(spent)))
    return lambda milliseconds: spent.append(milliseconds / 1000)


def rows(profile):
    cells = (re.split(r"  +", line) for line in str(profile).splitlines())
    return {first: rest for first, *rest in cells}


def network():
    numpy.random.seed(0)
    layers = L.Convolution2D(3, 8, 3), L.BatchNormalization(8), F.relu, F.arctan, L.Linear(1568, 2)
    return L.Classifier(chainer.Sequential(*layers))


def test_each_millisecond_goes_to_its_row(spend, tmp_path):
    with ub.profile(tmp_path / "timeline.json") as profile:  # The script's classes come later.

        class Slow(chainer.Function):
            def forward(self, inputs):
                spend(4)
                return inputs

            def backward(self, inputs, gradients):
                spend(8)
                return gradients

        class Inner(L.Linear):
            def forward(self, x):
                spend(2)
                return Slow()(Slow()(super().forward(x)))

        class Batches(chainer.dataset.Iterator):
            epoch, epoch_detail, previous_epoch_detail, is_new_epoch = 0, 0, None, False

            def __next__(self):
                spend(16)
                return X, LABELS

        def evaluate(trainer):
            model(X, LABELS)
            spend(100)

        model = L.Classifier(Inner(2))
        optimizer = chainer.optimizers.SGD().setup(model)
        optimizer.add_hook(lambda _: spend(5 if optimizer.t else 900), "slow", "pre")
        updater = chainer.training.StandardUpdater(
            Batches(), optimizer, converter=lambda batch, device: spend(3) or batch
        )
        trainer = chainer.training.Trainer(updater, (4, "iteration"), tmp_path)
        trainer.extend(evaluate)
        trainer.run()
    expected = {"data": 0.019, "backward": 0.016, "forward": 0.01, "update": 0.005, "other": 0}
    assert profile.parts == pytest.approx(expected) and list(profile.parts) == list(expected)
    text, found = str(profile), rows(profile)
    assert re.match(r"3 steps of 50.000 ms. Left out: 0.9\d s for the first, and 0.33 s betw", text)
    assert found["Slow"] == ["2", "8.000", "16.000", "48.0%", f"no: it is defined in {__name__}"]
    assert found["Classifier/predictor"][1:] == ["10.000", "16.000", "52.0%"]
    assert found["LinearFunction"][-1] == "no: it ran outside ub.patch()"
    assert "not ours is Slow, with 48.0% of the time" in text
    events = json.loads((tmp_path / "timeline.json").read_text())
    lengths = [e["dur"] for e in events if e["name"] == "Slow" and e["cat"] == "backward"]
    assert lengths == pytest.approx([8000] * 8, abs=1)


def test_a_loop_with_two_optimizers_and_another_thread(spend):
    models = network(), L.Classifier(L.Linear(2))
    optimizers = [chainer.optimizers.SGD().setup(model) for model in models]
    with ub.profile() as profile:
        for _ in range(3):
            spend(7)
            for model, optimizer in zip(models, optimizers, strict=True):
                model(X, LABELS).backward()
                optimizer.update()
            (thread := threading.Thread(target=lambda: F.cos(X))).start()
            thread.join()
    assert profile.steps == 2 and profile.parts["other"] == pytest.approx(0.007)
    assert rows(profile)["LinearFunction"][0] == "2" and "Cos" not in str(profile)


@pytest.mark.parametrize("kind", [chainer.optimizers.Adam, ub.optimizers.KFAC])
def test_it_changes_no_result_and_leaves_nothing_behind(kind):
    def train(model):
        optimizer = kind().setup(model)
        with ub.patch(), settings(cudnn_deterministic=True):
            for _ in range(3):
                optimizer.update(model, X, LABELS)
        return [param.array for param in model.params()]

    def wrapped():
        apply, update = chainer.FunctionNode.apply, chainer.GradientMethod.update
        return apply, update, chainer.Link.__call__, kind.update, chainer.dataset.Iterator.next

    model = network()
    expected, before = train(copy.deepcopy(model)), wrapped()
    with ub.profile() as profile:
        numpy.testing.assert_equal(train(model), expected)
    assert wrapped() == before and profile.steps == 2
    found = rows(profile)
    assert found["Convolution2DFunction"][-1] == found["BatchNormalization"][-1] == "yes"
    assert found["Arctan"][-1] == "no: we have no kernel for it"
    assert ("K-FAC's factors" in found) == ("Steps taken: 3." in str(profile))
    assert ("K-FAC's directions" in found) == (kind is ub.optimizers.KFAC)


def test_a_block_with_no_step_an_error_and_a_refusal():
    profile = ub.profile()
    assert "with ub.profile()" in str(profile)
    with pytest.raises(chainer.utils.type_check.InvalidType), ub.patch(), profile:
        F.relu(X[0, 0, 0, :2].astype("e"))
        F.matmul(X, X[0, 0, :3])
    assert profile.steps == 0 and "the whole block" in str(profile)
    assert re.match("no: (?!we have no|it ran outside).", rows(profile)["ReLU"][-1])


def test_it_waits_for_a_gpu():
    with switched_on(), counting() as counts:
        link = L.Linear(3, 2).to_device("@cupy:0")
        link(x := link.device.send(random(4, 3)))
        before = counts.synchronizations
        with ub.profile():
            link(x)
    assert counts.synchronizations >= before + 4


@on_ranks(2)
def test_the_exchange_its_bytes_and_a_late_rank():
    for comm, words in (
        (ub.create_communicator("int8", min_size=0), "Exchange: int8 on 2 ranks."),
        (chainermn.create_communicator("naive"), "ChainerMN's own NaiveCommunicator on 2 ranks."),
    ):
        model = L.Classifier(L.Linear(768, 64))
        optimizer = chainermn.create_multi_node_optimizer(chainer.optimizers.SGD(), comm)
        optimizer.setup(model)
        with ub.profile() as profile:
            for _ in range(3):
                time.sleep(0.03 * comm.rank)
                optimizer.update(model, X, LABELS)
        assert profile.steps == 2 and words in str(profile), profile
        assert profile.parts["exchange"] > 0
        if is_ours := hasattr(comm, "stats"):
            sent, raw = (
                count / 2 / 1024 for count in (comm.stats.sent_bytes, comm.stats.raw_bytes)
            )
            assert f"sent {sent:.1f} KiB in place of {raw:.1f} KiB" in str(profile)
        assert ("waiting for ranks" in profile.parts) == is_ours
        assert not comm.rank or profile.parts["other"] >= 0.03


def test_it_says_why_an_update_is_not_one_pass():
    for kind in chainer.optimizers.SGD, chainer.optimizers.AdaDelta:
        optimizer = kind().setup(link := chainer.links.Bias(shape=(1,)))
        with ub.patch(), ub.profile() as profile:
            optimizer.update(lambda link=link: F.sum(link.b))
        said = "AdaDelta's update is not one pass: the rule AdaDeltaRule" in str(profile)
        assert said == (kind is chainer.optimizers.AdaDelta)
