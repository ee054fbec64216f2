"""Exported models, run by ONNX Runtime, against stock Chainer."""

import contextlib
import functools

import chainer
import chainer.functions as F
import chainer.links as L
import onnx_chainer
import onnxruntime
import pytest
from support import assert_close, random, run_python

import chainer_ub as ub


def normalized(convolution):
    norm = L.BatchNormalization(channels := convolution.out_channels)
    norm.avg_mean, norm.avg_var = random(channels), 1 + abs(random(channels, seed=1))
    return chainer.Sequential(convolution, norm)


def classifier(*layers):
    return chainer.Sequential(*layers, lambda x: F.mean(x, axis=(2, 3)), L.Linear(5), F.softmax)


def resnet():
    """Chainer's own bottleneck blocks."""
    block = chainer.links.model.vision.resnet.BuildingBlock(2, 16, 8, 32, 2)
    pool = functools.partial(F.max_pooling_2d, ksize=3, stride=2)
    return classifier(normalized(L.Convolution2D(3, 16, 7, 2, 3)), F.relu, pool, block)


def mobilenet():
    return classifier(
        *(normalized(L.Convolution2D(3, 16, 3, 2, 1, nobias=True)), F.relu6),
        *(normalized(L.Convolution2D(16, 16, 3, 2, 1, nobias=True, groups=16)), F.relu6),
        *(normalized(L.Convolution2D(16, 8, 1)), L.DepthwiseConvolution2D(8, 2, 3)),
    )


def wavenet():
    layers = L.Convolution1D(3, 8, 2, dilate=4), L.Convolution1D(8, 8, 3, 2, cover_all=True)
    gate = lambda x: F.tanh(x) * F.sigmoid(x)  # noqa: E731
    return chainer.Sequential(layers[0], gate, layers[1], L.Deconvolution1D(8, 2, 3, 2, dilate=2))


def decoder():
    return chainer.Sequential(
        L.Deconvolution2D(3, 4, 3, 2, 1, outsize=(12, 10)),
        L.Deconvolution2D(4, 4, 3, dilate=2),
        lambda x: F.resize_images(x, (23, 17)),
        lambda x: F.resize_images(x, (9, 20), align_corners=False),
        lambda x: F.resize_images(x, (18, 30), mode="nearest"),
    )


class Recurrent(chainer.ChainList):
    def __init__(self):
        super().__init__(L.NStepLSTM(2, 3, 8, 0.5), L.NStepGRU(1, 8, 8, 0), L.LSTM(8, 4))

    def forward(self, x):
        lstm, gru, last = self
        last.reset_state()
        sequences = gru(None, lstm(None, None, F.separate(x))[2])[1]
        return F.stack([last(each) for each in F.separate(F.stack(sequences), axis=1)])


@pytest.mark.parametrize("way", ["plain", "converted", "patched"])
@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (resnet, (2, 3, 64, 64)),
        (mobilenet, (2, 3, 64, 64)),
        (wavenet, (2, 3, 40)),
        (decoder, (2, 3, 6, 6)),
        (Recurrent, (2, 4, 3)),
    ],
)
def test_onnx_runtime_computes_what_chainer_does(make, shape, way, capfd, monkeypatch):
    monkeypatch.setattr(chainer.global_config, "cudnn_deterministic", True)  # Nothing is timed.
    model, x = make(), random(*shape)
    with chainer.using_config("train", False):
        expected = model(x).array
    with ub.patch() if way == "patched" else contextlib.nullcontext():
        graph = onnx_chainer.export(
            ub.convert(model) if way == "converted" else model, random(*shape, seed=1)
        )
    session = onnxruntime.InferenceSession(graph.SerializeToString())
    assert [each.name for each in graph.graph.input] == ["Input_0"]
    assert_close(session.run(None, {"Input_0": x})[0], expected)
    assert "onnxruntime" not in capfd.readouterr().err


def test_layers_that_are_first_used_in_an_export_go_on_working():
    script = """
import chainer, numpy, onnx_chainer, chainer_ub as ub
link, x = ub.links.BatchNormalization(3), numpy.ones((8, 3, 32, 32), "f")
onnx_chainer.export(link, x)
print(type(link(x).creator).__module__, len(chainer.get_function_hooks()))
"""
    module, hooks = run_python("-c", script).stdout.split()
    assert module.startswith("chainer_ub.") and hooks == "0"
