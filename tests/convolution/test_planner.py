import itertools
import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from chainer_ub.convolution.planner import (
    Option,
    Plan,
    balance,
    divide_workspace,
    fastest_plan,
    micro_batch_sizes,
    pareto_front,
    seconds_by_batch,
)

# Whole numbers, so that sums are exact and ties are common.
option_lists = st.lists(
    st.builds(
        Option,
        algorithm=st.sampled_from("abc"),
        size=st.integers(1, 6),
        seconds=st.integers(1, 30).map(float),
        workspace=st.integers(0, 9),
        setup=st.sampled_from([0.0, 0.0, 3.0, 20.0]),
    ),
    max_size=5,
    unique=True,
)
batches = st.integers(1, 10)


def every_plan(options, batch):
    for counts in itertools.product(*(range(batch // option.size + 1) for option in options)):
        used = [(option, count) for option, count in zip(options, counts, strict=True) if count]
        if sum(option.size * count for option, count in used) == batch:
            yield sum(o.setup + o.seconds * n for o, n in used), max(o.workspace for o, _ in used)


def assert_adds_up(plan, batch):
    assert sum(option.size * n for option, n in plan.segments) == batch
    assert sum(option.setup + option.seconds * n for option, n in plan.segments) == plan.seconds
    assert max(option.workspace for option, _ in plan.segments) == plan.workspace
    assert len({option for option, _ in plan.segments}) == len(plan.segments)


@settings(max_examples=300)
@given(option_lists, batches, st.integers(0, 9))
def test_wr_equals_brute_force(options, batch, limit):
    times = [seconds for seconds, workspace in every_plan(options, batch) if workspace <= limit]
    plan = fastest_plan(options, batch, limit)
    if not times:
        assert plan is None
    else:
        assert plan.seconds == min(times)
        assert plan.workspace <= limit
        assert_adds_up(plan, batch)


@settings(max_examples=300)
@given(option_lists, batches)
def test_front_equals_brute_force(options, batch):
    points = set(every_plan(options, batch))
    unbeaten = [
        p for p in points if not any(q != p and q[0] <= p[0] and q[1] <= p[1] for q in points)
    ]
    front = pareto_front(options, batch)
    assert [(plan.seconds, plan.workspace) for plan in front] == sorted(unbeaten, reverse=True)
    for plan in front:
        assert_adds_up(plan, batch)
    assert pareto_front(reversed(options), batch) == front


@st.composite
def fronts(draw, scale):
    def distinct(low, high):
        return draw(st.lists(st.integers(low, high), min_size=count, max_size=count, unique=True))

    count = draw(st.integers(1, 4))
    sizes = sorted(size * scale + draw(st.integers(0, 1)) * (scale > 1) for size in distinct(0, 12))
    times = sorted(distinct(1, 99), reverse=True)
    return [Plan((), time * 1e-6, size) for time, size in zip(times, sizes, strict=True)]


@pytest.mark.parametrize("scale", [1, 2**30])
@given(data=st.data())
def test_wd_equals_brute_force(scale, data):
    """At 2**30 a single byte over the total is far inside the solver's tolerance."""
    layers = data.draw(st.lists(fronts(scale), min_size=1, max_size=5))
    total = data.draw(st.integers(0, 35)) * scale

    def best(budget):
        fitting = (c for c in itertools.product(*layers) if sum(p.workspace for p in c) <= budget)
        return min((sum(p.seconds for p in choice) for choice in fitting), default=None)

    chosen = divide_workspace(layers, total)
    if best(total) is None:
        assert chosen is None
    else:
        assert all(plan in front for plan, front in zip(chosen, layers, strict=True))
        assert sum(plan.workspace for plan in chosen) <= total
        assert sum(plan.seconds for plan in chosen) == pytest.approx(best(total))


@given(option_lists)
def test_times_by_batch_equal_brute_force(options):
    best = [min((p[0] for p in every_plan(options, n)), default=math.inf) for n in range(1, 9)]
    assert seconds_by_batch(options, 8) == [0, *best]


curves = st.lists(st.integers(1, 20).map(float) | st.just(math.inf), min_size=10, max_size=10)


@settings(max_examples=200)
@given(st.lists(curves, min_size=1, max_size=4), st.integers(1, 9))
def test_balance_equals_brute_force(devices, batch):
    def finish(shares):
        return max(curve[share] for curve, share in zip(devices, shares, strict=True))

    splits = itertools.product(range(1, batch + 1), repeat=len(devices))
    best = min((finish(shares) for shares in splits if sum(shares) == batch), default=math.inf)
    if best == math.inf:
        with pytest.raises(ValueError, match="cannot be divided"):
            balance(devices, batch)
    else:
        shares = balance(devices, batch)
        assert (sum(shares), finish(shares)) == (batch, best) and min(shares) >= 1


def test_policies():
    assert micro_batch_sizes("all", 5) == [1, 2, 3, 4, 5]
    assert micro_batch_sizes("power_of_two", 12) == [1, 2, 4, 8, 12]
    assert micro_batch_sizes("power_of_two", 8) == [1, 2, 4, 8]
    assert micro_batch_sizes("undivided", 12) == [12]
    with pytest.raises(ValueError, match="'some'"):
        micro_batch_sizes("some", 12)
