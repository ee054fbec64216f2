"""The C kernels. Everything else about the package is in pyproject.toml."""

from glob import glob

from setuptools import Extension, setup

kernels = Extension(
    "chainer_ub.convolution.cpu._kernels",
    sources=sorted(glob("chainer_ub/convolution/cpu/*.c")),
    depends=sorted(glob("chainer_ub/convolution/cpu/*.h")),
    # No -march: the kernels pick their instruction set at run time.
    extra_compile_args=[
        "-O3",
        "-std=gnu11",
        "-ffp-contract=fast",
        "-pthread",
        "-fvisibility=hidden",
        "-g0",
    ],
    extra_link_args=["-pthread"],
    py_limited_api=True,  # Plain C loaded by ctypes, so one wheel serves every Python.
    optional=True,  # Without a compiler the package runs on its NumPy path.
)

setup(
    ext_modules=[kernels] if kernels.sources else [],
    options={"bdist_wheel": {"py_limited_api": "cp310"}},
)
