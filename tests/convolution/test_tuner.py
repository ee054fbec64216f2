import contextlib
import io
import random as stdlib_random
import re
import sys

import chainer
import numpy
import pytest
from support import (
    algorithms_used,
    assert_matches_stock,
    entries,
    forget_plans,
    random,
    run_python,
    settings,
    value_and_gradients,
)

import chainer_ub as ub
from chainer_ub.convolution import timing
from chainer_ub.convolution.cpu.direct import Direct
from chainer_ub.convolution.cpu.engine import CpuEngine
from chainer_ub.convolution.cpu.im2col import Im2col
from chainer_ub.convolution.cpu.tiled import Winograd
from chainer_ub.convolution.database import Timing
from chainer_ub.convolution.verification import Probe

convolution_2d = ub.functions.convolution_2d


def arrays(batch=8, height=12, width=12):
    return random(batch, 8, height, width), random(8, 8, 3, 3)


def step(*shape):
    return value_and_gradients(convolution_2d, arrays(*shape), pad=1)


def sizes_in_plans():
    return {segment.option.size for entry in entries() for segment in entry.plan.segments}


@pytest.mark.parametrize(
    ("policy", "sizes"),
    [("all", {1, 2, 3, 4, 5, 6}), ("power_of_two", {1, 2, 4, 6}), ("undivided", {6})],
)
def test_a_policy_names_the_sizes_measured(policy, sizes, timed, thorough):
    with settings(ub_batch_policy=policy):
        assert_matches_stock(convolution_2d, arrays(6), pad=1)
    assert {setup.size for _, setup in timed} == sizes
    assert sizes_in_plans() <= sizes


def test_each_pass_gets_the_plan_that_its_times_favour(monkeypatch, thorough):
    winners = {
        "forward": ("winograd", 2),
        "backward-data": ("im2col", 1),
        "backward-filter": ("direct", 4),
    }

    def fake(engine, task, setup, *rest):
        wins = winners[str(task.kind)] == (setup.algorithm.name, setup.size)
        return Timing(0.0, setup.size * (1e-7 if wins else 1.2e-7))

    monkeypatch.setattr(timing, "_time", fake)
    assert_matches_stock(convolution_2d, arrays(), pad=1)
    plans = {
        str(e.task.kind): [(o.algorithm, o.size) for o, _ in e.plan.segments] for e in entries()
    }
    assert plans == {kind: [winner] for kind, winner in winners.items()}


@pytest.mark.parametrize("policy", ["all", "power_of_two", "undivided"])
def test_short_batches_are_not_timed(policy, timed):
    with settings(ub_batch_policy=policy):
        step(12)
        timed.clear()
        for batch in range(1, 12):
            assert_matches_stock(convolution_2d, arrays(batch), pad=1)
    assert timed == []


def test_changing_image_sizes_are_timed_once_per_doubling_of_area(timed):
    tuning_steps = 0
    for height, width in numpy.random.default_rng(0).integers(16, 45, (60, 2)):
        timed.clear()
        step(2, height, width)
        tuning_steps += bool(timed)
    assert tuning_steps == 3 + 1  # Once more where the layer stops being tiny.


def test_a_growing_batch_is_timed_once_per_doubling(timed):
    tuned = []
    for batch in range(5, 40):
        timed.clear()
        step(batch)
        tuned += [batch] * bool(timed)
    assert tuned[:1] == [5] and len(tuned) <= 5  # Once more where the layer stops being tiny.


def test_a_warm_database_needs_no_timing_and_gives_the_same_plans(timed):
    step()
    before = entries()
    timed.clear()
    forget_plans()
    step()
    assert timed == []
    assert entries() == before


def test_a_slow_algorithm_is_not_timed_at_every_size(monkeypatch, thorough):
    seen = {}

    def fake(engine, task, setup, *rest):
        seen[setup.algorithm.name, setup.size] = None
        return Timing(0.0, setup.size * (1e-6 if setup.algorithm.name == "im2col" else 1e-7))

    monkeypatch.setattr(timing, "_time", fake)
    convolution_2d(*arrays(32), pad=1)
    assert [size for name, size in seen if name == "im2col"] == [1, 2]
    assert [size for name, size in seen if name == "direct"] == [1, 2, 4, 8, 16, 32]


def test_tuning_leaves_the_global_random_state_alone():
    before = numpy.random.get_state(), stdlib_random.getstate()
    step()
    numpy.testing.assert_equal((numpy.random.get_state(), stdlib_random.getstate()), before)


def break_algorithm(monkeypatch, algorithm, value):
    @contextlib.contextmanager
    def open_(self, series):
        yield lambda x, y: None if value is None else (x, series.w, y)[series.task.kind].fill(value)

    monkeypatch.setattr(algorithm, "open", open_)


@pytest.mark.parametrize("value", [0, numpy.nan, None])
def test_a_wrong_algorithm_is_refused_even_when_the_first_data_are_zeros(monkeypatch, value):
    break_algorithm(monkeypatch, Winograd, value)
    for _ in ("cold", "warm"):
        with pytest.warns(RuntimeWarning, match="will not use winograd for convolution .8->8"):
            value_and_gradients(convolution_2d, [0 * a for a in arrays()], pad=1)
        assert_matches_stock(convolution_2d, arrays(), pad=1)
        assert "winograd" not in algorithms_used()
        forget_plans()


def test_layers_that_differ_by_whole_vectors_of_channels_share_a_comparison(monkeypatch):
    compared, compare = [], Probe.error
    monkeypatch.setattr(Probe, "error", lambda *given: compared.append(given[1]) or compare(*given))
    with settings(cudnn_deterministic=True):
        for channels, is_new in (48, True), (64, False), (256, False), (65, True):
            compared.clear()
            convolution_2d(random(1, channels, 3, 3), random(4, channels, 1, 1))
            assert bool(compared) == is_new


def test_the_reference_runs_when_every_algorithm_is_wrong(monkeypatch):
    for algorithm in (Winograd, Im2col, Direct):
        break_algorithm(monkeypatch, algorithm, 0)
    with pytest.warns(RuntimeWarning, match="will not use"):
        assert_matches_stock(convolution_2d, arrays(), pad=1)
    assert algorithms_used() == {"reference"}


def test_an_interrupted_tuning_leaves_things_usable(monkeypatch):
    original, calls = timing._time, []

    def interrupt_once(*arguments):
        calls.append(None)
        if len(calls) == 3:
            raise KeyboardInterrupt
        return original(*arguments)

    monkeypatch.setattr(timing, "_time", interrupt_once)
    with pytest.raises(KeyboardInterrupt):
        step()
    assert_matches_stock(convolution_2d, arrays(), pad=1)


def test_deterministic_plans_ignore_all_timings(monkeypatch, timed):
    with settings(cudnn_deterministic=True):
        first, plans = step(), entries()
    assert timed == []
    monkeypatch.setattr(
        timing, "_time", lambda engine, task, setup, *_: Timing(0.0, setup.size**2.0)
    )
    step()
    forget_plans()
    with settings(cudnn_deterministic=True):
        numpy.testing.assert_equal(step(), first)
    assert entries() == plans


DETERMINISTIC_RUN = """
import hashlib, chainer, numpy, chainer_ub as ub
chainer.global_config.cudnn_deterministic = True
numpy.random.seed(0)
C = ub.links.Convolution2D
model = chainer.Sequential(C(3, 32, 5), C(32, 32, 3), C(32, 32, 3, groups=32), C(32, 8, 1))
optimizer = chainer.optimizers.Adam().setup(model)
for chainer.global_config.ub_total_workspace in [None] * 4 + ["600KiB"] * 4:
    x = numpy.random.rand(9, 3, 20, 20).astype("f")
    optimizer.update(lambda: chainer.functions.mean(model(x) ** 2))
assert "total workspace, by cost model" in ub.explain()
print(hashlib.sha256(b"".join(p.array.tobytes() for p in model.params())).hexdigest())
"""


def test_deterministic_runs_repeat_bit_for_bit():
    assert run_python("-c", DETERMINISTIC_RUN).stdout == run_python("-c", DETERMINISTIC_RUN).stdout


@pytest.mark.parametrize("deterministic", [False, True])
def test_an_image_over_the_limit_is_split_by_rows(deterministic):
    with settings(ub_workspace_limit="96KiB", cudnn_deterministic=deterministic):
        assert_matches_stock(convolution_2d, [a.astype("e") for a in arrays(2, 150, 90)], pad=1)
    for entry in entries():
        assert entry.plan.workspace <= 96 * 1024
        assert all(option.bands > 1 for option, _ in entry.plan.segments)
    assert "bands" in ub.explain()


@pytest.mark.parametrize("policy", ["all", "power_of_two", "undivided"])
def test_a_limit_that_nothing_fits_names_the_layer_and_the_least_for_all_its_passes(policy):
    model = chainer.Chain()
    with model.init_scope():
        model.stem = ub.links.Convolution2D(8, 8, 3, pad=1)
    x = chainer.Variable(arrays()[0])

    def train(limit):
        with settings(ub_workspace_limit=limit, ub_batch_policy=policy):
            chainer.functions.sum(model.stem(x) ** 2).backward()

    with pytest.raises(ub.WorkspaceLimitError, match=r"is 16 B.* stem \(8->8 3x3") as caught:
        train(16)
    least = caught.value.least
    assert f"at least {least} bytes" in str(caught.value)
    with pytest.raises(ub.WorkspaceLimitError):
        train(least - 1)
    train(least)
    assert max(entry.plan.workspace for entry in entries()) == least


def test_with_no_limit_tuning_touches_only_the_memory_that_it_tries(monkeypatch):
    def fake(engine, task, setup, operands, memory, *rest):
        untouched.append(int(memory[-1]))
        return Timing(0.0, setup.size * (1e-6 if setup.algorithm.name == "im2col" else 1e-7))

    def marked(self, size, limit):
        return contextlib.nullcontext(numpy.full(size, 7, numpy.uint8))

    untouched = []
    monkeypatch.setattr(timing, "_time", fake)
    monkeypatch.setattr(CpuEngine, "workspace", marked)
    with settings(ub_workspace_limit=None):
        convolution_2d(random(32, 3, 20, 20), random(4, 3, 5, 5))
    assert set(untouched) == {7}


def test_progress_in_a_log(capsys):
    with settings(ub_show_tuning=True):
        step()
        lines = capsys.readouterr().err.splitlines()
        step()
    assert len(lines) == 3
    assert re.fullmatch(
        r"chainer_ub: tuning convolution \(8->8 3x3 .*\) forward took .* s", lines[0]
    )
    assert capsys.readouterr().err == ""


def test_progress_on_a_terminal_erases_itself(monkeypatch):
    terminal = io.StringIO()
    terminal.isatty = lambda: True
    monkeypatch.setattr(sys, "stderr", terminal)
    with settings(ub_show_tuning=True):
        convolution_2d(*arrays())
    assert re.fullmatch(r"chainer_ub: tuning [^\n]*\r\x1b\[K", terminal.getvalue())
