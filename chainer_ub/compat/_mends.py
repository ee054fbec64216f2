"""What is broken in Chainer 7.8.1, module by module."""

from __future__ import annotations

from chainer_ub.compat import _caffe, _summary
from chainer_ub.compat._loader import Mend

_PKG_RESOURCES = Mend(
    {"import pkg_resources": "from chainer_ub.compat import _requirements as pkg_resources"}
)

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
    # Names that NumPy and Python have removed.
    "chainer.functions.array.as_strided": Mend(
        {
            "np.sctypes['int']": "(np.int8, np.int16, np.int32, np.int64)",
            "np.sctypes['float']": "(np.float16, np.float32, np.float64, np.longdouble)",
        }
    ),
    "chainer.functions.array.resize_images": Mend({"numpy.float)": "numpy.float64)"}),
    "chainer.backends.cuda": Mend({"time.clock()": "time.perf_counter()"}),
    "chainer.iterators.multiprocess_iterator": Mend({".setDaemon(True)": ".daemon = True"}),
    # Since NumPy 2, copy=False forbids a copy that the cast needs.
    "chainermn.communicators._memory_utility": Mend(
        {"xp.array(v, copy=False, dtype=transfer_dtype)": "v.astype(transfer_dtype)"}
    ),
    "chainer.reporter": Mend(after=_summary.mend),
    "chainer.links.caffe.protobuf3.caffe_pb2": Mend(instead=_caffe.build_messages),
}
