"""Tuning on a made-up machine, whose clock moves by what each call is said to cost."""

import contextlib
import sqlite3

import numpy
import pytest
from support import (
    assert_matches_stock,
    entries,
    forget_plans,
    random,
    run_python,
    settings,
    square,
)

import chainer_ub as ub
from chainer_ub.convolution import runtime, verification
from chainer_ub.convolution.cpu.engine import CpuEngine, current_engine
from chainer_ub.convolution.problem import Operands, Pass
from chainer_ub.convolution.tuner import Constraints

SMALL = square(8, 8, 12, 3, pad=1)


class Machine:
    def __init__(self):
        self.seconds, self.events = 0.0, 0
        self.costs = {"winograd": 1.0, "direct": 1.2, "im2col": 1.4}
        self.delay = lambda event, name: 0.0

    def spend(self, name, seconds):
        self.seconds += seconds + self.delay(self.events, name)
        self.events += 1

    def open(self, algorithm, series):
        """Larger micro-batches are faster."""
        p, size, name = series.task.problem, series.size, algorithm.name
        seconds = 1e-5 + 2e-11 * p.weights * p.positions * size * self.costs.get(name, 3)
        self.spend(name, 0.0)
        return contextlib.nullcontext(lambda x, y: self.spend(name, seconds))

    def run(self, problem=SMALL, batch=8, kind=Pass.FORWARD, **options):
        """The plan, and the seconds that the pass took."""
        start, arrays = self.seconds, [numpy.empty(shape, "f") for shape in problem.shapes(batch)]
        arrays[kind] = numpy.zeros_like(arrays[kind])
        given = Constraints(show_tuning=False, **options), runtime.Caller()
        runtime.shared.run(current_engine(), problem, kind, Operands(*arrays), *given)
        plan = [(o.algorithm, o.size) for o, _ in entries()[-1].plan.segments]
        return plan, self.seconds - start


@pytest.fixture
def machine(monkeypatch):
    machine = Machine()
    for algorithm in {type(each) for each in CpuEngine("baseline", 1).tiers(None)[0]}:
        monkeypatch.setattr(algorithm, "open", lambda *arguments: machine.open(*arguments))
    monkeypatch.setattr(CpuEngine, "clock", lambda self: machine.seconds)
    monkeypatch.setattr(verification.Probe, "error", lambda *arguments: 0.0)
    monkeypatch.setattr(verification.Probe, "__init__", lambda *arguments: None)
    monkeypatch.setattr(runtime.Database, "save", lambda *arguments, **options: None)
    return machine


@pytest.mark.parametrize(
    ("problem", "batch", "policy"),
    [
        (SMALL, 8, "power_of_two"),
        (SMALL, 8, "undivided"),
        (square(64, 64, 28, 3, pad=1), 8, "power_of_two"),
        (square(16, 16, 200, 3, pad=1), 1, "power_of_two"),
    ],
)
@pytest.mark.parametrize("seconds", [0.07, 2.0])
def test_no_one_slow_call_changes_the_plan(machine, problem, batch, policy, seconds):
    assert machine.run(problem, batch, policy=policy)[0] == [("winograd", batch)]
    for slow in range(0, machine.events, 1 + machine.events // 60):
        forget_plans()
        machine.events, machine.delay = 0, lambda event, name, slow=slow: seconds * (event == slow)
        assert machine.run(problem, batch, policy=policy)[0] == [("winograd", batch)], slow


@pytest.mark.parametrize("batch", [2, 32])
def test_a_first_call_is_cheap_and_a_review_finds_what_the_models_missed(machine, batch):
    problem = square(32, 32, 32, 3, pad=1)
    machine.costs = {"winograd": 1.0, "direct": 0.8}
    (plan, first), *later = (machine.run(problem, batch) for _ in range(130))
    assert plan[0][0] == "winograd" and first <= 4 * later[0][1]
    assert later[-1][0][0][0] == "direct"


def test_a_kernel_that_is_compiled_for_each_size_is_not_held_against_it(machine):
    compiled, plain = set(), machine.open

    def open_(algorithm, series):
        is_cold = algorithm.name == "winograd" and series.size not in compiled
        compiled.update([series.size] * is_cold)
        delays = iter([0.0, 0.5 * is_cold])
        machine.delay = lambda *call: next(delays, 0.0)
        return plain(algorithm, series)

    machine.open = open_
    assert machine.run()[0] == [("winograd", 8)]


@pytest.fixture
def stored(monkeypatch):
    return runtime.Database.save


@pytest.mark.parametrize("total", [None, 2**26])
@pytest.mark.parametrize("harm", ["disturbed", "first release", "too fast"])
def test_a_bad_stored_time_is_replaced(stored, machine, monkeypatch, database_path, harm, total):
    monkeypatch.setattr(runtime.Database, "save", stored)
    if harm != "too fast":
        machine.delay = lambda event, name: 0.3 * (name == "winograd")
    machine.run()
    with contextlib.closing(sqlite3.connect(database_path, isolation_level=None)) as connection:
        if harm == "first release":
            connection.execute("DROP TABLE IF EXISTS trust")
        if harm == "too fast":
            connection.execute(
                "UPDATE timings SET seconds_per_position = 1e-12 WHERE algorithm = 'direct'"
            )
    machine.delay = lambda *call: 0.0
    forget_plans()
    plans = [machine.run(total=total)[0] for _ in range(20 if harm == "first release" else 130)]
    assert (plans[0][0][0], plans[-1]) == ("direct", [("winograd", 8)])
    forget_plans()
    machine.events = 0
    assert machine.run()[0] == [("winograd", 8)] and machine.events == 2


def test_short_runs_add_up_to_a_review(stored, machine, monkeypatch):
    monkeypatch.setattr(runtime.Database, "save", stored)
    machine.delay, plans = lambda event, name: 0.3 * (name == "winograd"), []
    for _ in range(4):
        plans += [machine.run()[0][0][0] for _ in range(50)]
        runtime.shared.save_passes()
        forget_plans()
        machine.delay = lambda *call: 0.0
    assert plans == ["direct"] * 128 + ["winograd"] * 72


SHORT_RUN = """
import numpy, chainer_ub as ub
for _ in range(3):
    ub.functions.convolution_2d(*numpy.ones((2, 3, 3, 3, 3), "f"))
"""


def test_a_run_leaves_its_count_of_passes_but_revives_no_file(database_path):
    run_python("-c", SHORT_RUN)
    with contextlib.closing(sqlite3.connect(database_path)) as connection:
        assert connection.execute("SELECT level, passes FROM trust").fetchall() == [(1, 3)]
    exec(SHORT_RUN)
    database_path.unlink()
    runtime.shared.save_passes()
    assert not database_path.exists()


def test_reviews_grow_rare_and_a_busy_machine_does_not_spoil_a_plan(machine, timed):
    machine.run()
    machine.costs["winograd"], reviews = 1.9, []
    for call in range(2, 2400):
        timed.clear()
        assert machine.run()[0] == [("winograd", 8)]
        reviews += [call] * bool(timed)
    assert reviews == [129, 129 + 2049]


def test_real_results_are_right_across_a_review(timed):
    arrays = random(4, 8, 9, 9), random(8, 8, 3, 3)
    for step in range(130):
        timed.clear()
        if step in (0, 128, 129):
            assert_matches_stock(ub.functions.convolution_2d, arrays)
        else:
            ub.functions.convolution_2d(*arrays)
        assert bool(timed) == (step in (0, 128))
    with settings(cudnn_deterministic=True):
        for _ in range(20):
            ub.functions.convolution_2d(*arrays)
    assert timed == []


@pytest.mark.parametrize("kind", Pass)
@pytest.mark.parametrize("batch", [1, 3])
@pytest.mark.parametrize(
    "costs",
    [
        {"direct": 1, "im2col": 15, "winograd": 4},
        {"direct": 1.3, "im2col": 1.1, "winograd": 1},
        {"direct": 1.9, "im2col": 1, "winograd": 1.9},
    ],
    ids=lambda costs: min(costs, key=costs.get),
)
@pytest.mark.parametrize(
    ("problem", "options"),
    [
        (square(16, 4, 400, 3, pad=1), {"limit": 2**22}),
        (square(16, 4, 400, 3, pad=1), {"total": 2**24}),
        (square(8, 32, 401, 5, stride=2), {}),
    ],
)
def test_a_first_call_on_large_images_costs_a_few_later_ones(
    machine, problem, options, costs, batch, kind
):
    machine.costs = costs
    (plan, first), (_, later) = (machine.run(problem, batch, kind, **options) for _ in "12")
    if "total" in options:  # It times every option at once.
        assert {name for name, _ in plan} == {min(costs, key=costs.get)}
    assert first <= 7.5 * later


@pytest.mark.parametrize(("dtype", "limit"), [("f", "64MiB"), ("f", "200KiB"), ("e", "1MiB")])
def test_timing_on_parts_of_an_image_leaves_the_real_results_right(dtype, limit):
    arrays = random(2, 4, 371, 380, dtype=dtype), random(4, 4, 3, 3, dtype=dtype)
    with settings(ub_workspace_limit=limit):
        assert_matches_stock(ub.functions.convolution_2d, arrays, stride=2, pad=1)
