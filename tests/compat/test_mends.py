import importlib
import io
import os
import pickle
import types
import unittest
import warnings
from pathlib import Path
from unittest import mock

import chainer
import chainer.functions as F
import h5py
import numpy as np
import pytest
from chainer import serializers, testing, training
from chainer.training import extensions

from chainer_ub.compat._mends import MENDS

FORMATS = {
    "npz": (serializers.save_npz, serializers.load_npz),
    "hdf5": (serializers.save_hdf5, serializers.load_hdf5),
}


@pytest.mark.parametrize("name", [name for name, mend in MENDS.items() if mend.edits])
def test_every_edit_matches_and_keeps_the_line_count(name):
    source = Path(importlib.import_module(name).__file__).read_text()
    for old, new in MENDS[name].edits.items():
        assert old in source
        assert old.count("\n") == new.count("\n")


def test_requirement_decorators():
    from chainer.testing import doctest_helper

    def skipped(decorator):
        return getattr(decorator(type("T", (unittest.TestCase,), {})), "__unittest_skip__", False)

    assert not skipped(testing.with_requires("numpy>=1.26", "six"))
    assert not skipped(testing.with_requires("absent-package; python_version < '3'"))
    assert skipped(testing.with_requires("numpy<1"))
    assert skipped(testing.with_requires("absent-package"))
    assert skipped(testing.without_requires("numpy"))
    assert doctest_helper.skipif_requires_satisfied("numpy")
    assert not doctest_helper.skipif_requires_satisfied("numpy<1")


def test_as_strided():
    x = chainer.Variable(np.arange(4, dtype="f"))
    y = F.as_strided(x, (3, 2), (1, 1), 0)
    F.sum(y).backward()
    assert y.array.tolist() == [[0, 1], [1, 2], [2, 3]]
    assert x.grad.tolist() == [1, 2, 2, 1]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [0, 4, 8, 12]),
        ({"align_corners": False}, [0, 3, 9, 12]),
        ({"mode": "nearest"}, [0, 0, 12, 12]),
    ],
)
def test_resize_images(options, expected):
    x = np.array([[[[0, 12], [0, 12]]]], "f")
    np.testing.assert_allclose(F.resize_images(x, (2, 4), **options).array[0, 0, 0], expected)


def test_dropout_seed_comes_from_the_clock_without_urandom(monkeypatch):
    cuda = chainer.backends.cuda
    monkeypatch.delenv("CHAINER_SEED", raising=False)
    monkeypatch.setattr(cuda, "os", mock.Mock(wraps=os, urandom=mock.Mock()))
    cuda.os.urandom.side_effect = NotImplementedError
    monkeypatch.setattr(cuda, "time", types.SimpleNamespace(perf_counter=lambda: 2.0))
    monkeypatch.setattr(cuda, "_dropout_states_count", iter([5]))
    monkeypatch.setattr(cuda, "cudnn", mock.Mock(), raising=False)
    function = cuda.get_cudnn_dropout_states_core
    getattr(function, "__wrapped__", function)(0)
    cuda.cudnn.DropoutStates.assert_called_once_with(None, 2_000_005)


@pytest.mark.filterwarnings("ignore:.*use of fork")
def test_multiprocess_iterator_uses_no_deprecated_thread_call():
    iterator = chainer.iterators.MultiprocessIterator(range(4), 2, shuffle=False, n_processes=1)
    with warnings.catch_warnings(), iterator:
        warnings.filterwarnings("error", message="setDaemon")
        assert iterator.next() == [0, 1]


def test_unpack_params_casts_from_the_transfer_type():
    from chainermn.communicators import _memory_utility

    class Buffer:
        def to_device(self, array, size, offset, stream):
            array[...] = np.frombuffer(np.arange(4, dtype="e").tobytes()[offset:][:size], "e")

    params = [chainer.Parameter(np.zeros(2, dtype)) for dtype in "fe"]
    _memory_utility.unpack_params(params, "data", Buffer(), np.float16, False)
    assert [(p.dtype, p.array.tolist()) for p in params] == [("f", [0, 1]), ("e", [2, 3])]


@pytest.mark.parametrize("wrap", [np.asarray, chainer.Variable])
def test_categorical_log_prob(wrap):
    distribution = chainer.distributions.Categorical(np.array([[0.25, 0.75], [0.9, 0.1]]))
    log_prob = distribution.log_prob(wrap(np.array([1, 0])))
    np.testing.assert_allclose(log_prob.array, np.log([0.75, 0.9]))


def test_pad_sequence_wraps_negative_padding_of_unsigned_values():
    assert F.pad_sequence([np.ones(1, "B")], 2, padding=-1).array.tolist() == [[1, 255]]


@pytest.mark.parametrize("shape", [(2, 2), (1, 2, 2)])
def test_sparse_matmul_in_float16(shape):
    a = np.array([0, 2, 3, 0], "e").reshape(shape)
    y = F.sparse_matmul(chainer.utils.to_coo(a), a)
    assert y.dtype == "e"
    np.testing.assert_array_equal(y.array, a @ a)


def test_debug_print_names_the_device():
    assert "device: CPU" in chainer.Variable(np.ones(1)).debug_print()


def test_float16_mean_squared_error_of_more_elements_than_float16_can_count():
    x = np.full(2**17, 0.25, "e")
    loss = F.mean_squared_error(x, np.zeros_like(x))
    assert (loss.dtype, loss.item()) == ("e", 0.0625)


@pytest.mark.parametrize(
    "normalize",
    [
        lambda x, one, eps: F.layer_normalization(x, one, 0 * one, eps),
        lambda x, one, eps: F.fixed_batch_normalization(x, one, 0 * one, 0 * one, one, eps),
    ],
    ids=["layer", "batch"],
)
def test_numpy_eps_does_not_widen_the_output(normalize):
    y = normalize(np.array([[-1, 1]], "f"), np.ones(2, "f"), np.float64(3))
    assert (y.dtype, y.array.tolist()) == ("f", [[-0.5, 0.5]])


@pytest.mark.parametrize("wrap", [lambda value: value, np.asarray], ids=["scalar", "array"])
@pytest.mark.parametrize(
    ("value", "weight"),
    [
        (np.float16(0.9), 1),
        (np.float32(0.1), 1),
        (np.int8(100), 1),
        (np.uint8(200), np.uint8(200)),
        (np.int32(2**30), 3),
        (np.True_, np.True_),
        (0.9, np.float16(0.3)),
    ],
)
def test_summary_sums_in_double_precision(wrap, value, weight):
    summary = chainer.Summary()
    for _ in range(2500):
        summary.add(wrap(value), wrap(weight))
        summary.add(wrap(type(value)(0)), wrap(weight))
    assert summary.make_statistics() == pytest.approx((float(value) / 2,) * 2, rel=1e-10)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("weight", [1, np.int8(100), np.float16(0.25), 0.25])
def test_summary_resumes(tmp_path, format, weight):
    save, load = FORMATS[format]
    before, after = chainer.DictSummary(), chainer.DictSummary()
    for _ in range(3):
        before.add({"loss": (chainer.Variable(np.array(0.9, "e")), weight)})
    save(str(tmp_path / "summary"), before)
    load(str(tmp_path / "summary"), after)
    after.add({"loss": (np.float16(0), weight)})
    assert after.compute_mean() == {"loss": pytest.approx(0.75 * float(np.float16(0.9)), 1e-12)}


def test_micro_average_of_small_integers():
    average = extensions.MicroAverage("hits", "total", "rate", trigger=lambda t: t.last)
    observation = {"hits": np.int8(90), "total": np.array(120, "b")}
    with chainer.Reporter().scope(observation):
        for last in (False, False, True):
            average(types.SimpleNamespace(observation=observation, last=last))
    assert observation["rate"] == 0.75


def test_hdf5_text_and_bytes():
    with h5py.File(io.BytesIO(), "w") as file:
        file["foreign"] = "abc"
        write, read = serializers.HDF5Serializer(file), serializers.HDF5Deserializer(file)
        write("text", "größe")
        write("bytes", b"abc")
        assert read("foreign", "") == "abc"
        assert read("text", "") == "größe"
        assert read("text", None) == "größe"
        assert read("bytes", b"") == b"abc"


def test_hdf5_reports_what_it_cannot_store(tmp_path):
    with pytest.raises(TypeError, match="no native HDF5 equivalent"):
        serializers.save_hdf5(tmp_path / "file", {"key": object()})


@pytest.mark.parametrize("format", FORMATS)
def test_trainer_resumes_in_mid_epoch(tmp_path, format):
    def make_trainer():
        x = np.linspace(-1, 1, 16, dtype="f").reshape(8, 2)
        data = chainer.datasets.TupleDataset(x, np.arange(8, dtype="i") // 4)
        model = chainer.links.Classifier(chainer.links.Linear(2, 2, initialW=0.5))
        iterator = chainer.iterators.SerialIterator(data, 2, order_sampler=lambda o, _: o)
        updater = training.StandardUpdater(iterator, chainer.optimizers.Adam(0.1).setup(model))
        trainer = training.Trainer(updater, (3, "epoch"), out=str(tmp_path))
        trainer.extend(extensions.LogReport())
        return trainer

    def losses(trainer):
        trainer.run()
        return [entry["main/loss"] for entry in trainer.get_extension("LogReport").log]

    save, load = FORMATS[format]
    whole, resumed = make_trainer(), make_trainer()
    snapshot = extensions.snapshot(savefun=save, filename="at{.updater.iteration}")
    whole.extend(snapshot, trigger=(6, "iteration"))
    expected = losses(whole)
    load(str(tmp_path / "at6"), resumed)
    assert len(expected) == 3
    assert losses(resumed) == expected


def test_caffe_export_and_import(tmp_path):
    from chainer.exporters import caffe
    from chainer.links.caffe import CaffeFunction
    from chainer.links.caffe.protobuf3 import caffe_pb2

    model = chainer.Sequential(chainer.links.Convolution2D(1, 2, 2, initial_bias=1), F.relu)
    x = chainer.Variable(np.linspace(-1, 1, 9, dtype="f").reshape(1, 1, 3, 3))
    caffe.export(model, [x], str(tmp_path))
    path = tmp_path / "chainer_model.caffemodel"
    net = caffe_pb2.NetParameter.FromString(path.read_bytes())
    (y,) = CaffeFunction(str(path))({"data": x}, [net.layer[-1].top[0]])
    np.testing.assert_allclose(y.array, model(x).array, rtol=1e-6)
    assert pickle.loads(pickle.dumps(net)) == net


def test_a_deconvolution_of_data_has_a_filter_gradient():
    w = chainer.Variable(np.ones((1, 1, 2, 2), "f"))
    y = chainer.functions.deconvolution_2d(np.ones((1, 1, 3, 3), "f"), w)
    chainer.functions.sum(y).backward()
    assert (w.grad == 9).all()


def test_a_communicator_may_bring_its_own_optimizer():
    import chainermn

    own = types.SimpleNamespace(_multi_node_optimizer=lambda *arguments: arguments)
    assert chainermn.create_multi_node_optimizer("inner", own, True) == ("inner", True, True)
    assert chainermn.create_multi_node_optimizer("inner", "stock").communicator == "stock"
    with pytest.raises(ValueError, match="double buffering"):
        chainermn.create_multi_node_optimizer("inner", "stock", double_buffering=True)


@pytest.mark.parametrize("uses", ["io", "oi", "oio", "ioi", "non", "ono"])
def test_a_parameter_inside_and_outside_forget_gets_its_whole_gradient(uses):
    w, y = chainer.Parameter(np.ones(())), chainer.Variable(np.ones(()))
    w.grad = np.array(10.0)
    steps = {
        "o": lambda y: y * w,
        "i": lambda y: F.forget(steps["o"], y),
        "n": lambda y: F.forget(lambda z: steps["i"](z) * w, y),
    }
    for use in uses:
        y = steps[use](y)
    y.backward()
    assert w.grad == 10 + len(uses) + uses.count("n")
