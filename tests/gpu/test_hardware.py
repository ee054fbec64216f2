"""What only a real GPU can show."""

import chainer
import chainer.functions as F
import chainer.links as L
import numpy
import pytest
from support import assert_close, entries, random, run_python, settings, value_and_gradients

import chainer_ub as ub
from chainer_ub.tools import _doctor

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("limit", ["8MiB", "64MiB"])
@pytest.mark.parametrize(
    ("x_shape", "w_shape", "options"),
    [
        ((32, 96, 27, 27), (256, 96, 5, 5), {"pad": 2}),
        ((32, 3, 227, 227), (96, 3, 11, 11), {"stride": 4}),
        ((32, 64, 56, 56), (64, 64, 3, 3), {"pad": 1}),
    ],
)
def test_real_layers_match_stock_within_the_limit(gpu, x_shape, w_shape, options, limit):
    arrays = random(*x_shape), random(*w_shape)
    x, w = (chainer.Variable(gpu.put(array)) for array in arrays)
    expected = value_and_gradients(F.convolution_2d, arrays, "d", **options)
    gy = gpu.put(random(*expected[0].shape, dtype="float16", seed=1).astype("f"))

    def step():
        y = ub.functions.convolution_2d(x, w, **options)
        return y, *chainer.grad([y], [x, w], [chainer.Variable(gy)])

    class Sizes(gpu.cupy.cuda.MemoryHook):
        def malloc_preprocess(self, **details):
            allocated.append(details["size"])

    allocated = []
    with settings(ub_workspace_limit=limit):
        step()
        with Sizes():
            results = step()
    for actual, exact in zip(results, expected, strict=True):
        assert_close(gpu.get(actual.array), exact)
    workspaces = [entry.plan.workspace for entry in entries()]
    assert max(workspaces) <= int(limit[:-3]) * 2**20
    assert sum(allocated) <= sum(result.array.nbytes for result in results) + sum(workspaces)


def test_an_output_past_2_to_the_31(gpu):
    if gpu.cupy.cuda.runtime.memGetInfo()[0] < 20 * 2**30:
        pytest.skip("needs 20 GiB")
    image, w = random(1, 3, 224, 224), random(64, 3, 3, 3)
    x = gpu.cupy.zeros((1024, 3, 224, 224), "f")
    x[-1:] = gpu.put(image)
    x, weights = chainer.Variable(x), chainer.Variable(gpu.put(w))
    with settings(cudnn_deterministic=True):  # Spares the timing.
        y = ub.functions.convolution_2d(x, weights, pad=1)
    gx, gw = chainer.grad([y], [x, weights], [chainer.Variable(y.array)])
    exact = [chainer.Variable(array.astype("d")) for array in (image, w)]
    exact_y = F.convolution_2d(*exact, pad=1)
    expected = exact_y, *chainer.grad([exact_y], exact, [exact_y])
    assert y.size > 2**31
    for a, e in zip((y.array[-1:], gx.array[-1:], gw.array), expected, strict=True):
        assert_close(gpu.get(a), e.array)


def test_work_goes_to_the_current_stream(gpu):
    x, w = random(8, 16, 20, 20), random(16, 16, 3, 3)
    with gpu.cupy.cuda.Stream(non_blocking=True) as stream:
        on_gpu, weights = gpu.put(x), gpu.put(w)
        ub.functions.convolution_2d(on_gpu, weights)
        busy = gpu.cupy.ones((4096, 4096), "f")
        late = on_gpu * (busy @ busy @ busy)[0, 0]  # Another stream would read it too soon.
        y = ub.functions.convolution_2d(late, weights).array
        stream.synchronize()
    assert_close(gpu.get(y) / 4096**2, F.convolution_2d(x.astype("d"), w.astype("d")).array, 1e-5)


def test_a_stock_model_runs_beside_ours(gpu):
    model = chainer.Sequential(
        L.Convolution2D(3, 8, 3), L.BatchNormalization(8), F.relu, lambda h: F.max_pooling_2d(h, 2),
        L.Linear(72, 5),
    )  # fmt: skip
    x, labels = random(4, 3, 8, 8), numpy.arange(4, dtype="i")

    def gradient(place):
        replica = model.copy("copy").to_device(place)
        replica.cleargrads()
        F.softmax_cross_entropy(replica(place.send(x)), place.send(labels)).backward()
        return chainer.cuda.to_cpu(replica[0].W.grad)

    expected = gradient(chainer.get_device("@numpy"))
    assert_close(gradient(gpu.place), expected, 1e-4)
    with ub.patch():
        assert_close(gradient(gpu.place), expected, 1e-4)


def test_parallel_updater_kernels(gpu):
    from chainer.training.updaters import multiprocess_parallel_updater as updater

    link = L.Linear(3, 2, initialW=chainer.initializers.One(dtype="e")).to_device(gpu.place)
    updater.scatter_params(link, updater.gather_params(link) + 2)
    assert (gpu.get(link.W.array) == 3).all() and (gpu.get(link.b.array) == 2).all()


PURE_NCCL = """
import chainer, chainermn, cupy
comm = chainermn.create_communicator("pure_nccl", allreduce_grad_dtype="float16")
link = chainer.links.Linear(3, 2).to_device("@cupy:0")
comm.bcast_data(link)
for param in link.params():
    param.grad = cupy.full_like(param.array, 1 + 2**-12)
comm.multi_node_mean_grad(link)
print(link.W.grad.sum())
comm.finalize()
"""


def test_pure_nccl(gpu):
    assert run_python("-c", PURE_NCCL).stdout.split()[-1] == "6.0"  # Rounded on the way.


def test_doctor_finds_the_gpu_live(gpu):
    states = {finding.subject: finding.state for finding in _doctor.examine()}
    assert [states[name] for name in ("GPU 0 cuDNN", "GPU 0 im2col", "NCCL")] == ["ok"] * 3
