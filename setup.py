"""The C kernels. Everything else about the package is in pyproject.toml."""

import os
from concurrent.futures import ThreadPoolExecutor
from glob import glob

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext


class BuildOnAllCores(build_ext):
    """setuptools builds libraries side by side, but the files of each in turn."""

    def build_extensions(self):
        compile_in_turn = self.compiler.compile

        def compile_at_once(sources, **options):
            jobs = [cores.submit(compile_in_turn, [source], **options) for source in sources]
            return [built for job in jobs for built in job.result()]

        self.compiler.compile, self.parallel = compile_at_once, len(self.extensions)
        with ThreadPoolExecutor(os.cpu_count()) as cores:
            super().build_extensions()


def kernels(folder: str, *flags: str) -> Extension:
    return Extension(
        f"chainer_ub.{folder.replace('/', '.')}._kernels",
        sources=sorted(glob(f"chainer_ub/{folder}/*.c")),
        depends=sorted(glob("chainer_ub/**/*.h", recursive=True)),
        include_dirs=[f"chainer_ub/{folder}", "chainer_ub/native"],
        # No -march: the kernels pick their instruction set at run time.
        extra_compile_args=["-O3", "-std=gnu11", "-pthread", "-fvisibility=hidden", "-g0", *flags],
        extra_link_args=["-pthread"],
        libraries=["m"],
        py_limited_api=True,  # Plain C loaded by ctypes, so one wheel serves every Python.
        optional=True,  # Without a compiler the package runs on its NumPy path.
    )


libraries = [
    kernels("native"),
    kernels("ops", "-ffp-contract=fast"),
    kernels("convolution/cpu", "-ffp-contract=fast"),
    # No fused multiply-add: ranks on different processors must decode to the same bits.
    kernels("codecs/cpu", "-ffp-contract=off", "-fno-trapping-math", "-Wno-psabi"),
]

setup(
    cmdclass={"build_ext": BuildOnAllCores},
    ext_modules=[library for library in libraries if library.sources],
    options={"bdist_wheel": {"py_limited_api": "cp310"}},
)
