"""What is broken in Chainer 7.8.1, module by module."""

from __future__ import annotations

import sys
from types import ModuleType

from chainer_ub.compat import (
    _caffe,
    _communicators,
    _evaluation,
    _float16,
    _forget,
    _hdf5,
    _iterators,
    _loss_scale,
    _normalization,
    _onnx,
    _rule_state,
    _sums,
    _workers,
)
from chainer_ub.compat._float16 import always, has_long_axis, on_host, on_host_or_long
from chainer_ub.compat._loader import Mend

_PKG_RESOURCES = Mend(
    {"import pkg_resources": "from chainer_ub.compat import _requirements as pkg_resources"}
)
_FLOAT_EPS = {"self.eps = eps\n": "self.eps = float(eps)\n"}
_EMPTY_EPOCH = {
    "self.current_position / self._epoch_size": "self.current_position / (self._epoch_size or 1)"
}
_EMPTY_FINETUNING = Mend(
    {
        "\n\n        if configuration.config.train:": (
            "\n        finetune = finetune and x.size\n        if configuration.config.train:"
        )
    }
)
_UNBIASED = "            adjust = m / max(m - 1., 1.)  # unbiased"
_CONTEXT = {"_context": _workers.context}
_WIDEN = {"_widen": _float16.widen}
# CuPy 14 moved float16 out of the header that every kernel gets.
_FLOAT16_HEADER = "#if __has_include(<cupy/float16.cuh>)\n#include <cupy/float16.cuh>\n#endif\n"


def _mend_optimizer(module: ModuleType) -> None:
    _loss_scale.mend_optimizer(module)
    _rule_state.mend_optimizer(module)


def _wide(condition: _float16.Condition, *names: str) -> Mend:
    return Mend(after=_float16.mend(condition, *names))


def _cast_addends(*addends: str) -> dict[str, str]:
    """CuPy 14's atomicAdd takes a float16 for a float16, and a product of two is a float."""
    return {f", {addend});": f", T({addend}));" for addend in addends}


def _lazy_scipy(package: str, function: str) -> dict[str, str]:
    """SciPy loads a package on first use. All of them would be a third of ``import chainer``."""
    call = f"{package}.{function}("
    return {f"from scipy import {package}": "import scipy", call: f"scipy.{call}"}


MENDS = {
    # The checks need two removed modules, and warn of any CuPy after 7 and of macOS's own BLAS.
    "chainer._environment_check": Mend(
        {
            "import numpy.distutils.system_info": "",
            "import pkg_resources": "",
            "    _check_osx_numpy_backend()": "",
            "    _check_optional_dependencies()": "",
        }
    ),
    "chainer.testing.helper": _PKG_RESOURCES,
    "chainer.testing.doctest_helper": _PKG_RESOURCES,
    "chainer.datasets.svhn": Mend(_lazy_scipy("io", "loadmat")),
    "chainer.distributions.multivariate_normal": Mend({"import scipy.linalg": "import scipy"}),
    **{
        f"chainer.functions.math.{name}": Mend(_lazy_scipy("special", name))
        for name in ("erfcinv", "erfcx", "erfinv", "ndtri")
    },
    # Names that NumPy and Python have removed.
    "chainer.functions.array.as_strided": Mend(
        {
            "np.sctypes['int']": "(np.int8, np.int16, np.int32, np.int64)",
            "np.sctypes['float']": "(np.float16, np.float32, np.float64, np.longdouble)",
        }
    ),
    "chainer.functions.array.resize_images": Mend(
        {"numpy.float)": "numpy.float64)", **_cast_addends(*(f"w{n} * gy" for n in range(4)))}
    ),
    "chainer.backends.cuda": Mend(
        {
            "time.clock()": "time.perf_counter()",
            # It asks for a CuPy with cuDNN, and CuPy 14 has none; our layers call cuDNN themselves.
            "if (not cudnn_enabled and\n": "if (_cupy_major < 14 and not cudnn_enabled and\n",
        }
    ),
    "chainer.training.updaters.multiprocess_parallel_updater": Mend(
        {
            "'_memcpy_gather',\n": f"'_memcpy_gather', preamble={_FLOAT16_HEADER!r},\n",
            "'_memcpy_scatter',\n": f"'_memcpy_scatter', preamble={_FLOAT16_HEADER!r},\n",
            "multiprocessing.get_start_method()": "_context().get_start_method()",
        },
        after=_workers.mend_parallel_updater,
        names=_CONTEXT,
    ),
    "chainer.functions.loss.negative_sampling": Mend(_cast_addends("gi * x[(i / m) * c + j]")),
    "chainer.links.loss.hierarchical_softmax": Mend(_cast_addends("g * w[w_ind]", "g * x[x_ind]")),
    # Backward crashes if only the filter needs a gradient.
    "chainer.functions.connection.deconvolution_2d": Mend(
        {"self._set_cover_all(x, W)": "self._set_cover_all(x.shape, W.shape)"}
    ),
    # What NumPy 2 and SciPy now refuse, or return in another form.
    "chainermn.communicators._memory_utility": Mend(
        {
            "xp.array(v, copy=False, dtype=transfer_dtype)": "v.astype(transfer_dtype)",
            "chainer.cuda.raw(r'''": f"chainer.cuda.raw({_FLOAT16_HEADER!r} r'''",
        },
        after=_loss_scale.mend_exchange,
    ),
    "chainer.distributions.categorical": Mend({"[mg + [": "[list(mg) + ["}),
    "chainer.functions.array.pad_sequence": Mend(
        {"l:] = self.padding": "l:] = numpy.array(self.padding).astype(y.dtype)[()]"}
    ),
    "chainer.functions.math.sparse_matmul": Mend(
        {
            **_lazy_scipy("sparse", "coo_matrix"),
            "= _coo_matmul_cpu(A_data,": (
                "= _coo_matmul_cpu(A_data.astype('f') if A_data.dtype == 'e' else A_data,"
            ),
        }
    ),
    "chainer.variable": Mend(
        {
            "None if gv is None else gv.array\n": "None if gv is None else gv.raw_array\n",
            "getattr(array, 'device', 'CPU')": (
                "'CPU' if xp is numpy else getattr(array, 'device', 'CPU')"
            ),
            "('enable_backprop', enable_double_backprop):": (
                "('enable_backprop', enable_double_backprop), "
                "chainer.using_config('_loss_scale', loss_scale):"
            ),
        }
    ),
    # NumPy 2's scalars: a narrow one is no longer widened, and a wide one widens an array.
    "chainer.reporter": Mend(after=_sums.mend_summary),
    "chainer.training.extensions.micro_average": Mend(
        {
            "+= observation[self._numerator_key]": "+= _widen(observation[self._numerator_key])",
            "+= observation[self._denominator_key]": (
                "+= _widen(observation[self._denominator_key])"
            ),
        },
        names={"_widen": _sums.widen},
    ),
    # h5py 3 reads text as bytes, and has never written NumPy's text arrays.
    "chainer.serializers.hdf5": Mend(
        {
            "data=arr,": "data=arr.item() if arr.shape == () and arr.dtype.kind == 'U' else arr,",
            "if value is None:\n            return numpy.asarray(dataset)": (
                "if value is None:\n            return numpy.asarray(_read(dataset, value))"
            ),
            "type(value)(numpy.asarray(dataset))": "type(value)(_read(dataset, value))",
            "sys.exec_info()": "sys.exc_info()",
        },
        names={"_read": _hdf5.read},
    ),
    # A communicator may bring the optimizer that trains best with it.
    "chainermn.optimizers": Mend(
        {
            "    if double_buffering:\n"
            "        from chainermn.communicators.pure_nccl_communicator \\\n": (
                "    if hasattr(communicator, '_multi_node_optimizer'): return communicator"
                "._multi_node_optimizer(actual_optimizer, double_buffering, zero_fill)\n"
                "    if double_buffering:\n"
                "        from chainermn.communicators.pure_nccl_communicator "
            ),
            "= var2.grad, var1.grad": (
                "= var2.grad, var1.grad; "
                "var1._loss_scale, var2._loss_scale = var2._loss_scale, var1._loss_scale"
            ),
        }
    ),
    # The trainer finalizes after Ctrl-C or an error too, which is when the snapshots are needed.
    "chainermn.extensions.checkpoint": Mend(
        {"files2remove = self.files\n": "files2remove = () if _exc_info()[0] else self.files\n"},
        names={"_exc_info": sys.exc_info},
    ),
    "chainer.links.caffe.protobuf3.caffe_pb2": Mend(instead=_caffe.build_messages),
    "chainermn.communicators.mpi_communicator_base": Mend(after=_communicators.mend_base),
    "chainermn.communicators.pure_nccl_communicator": Mend(
        {
            ".set_config(name, **kwargs)": ".set_config(name, value, **kwargs)",
            "stream.synchronize()\n            array_a": (
                "(stream or chainer.cuda.Stream.null).synchronize()\n            array_a"
            ),
        }
    ),
    # Loss scaling, and snapshots from before the first step.
    "chainer.optimizer": Mend(
        {
            # A step that has overflowed is skipped whole.
            "self.call_hooks('pre')": "self.is_safe_to_update() and self.call_hooks('pre')",
            "self.call_hooks('post')": "self.is_safe_to_update() and self.call_hooks('post')",
            "xp.all(xp.isfinite(param.grad))": (
                "((grad := _gradient(param)) is None or xp.all(xp.isfinite(grad)))"
            ),
            # The rule reads the gradient of a lazy float16 parameter's stand-in.
            "assert param.array is None": "param.cleargrad()",
        },
        after=_mend_optimizer,
        names={"_gradient": _loss_scale.gradient},
    ),
    "chainer.function_node": Mend(after=_loss_scale.mend_grad),
    "chainer.graph_optimizations.static_graph": Mend(after=_loss_scale.mend_static_graph),
    "chainer.functions.util.forget": Mend(
        {"False, None)": "False, getattr(chainer.config, '_loss_scale', None)); _count()"},
        names={"_count": _forget.count_inner_pass},
    ),
    "chainer._backprop_utils": Mend(after=_forget.mend_table),
    "chainer.training.updaters.parallel_updater": Mend(
        {"=self.loss_scale)\n\n": "=self.loss_scale)\n        _share_scale(model_main)\n"},
        names={"_share_scale": _loss_scale.share_scale},
    ),
    "chainer.training.trainer": Mend(
        {
            "_time', self.elapsed_time)": (
                "_time', self._snapshot_elapsed_time if self._start_at is None "
                "else self.elapsed_time)"
            )
        }
    ),
    # Evaluation.
    "chainer.training.extensions.evaluator": Mend(
        {
            "for batch in it:": "for batch, weight in _evaluation.weighed_batches(self, it):",
            "summary.add(observation)": "_evaluation.add(summary, observation, weight)",
            "summary.compute_mean()": "_evaluation.conclude(self, summary)",
            "iterator.finalize()": "hasattr(iterator, 'finalize') and iterator.finalize()",
        },
        names={"_evaluation": _evaluation},
    ),
    "chainermn.extensions.multi_node_evaluator": Mend(
        {"global_mean_dict = {": "return _mean_over_ranks(self, local_mean_dict); _ = {"},
        after=_evaluation.mend_generic_evaluator,
        names={"_mean_over_ranks": _evaluation.mean_over_ranks},
    ),
    "chainermn.datasets.scatter": Mend(
        {
            "chainer.datasets.SubDataset(dataset, b, e, order)": (
                "_mark_padding(chainer.datasets.SubDataset(dataset, b, e, order), "
                "len(dataset), comm, force_equal_length)"
            )
        },
        names={"_mark_padding": _evaluation.mark_padding},
    ),
    # Iterators and other workers. A rank's share of a dataset may be empty.
    "chainer.iterators._statemachine": Mend(
        {"epoch > 0:": "(epoch > 0 or not (dataset_len if order is None else len(order))):"}
    ),
    "chainer.iterators.serial_iterator": Mend(_EMPTY_EPOCH),
    "chainer.iterators.multithread_iterator": Mend(_EMPTY_EPOCH, after=_iterators.mend_multithread),
    "chainer.iterators.multiprocess_iterator": Mend(
        {
            ".setDaemon(True)": ".daemon = True",
            "= multiprocessing.Pool(": "= _context().Pool(",
            **_EMPTY_EPOCH,
        },
        after=_iterators.mend_multiprocess,
        names=_CONTEXT,
    ),
    "chainer.training.extensions.snapshot_writers": Mend(
        {"return multiprocessing.": "return _context()."}, names=_CONTEXT
    ),
    "chainermn.iterators.multi_node_iterator": Mend(
        {"int(_size)": "int(_size.item())"}, after=_iterators.mend_multi_node
    ),
    "chainermn.iterators.synchronized_iterator": Mend(after=_iterators.mend_synchronized),
    # Normalization.
    "chainer.functions.normalization.batch_normalization": Mend(
        {
            **_FLOAT_EPS,
            f":\n            m = x.size // gamma.size\n{_UNBIASED}": (
                f" and self.samples:\n            m = self.samples\n{_UNBIASED}"
            ),
            "(x.size // gamma.size))\n        if xp": "(self.divisor or 1))\n        if xp",
            "(x.size // gamma.size))\n        r =": "(x.size // gamma.size or 1))\n        r =",
            "use_cudnn = mode.": "use_cudnn = x.size and mode.",
            "use_ideep = mode.": "use_ideep = x.size and mode.",
        },
        after=_normalization.mend_batch_normalization,
    ),
    "chainer.functions.normalization.batch_renormalization": Mend(
        {
            "mean = x.mean(axis=axis,": "mean, var = _moments(x, axis,",
            "var = x.var(axis=axis, dtype=gamma.dtype)": "",
            "if self.update_statistics:": "if self.update_statistics and x.size:",
            "type(x.size // gamma.size)": "type(x.size // gamma.size or 1)",
        },
        after=_normalization.mend_renormalization,
        names={"_moments": _normalization.moments},
    ),
    "chainer.functions.normalization.decorrelated_batch_normalization": Mend(
        after=_normalization.mend_decorrelated
    ),
    "chainer.links.normalization.batch_normalization": _EMPTY_FINETUNING,
    "chainer.links.normalization.batch_renormalization": _EMPTY_FINETUNING,
    "chainer.links.normalization.decorrelated_batch_normalization": _EMPTY_FINETUNING,
    "chainermn.functions.batch_normalization": Mend(after=_normalization.mend_multi_node),
    "chainermn.links.batch_normalization": Mend(
        {"beta))[0]": "beta))[0]; self.N -= bool(finetune) and not func._impl.samples"}
    ),
    # Counts and sums in float16.
    "chainer.functions.normalization.layer_normalization": Mend(
        {
            **_FLOAT_EPS,
            "g_inv_std = F.sum(": "g_inv_std = F.mean(",
            "g_mu = F.sum(": "g_mu = F.mean(",
            " * (1. / n_units)": "",
        }
    ),
    "chainer.functions.normalization.group_normalization": Mend(
        {
            "x.mean(axis=1, dtype=interm_dtype)": (
                "x.mean(axis=1, dtype=numpy.promote_types(interm_dtype, 'f')).astype(interm_dtype)"
            )
        },
        after=_float16.mend(_float16.on_host, "_ScaleShiftGrad.forward"),
    ),
    "chainer.optimizer_hooks.gradient_clipping": Mend(
        {"g.ravel()": "_widen(g).ravel()"}, names=_WIDEN
    ),
    "chainer.optimizer_hooks.gradient_lars": Mend(
        {"linalg.norm(p)": "linalg.norm(_widen(p))", "linalg.norm(g)": "linalg.norm(_widen(g))"},
        names=_WIDEN,
    ),
    "chainer.training.extensions.parameter_statistics": Mend(after=_float16.mend_statistics),
    "chainer.link_hooks.spectral_normalization": _wide(always, "l2normalize"),
    "chainer.functions.activation.log_softmax": _wide(
        on_host_or_long, "logsumexp", "LogSoftmaxGrad.forward"
    ),
    "chainer.functions.activation.prelu": _wide(always, "PReLUFunctionGrad.forward_cpu"),
    "chainer.functions.activation.softmax": _wide(
        on_host_or_long, "Softmax.forward", "_SoftmaxGrad.forward"
    ),
    "chainer.functions.activation.swish": _wide(always, "SwishGrad.forward_cpu"),
    "chainer.functions.array.repeat": _wide(on_host, "RepeatGrad.forward"),
    "chainer.functions.connection.bilinear": _wide(on_host, "BilinearFunctionGrad.forward"),
    "chainer.functions.evaluation.accuracy": _wide(always, "Accuracy._forward"),
    "chainer.functions.evaluation.r2_score": _wide(always, "r2_score"),
    "chainer.functions.loss.contrastive": _wide(always, "contrastive"),
    "chainer.functions.loss.crf1d": _wide(always, "crf1d"),
    "chainer.functions.loss.cross_covariance": _wide(always, "cross_covariance"),
    "chainer.functions.loss.ctc": _wide(has_long_axis, "connectionist_temporal_classification"),
    "chainer.functions.loss.decov": _wide(always, "decov"),
    "chainer.functions.loss.discriminative_loss": _wide(
        always, "DiscriminativeMarginBasedClusteringLoss.__call__"
    ),
    "chainer.functions.loss.hinge": _wide(always, "hinge"),
    "chainer.functions.loss.mean_absolute_error": _wide(always, "mean_absolute_error"),
    "chainer.functions.loss.mean_squared_error": _wide(always, "mean_squared_error"),
    "chainer.functions.loss.sigmoid_cross_entropy": _wide(
        always, "SigmoidCrossEntropy.forward", "SigmoidCrossEntropyGrad.forward"
    ),
    "chainer.functions.loss.softmax_cross_entropy": _wide(
        always,
        "SoftmaxCrossEntropy._soft_target_loss",
        "_SoftmaxCrossEntropyGrad_NoDoubleBackprop.forward_cpu",
    ),
    "chainer.functions.loss.triplet": _wide(always, "triplet"),
    "chainer.functions.math.average": _wide(_float16.has_weights, "average"),
    "chainer.functions.math.basic_math": _wide(_float16.has_extreme_factor, "MulConstant.forward"),
    "chainer.functions.math.logsumexp": _wide(always, "LogSumExp.forward"),
    "chainer.functions.math.sum": _wide(on_host, "Sum.forward", "SumTo.forward"),
    "chainer.functions.normalization.l2_normalization": _wide(always, "normalize"),
    "chainer.functions.pooling.average_pooling_2d": _wide(
        _float16.has_wide_window, "average_pooling_2d"
    ),
    "chainer.functions.pooling.average_pooling_nd": Mend(
        # Under NumPy 1, a window of over 65,535 makes the widths float64.
        {"(axis=y_axis) / width": "(axis=y_axis) / width.astype(x.dtype)"},
        after=_float16.mend(_float16.has_wide_window, "average_pooling_nd"),
    ),
    "chainer.functions.pooling.roi_average_pooling_2d": _wide(always, "roi_average_pooling_2d"),
    **_onnx.MENDS,
}
