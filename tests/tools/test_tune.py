import json

import chainer
import chainer.functions as F
import chainer.links as L
import numpy
import pytest
from ranks import mpiexec
from support import forget_plans, random, run_python, settings

import chainer_ub as ub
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
    with pytest.raises(ValueError, match="no two-dimensional convolution"):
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


RANKS = """
import json, os, sys, chainer, chainermn, numpy, chainer_ub as ub
from chainer_ub.convolution import timing
from chainer_ub.convolution.database import Timing
comm = chainermn.create_communicator("naive")
os.environ["CHAINER_UB_CACHE"] += str(comm.rank)  # As on hosts that share no files.
timed = set()
def fake(engine, task, setup, *rest):
    timed.add(task.family)
    return Timing(0.0, setup.size * slowness)
timing._time, slowness = fake, 1e-6
model = chainer.Sequential(*(chainer.links.Convolution2D(None, n, 3) for n in (4, 6, 8)))
x = numpy.ones((4, 3, 12, 12), "f")
def finish(result):
    results = comm.gather_obj(result)
    comm.rank or print(json.dumps(results))
"""


def on_ranks(code, ranks):
    return json.loads(run_python("-c", RANKS + code, ranks=ranks).stdout)


def test_ranks_share_the_measuring_and_all_get_the_results():
    code = """
ub.tune(model, x, comm=comm)
mine = sorted(timed)
timed.clear()
y = ub.convert(model)(x)
chainer.functions.sum(y * y).backward()
finish([mine, len(timed), ub.explain()])
"""
    shares, later, plans = zip(*on_ranks(code, 3), strict=True)
    families = [family for share in shares for family in share]
    assert len(families) == len(set(families)) == 8 and all(shares)
    assert later == (0, 0, 0) and len(set(plans)) == 1


@pytest.mark.parametrize("call", ["tune(", "divide_batch(8, "])
@pytest.mark.parametrize("shown", [True, False])
def test_ranks_that_share_the_work_report_it_together(call, shown):
    code = f"""
from chainer_ub.convolution import tuner
reported, announce = [], tuner.announce
tuner.announce = lambda what, shown: reported.append(shown) or announce(what, shown)
chainer.global_config.ub_show_tuning &= {shown}
ub.{call}model, x, comm=comm)
finish(sorted(set(reported)))
"""
    assert on_ranks(code, 2) == [[shown]] * 2


def test_a_slower_device_gets_fewer_images():
    code = """
from chainer_ub.convolution.cpu.engine import current_engine
current_engine().key += str(comm.rank)
slowness *= 1 + 2 * comm.rank
finish(ub.divide_batch(40, model, x, comm=comm.mpi_comm))
"""
    assert on_ranks(code, 2) == [[30, 10]] * 2


def test_an_error_on_one_rank_reaches_all():
    code = """
def failure(call):
    try:
        call()
    except Exception as error:
        return f"{type(error).__name__}: {error}"
def tight():
    with chainer.using_config("ub_workspace_limit", 1 if comm.rank else 2**26):
        ub.tune(model, x, comm=comm)
finish([
    failure(lambda: ub.tune(model, x[0] if comm.rank else x, comm=comm)),
    failure(tight),
    failure(lambda: ub.divide_batch(8 + comm.rank, model, x, comm=comm)),
])
"""
    first, second = on_ranks(code, 2)
    assert first[0] == f"RuntimeError: on rank 1: {second[0].removeprefix('ValueError: ')}"
    assert "(3, 12, 12)" in second[0]
    assert all("ub_workspace_limit is 1 B" in messages[1] for messages in (first, second))
    assert first[2] == second[2] == "ValueError: the ranks disagree on total: [8, 9]"


def test_a_rank_that_has_left_keeps_no_other_waiting():
    code = """
for _ in range(2 - comm.rank):
    ub.tune(model, x, comm=comm)
"""
    run = mpiexec(2, "-c", RANKS + code, timeout=60)
    assert run.returncode and "another rank has exited" in run.stderr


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
