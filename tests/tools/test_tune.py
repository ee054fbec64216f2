import contextlib
import functools
import itertools
from unittest import mock

import chainer
import chainer.functions as F
import chainer.links as L
import chainermn
import numpy
import pytest
from mpi4py.MPI import COMM_WORLD as WORLD
from ranks import mpiexec, on_ranks
from support import forget_plans, random, settings

import chainer_ub as ub
from chainer_ub.convolution import runtime, timing, tuner
from chainer_ub.convolution.cpu.engine import current_engine
from chainer_ub.convolution.database import Timing
from chainer_ub.tools import _models, _trace
from chainer_ub.tools._tune import deal

X, LABELS = random(6, 3, 10, 10), numpy.arange(6, dtype="i")


def classifier():
    layers = L.Convolution2D(None, 8, 3), L.BatchNormalization(8), F.dropout
    return L.Classifier(
        chainer.Sequential(*layers, L.Convolution2D(8, 8, 3), lambda h: h * h, L.Linear(None, 6))
    )


def test_training_after_tune_times_nothing(timed):
    model = classifier()
    assert ub.tune(model, X, LABELS) == 5
    assert timed
    timed.clear()
    forget_plans()
    chainer.optimizers.SGD().setup(ub.convert(model)).update(model, X, LABELS)
    assert timed == []
    assert ub.tune(model, X, LABELS) == 5  # Now it holds a graph.


def test_the_model_the_random_state_and_the_reports_are_untouched():
    model, state, observed = classifier(), numpy.random.get_state(), {}
    with chainer.Reporter().scope(observed):
        ub.tune(model, X, LABELS)
    numpy.testing.assert_equal(numpy.random.get_state(), state)
    first, norm = model.predictor[0], model.predictor[1]
    assert type(first) is L.Convolution2D and first.W.array is None
    assert (norm.avg_var == 1).all() and numpy.isnan(norm.gamma.grad).all()
    assert observed == {}
    assert ub.functions.convolution_2d(X, random(2, 3, 1, 1)).array.any()  # Tracing has ended.


def test_a_model_without_convolutions():
    with pytest.raises(ValueError, match="no convolution"):
        ub.tune(L.Linear(3, 2), random(2, 3))


def test_work_goes_only_to_ranks_that_need_it_and_evenly():
    alike, other = {("a", "1"): 5, ("a", "2"): 3, ("a", "3"): 2}, {("b", "1"): 1}
    assert deal([alike, other, alike]) == {
        ("a", "1"): 0,
        ("a", "2"): 2,
        ("a", "3"): 2,
        ("b", "1"): 1,
    }


def test_resnet50_has_the_convolutions_of_chainers():
    x = random(1, 3, 64, 64)
    ours, stock = _models.find("ResNet-50").factory(), L.ResNet50Layers(None)
    problems = [
        sorted(call.task.problem for call in _trace.trace(model, [x])) for model in (ours, stock)
    ]
    assert problems[0] == problems[1] and len(problems[0]) == 3 * 53 - 1


@pytest.mark.parametrize(("name", "count"), [("alexnet", 5), ("resnet18", 20), ("VGG_16", 13)])
def test_built_in_models(name, count):
    calls = _trace.trace(_models.find(name).factory(), [random(1, 3, 67, 67)])
    assert sum(call.caller.is_forward for call in calls) == count


IMAGES = numpy.ones((4, 3, 12, 12), "f")


@contextlib.contextmanager
def rank_with_a_made_up_clock(folder, slowness=1e-6):
    """As on hosts that share no files. ``timed`` has the families that this rank has measured."""

    def time(engine, task, setup, *rest):
        timed.add(task.family)
        return Timing(0.0, setup.size * slowness)

    comm, timed = chainermn.create_communicator("naive"), set()
    model = chainer.Sequential(*(L.Convolution2D(None, n, 3) for n in (4, 6, 8)))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CHAINER_UB_CACHE", str(folder / str(comm.rank)))
        patch.setattr(runtime, "shared", runtime.Runtime())
        patch.setattr(timing, "_time", time)
        yield comm, model, timed


@on_ranks(2, 3)
def test_ranks_share_the_measuring_and_all_get_the_results(folder):
    with rank_with_a_made_up_clock(folder) as (comm, model, timed):
        ub.tune(model, IMAGES, comm=comm)
        families = WORLD.allreduce(sorted(timed))
        assert timed and len(families) == len(set(families)) == 8
        timed.clear()
        F.sum(ub.convert(model)(IMAGES) ** 2).backward()
        assert not timed and len(set(WORLD.allgather(ub.explain()))) == 1


@on_ranks(2)
def test_ranks_that_share_the_work_report_it_together(folder):
    calls = ub.tune, functools.partial(ub.divide_batch, 8)
    for case, (call, shown) in enumerate(itertools.product(calls, [True, False])):
        with (
            rank_with_a_made_up_clock(folder / str(case)) as (comm, model, _),
            settings(ub_show_tuning=shown and comm.rank == 0),
            mock.patch.object(tuner, "announce", wraps=tuner.announce) as announce,
        ):
            call(model, IMAGES, comm=comm)
        assert {each.args[1] for each in announce.call_args_list} == {shown}


@on_ranks(2)
def test_a_slower_device_gets_fewer_images(folder):
    with rank_with_a_made_up_clock(folder, (1 + 2 * WORLD.rank) * 1e-6) as (_, model, _):
        engine = current_engine()
        with mock.patch.object(engine, "key", f"{engine.key}{WORLD.rank}"):
            assert ub.divide_batch(40, model, IMAGES, comm=WORLD) == [30, 10]


@on_ranks(2)
def test_an_error_on_one_rank_reaches_all(folder):
    with rank_with_a_made_up_clock(folder) as (comm, model, _):
        kind, start = (ValueError, "") if comm.rank else (RuntimeError, "on rank 1: ")
        with pytest.raises(kind, match=rf"(?s)^{start}.*\(3, 12, 12\)"):
            ub.tune(model, IMAGES[0] if comm.rank else IMAGES, comm=comm)
        limited = settings(ub_workspace_limit=1 if comm.rank else 2**26)
        with limited, pytest.raises(Exception, match="ub_workspace_limit is 1 B"):
            ub.tune(model, IMAGES, comm=comm)
        with pytest.raises(ValueError, match=r"^the ranks disagree on total: \[8, 9\]$"):
            ub.divide_batch(8 + comm.rank, model, IMAGES, comm=comm)


def test_a_rank_that_has_left_keeps_no_other_waiting():
    code = """
import chainer, chainermn, numpy, chainer_ub as ub
comm = chainermn.create_communicator("naive")
for _ in range(2 - comm.rank):
    ub.tune(chainer.links.Convolution2D(1, 1, 1), numpy.ones((1, 1, 1, 1), "f"), comm=comm)
"""
    run = mpiexec(2, "-c", code, timeout=60)
    assert run.returncode and "another rank has exited" in run.stderr
    assert "TIMED OUT" not in run.stderr


def test_divide_batch_among_local_devices_and_bad_arguments():
    model, devices = classifier(), ["@numpy"] * 3
    shares = ub.divide_batch(18, model, X, LABELS, devices=devices)
    assert len(shares) == 3 and sum(shares) == 18
    for total in (2, 10**9, 7.5):
        with pytest.raises(ValueError, match="total must be from 3 to 65536"):
            ub.divide_batch(total, model, X, LABELS, devices=devices)
    with pytest.raises(ValueError, match="either comm or devices"):
        ub.divide_batch(8, model, X, LABELS)
    with settings(cudnn_deterministic=True), pytest.raises(ValueError, match="deterministic"):
        ub.divide_batch(8, model, X, LABELS, devices=devices)
