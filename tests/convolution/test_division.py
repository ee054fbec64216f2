import copy

import chainer
import chainer.functions as F
import chainer.links as L
import pytest
from support import assert_close, entries, random, settings

import chainer_ub as ub
from chainer_ub.convolution import division, runtime

TOTAL = 300 * 1024


@pytest.fixture
def solved(monkeypatch):
    """The number of passes in each division solved."""
    calls, original = [], division.divide_workspace

    def record(fronts, total):
        calls.append(len(fronts))
        return original(fronts, total)

    monkeypatch.setattr(division, "divide_workspace", record)
    return calls


def network(depth=3):
    return chainer.Sequential(*(L.Convolution2D(16, 16, 3, pad=1) for _ in range(depth)))


def step(model, batch=8, size=12):
    if isinstance(model, chainer.Link):
        model.cleargrads()
    F.sum(model(chainer.Variable(random(batch, 16, size, size))) ** 2).backward()


def test_solves_after_the_first_step_and_the_parts_fit_the_total(solved):
    stock = network()
    model = ub.convert(copy.deepcopy(stock))
    with settings(ub_total_workspace=TOTAL, ub_workspace_limit=1):  # The total overrides.
        step(model)
        assert solved == [] and not any(entry.is_divided for entry in entries())
        for _ in range(3):
            step(model)
    assert solved == [9]
    assert [entry.is_divided for entry in entries()] == [True] * 9
    assert sum(entry.plan.workspace for entry in entries()) <= TOTAL
    assert ub.explain().count("total workspace") == 9
    step(stock)
    for ours, theirs in zip(model.params(), stock.params(), strict=True):
        assert_close(ours.grad, theirs.grad)


def test_solves_again_when_the_layers_change(solved):
    model = ub.convert(network(2))
    with settings(ub_total_workspace=TOTAL):
        step(model)
        step(model)
        model.append(L.Convolution2D(16, 8, 5))
        ub.convert(model)
        step(model)
        runtime.shared.entries.clear()
        step(model)
    assert solved == [6, 9]
    assert sum(entry.plan.workspace for entry in entries()) <= TOTAL


def test_short_batches_evaluation_and_nearby_sizes_keep_the_division(solved):
    model = ub.convert(network())
    with settings(ub_total_workspace=TOTAL):
        step(model)
        for batch, size in [(8, 12), (3, 12), (8, 13), (8, 15), (8, 12)]:
            step(model, batch, size)
            with chainer.no_backprop_mode():
                for _ in range(3):
                    model(random(batch, 16, size, size))
    assert solved == [9]


def test_alternating_networks_are_each_solved_once(solved):
    models = ub.convert(L.Convolution2D(16, 4, 1)), ub.convert(network(2))
    with settings(ub_total_workspace=TOTAL):
        for model in models * 4:
            step(model)
    assert solved == [3, 6]
    assert [entry.is_divided for entry in entries()] == [True] * 9


def test_inference_alone_is_divided(solved):
    model = ub.convert(network())
    with settings(ub_total_workspace=TOTAL), chainer.no_backprop_mode():
        for _ in range(3):
            model(random(8, 16, 12, 12))
    assert solved == [3]


@pytest.mark.parametrize(
    ("run", "passes"),
    [
        (lambda link, x: link(link(x)), 6),
        (lambda link, x: F.forget(link, F.forget(link, x)), 8),
    ],
    ids=["shared", "recomputed"],
)
def test_a_link_that_runs_again_does_not_end_the_step(solved, run, passes):
    link = ub.links.Convolution2D(16, 16, 3, pad=1)
    with settings(ub_total_workspace=TOTAL):
        for _ in range(3):
            step(lambda x: run(link, x))
    assert solved == [passes]


def test_a_total_that_nothing_fits_names_the_least():
    model = ub.convert(network(8))
    with settings(ub_total_workspace="64KiB"):
        step(model)
        with pytest.raises(
            ub.WorkspaceLimitError, match=r"24 convolution passes.*16->16"
        ) as caught:
            step(model)
    with settings(ub_total_workspace=caught.value.least):
        step(model)
        step(model)
    assert sum(entry.plan.workspace for entry in entries()) == caught.value.least
