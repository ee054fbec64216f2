"""The hook as a fresh interpreter sees it."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import chainer
import pytest

import chainer_ub
from chainer_ub.compat import _vendor

CHAINER = Path(chainer.__file__).parent
# The same folders, but with no .pth file run and nothing naming our copy of Chainer.
WITHOUT_PTH = [str(Path(chainer_ub.__file__).parent.parent)] + [
    entry for entry in sys.path if os.path.basename(entry) != _vendor.FOLDER
]
MEAN = """
import numpy
summary = chainer.Summary()
for _ in range(5000):
    summary.add(numpy.float16(0.9))
print(round(float(summary.compute_mean()), 2), chainer.config.ub_workspace_limit)
"""


@pytest.fixture
def children_without_cupy():
    """These keep it, since Chainer must not warn of its version."""


@pytest.fixture
def python(tmp_path):
    def run(script, pth=True):
        variables = {k: v for k, v in os.environ.items() if not k.startswith("CHAINER_")}
        if not pth:
            script = f"import sys; sys.path[:] = {WITHOUT_PTH}\n{script}"
        command = [sys.executable, *([] if pth else ["-S"]), "-c", script]
        result = subprocess.run(
            command, cwd=tmp_path, env=variables, capture_output=True, text=True
        )
        assert (result.returncode, result.stderr) == (0, "")
        return result.stdout.split()

    return run


@pytest.mark.parametrize("imports", ["chainer", "chainer_ub, chainer", "chainermn, chainer"])
def test_any_import_order(python, imports):
    assert python(f"import {imports}{MEAN}") == ["0.9", "67108864"]


def test_without_the_pth_file(python):
    assert python(f"import chainer_ub, chainer{MEAN}", pth=False) == ["0.9", "67108864"]


def test_chainer_imported_before_the_hook(python):
    script = """
import sys, types, numpy
# Enough for Chainer to import unaided, as it does in an environment from its own time.
sys.modules["chainer._environment_check"] = checks = types.ModuleType("checks")
checks.check = lambda: None
sys.modules["cupy"] = None
vars(numpy).setdefault("sctypes", {"int": [numpy.int32, numpy.int64]})
sys.path.append(%r)
import chainer
from chainer.functions import resize_images
import chainer_ub
print(resize_images(numpy.array([[[[0.0, 2], [0, 2]]]], "f"), (2, 3)).array[0, 0, 0, 1])
"""
    output = python(script % str(CHAINER.parent) + MEAN, pth=False)
    assert output == ["1.0", "0.9", "67108864"]


def test_start_up_imports_only_the_hook(python):
    script = "import os; old = set(sys.modules); import chainer_ub; print(*set(sys.modules) - old)"
    expected = {"__future__", "chainer_ub", "chainer_ub.compat", "chainer_ub.compat._hook"}
    assert set(python(script, pth=False)) == expected


def test_scipys_packages_load_on_first_use(python):
    script = """
import sys
sys.modules["cupy"] = None  # It imports them too.
import chainer, chainer.functions as F, numpy, scipy
print(sys.modules.keys() & {"scipy.io", "scipy.linalg", "scipy.sparse", "scipy.special"})
x, eye = numpy.array([0.3], "f"), numpy.eye(1, dtype="f")
for name in "erfcinv", "erfcx", "erfinv", "ndtri":
    assert getattr(F, name)(x).array == getattr(scipy.special, name)(x)
chainer.distributions.MultivariateNormal(x, scale_tril=eye).log_prob(x)
"""
    assert python(script) == ["set()"]


def test_numpy_and_pkg_resources_are_left_alone(python):
    script = """
import sys, numpy, numpy.testing, numpy.ma, numpy.random, numpy.fft, numpy.polynomial
before = set(vars(numpy))
import chainer, chainer.testing
new = [name for name in set(vars(numpy)) - before if f"numpy.{name}" not in sys.modules]
print(new, "pkg_resources" in sys.modules, "numpy.distutils" in sys.modules)
"""
    assert python(script) == ["[]", "False", "False"]


@pytest.mark.parametrize(
    "expose",
    [
        "sys.path.append(own)",
        # As an editable install does.
        """
from importlib.machinery import PathFinder
class Finder:
    def find_spec(name, path, target=None):
        return PathFinder.find_spec(name, [own]) if name == "chainer" else None
sys.meta_path.append(Finder)
""",
    ],
    ids=["last on the path", "own finder"],
)
def test_users_copy_wins_and_is_mended_but_not_changed(python, tmp_path, expose):
    own = shutil.copytree(CHAINER, tmp_path / "own" / "chainer")
    script = f"import sys; own = {str(own.parent)!r}\n{expose}\n"
    script += f"import chainer; print(chainer.reporter.__file__.startswith(own)){MEAN}"
    assert python(script) == ["True", "0.9", "67108864"]
    for path in own.rglob("*.py"):
        assert path.read_bytes() == (CHAINER / path.relative_to(own)).read_bytes()
