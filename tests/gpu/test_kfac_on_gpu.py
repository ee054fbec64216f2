"""K-FAC on CuPy against K-FAC on NumPy, which tests/kfac checks against the dense Fisher."""

import sys

import chainer
import chainer.functions as F
import chainer.links as L
import numpy
import pytest
from kfac.models import batch, build, load, run_on_ranks, saved, step_taken, train, weights
from support import assert_close, random

import chainer_ub as ub
from chainer_ub.optimizers import KFAC, DistributedKFAC

pytestmark = pytest.mark.gpu


class EveryBlock(chainer.Chain):
    def __init__(self):
        super().__init__()
        with self.init_scope():
            self.embed = L.EmbedID(4, 6, ignore_label=0)
            self.up = L.Deconvolution2D(1, 4, 2, stride=2)
            self.grouped = L.Convolution2D(4, 4, 2, groups=2, dilate=2, nobias=True)
            self.batch_norm = L.BatchNormalization(4)
            self.depthwise = L.DepthwiseConvolution2D(4, 2, 2, pad=1)
            self.slope = L.PReLU()
            self.wide = L.Linear(120, 60)
            self.layer_norm = L.LayerNormalization(60)
            self.out = L.Linear(60, 3)

    def forward(self, x):
        h = (self.embed((x[:, :3] > 0).sum(axis=1).astype("i")) + x).reshape(-1, 1, 2, 3)
        h = self.slope(self.depthwise(F.tanh(self.batch_norm(self.grouped(F.tanh(self.up(h)))))))
        return self.out(F.tanh(self.layer_norm(self.wide(h))))


def model_on(place, dtype="float64"):
    model = L.Classifier(build(EveryBlock, dtype))
    model.to_device(place)
    return model


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"solver": "eigen", "normalization": "full", "max_factor_size": 7},
        {"fisher": "sampled", "normalization": "diagonal", "refresh": "adaptive"},
        {"adaptive_damping": True, "rescale_weights": True},
    ],
)
@pytest.mark.parametrize(("dtype", "tolerance"), [("float64", 1e-8), ("float32", 1e-2)])
def test_every_block_moves_as_on_the_cpu(gpu, options, dtype, tolerance):
    expected = train(KFAC(**options).setup(model_on("@numpy", dtype)), 6)
    assert_close(train(KFAC(**options).setup(model_on(gpu.place, dtype)), 6), expected, tolerance)


def test_our_convolutions(gpu):
    expected = train(KFAC().setup(model_on("@numpy")), 3)
    assert_close(train(KFAC().setup(ub.convert(model_on(gpu.place))), 3), expected, 1e-8)


def test_state_follows_the_model_between_devices(gpu):
    stays, moves = KFAC().setup(model_on("@numpy")), KFAC().setup(model_on("@numpy"))
    train(stays, 6)
    train(moves, 2)
    moves.target.to_device(gpu.place)
    train(moves, 2, first=2)
    resumed = load(KFAC().setup(model_on(gpu.place)), saved(moves))
    train(resumed, 2, first=4)
    assert_close(weights(resumed.target), weights(stays.target), 1e-8)


def test_failures_are_survived(gpu):
    link, x = L.Linear(64, 40), gpu.put(random(3, 64) * 100)
    link.to_device(gpu.place)
    optimizer = KFAC(damping=1e-20).setup(link)
    with pytest.warns(RuntimeWarning, match="could not factorize"):
        assert numpy.isfinite(step_taken(optimizer, lambda: F.mean(link(x) ** 2))).all()
    with pytest.warns(RuntimeWarning, match="is not finite"):
        assert not step_taken(optimizer, lambda: F.mean(link(x * numpy.nan))).any()


def test_two_ranks(gpu):
    run_on_ranks(2, __file__, "gpu")


def on_two_ranks(where):
    """With two GPUs the messages go by NCCL, and with one through host memory."""
    for codec, dtype, tolerance in (("exact", "float64", 1e-8), ("int8", "float32", 0.05)):
        comm, place = ub.create_communicator(codec, min_size=64), "@numpy"
        if where == "gpu":
            place = f"@cupy:{comm.rank % chainer.cuda.cupy.cuda.runtime.getDeviceCount()}"
        optimizer = DistributedKFAC(comm).setup(model := model_on(place, dtype))
        before = weights(model)
        with chainer.using_config("train", False):  # So that the batch may be cut.
            for seed in range(4):
                data = [each[comm.rank :: 2].copy() for each in batch(12, dtype, seed)]
                optimizer.update(model, *model.device.send(data))
            expected = train(KFAC().setup(model_on("@numpy", dtype)), 4)
        assert_close(weights(model) - before, expected, tolerance)
        assert len(set(comm.mpi_comm.allgather(weights(model).tobytes()))) == 1


if __name__ == "__main__":
    on_two_ranks(sys.argv[1])
