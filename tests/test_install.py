"""Every way of installing, each from its own copy of the source into a fresh environment.

The environments borrow NumPy and the other dependencies from the one that runs the tests.
"""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import tarfile
import zipfile
from pathlib import Path

import pytest

pytestmark = pytest.mark.install

ROOT = Path(__file__).resolve().parent.parent
KERNELS = "chainer_ub/convolution/cpu"
SDIST = "chainer-7.8.1.tar.gz"
# Every route compiles and links every source. Optimizing them is most of a build, and is checked by
# the install that these tests run in. CI sets CC to a compiler that remembers that one.
QUICK_COMPILER = """sh -c 'exec cc "$@" -O0' cc"""
PROBE = """
import ctypes, importlib.util, json
import chainer, numpy
x = chainer.Variable(numpy.array(3.0))
(x * x).backward()
packages = "native", "ops", "convolution.cpu", "codecs.cpu"
specs = [importlib.util.find_spec(f"chainer_ub.{each}._kernels") for each in packages]
from chainer_ub.codecs.cuda import launch
launch.source()
print(json.dumps({
    "grad": float(x.grad),
    "limit": chainer.config.ub_workspace_limit,
    "chainer": chainer.__file__,
    "kernels": all(spec and ctypes.CDLL(spec.origin, ctypes.RTLD_GLOBAL) for spec in specs),
}))
"""


def run(*command, cwd=None, fails=False, **variables):
    inherited = {
        name: value
        for name, value in os.environ.items()
        if name != "PYTHONPATH" and not name.startswith("CHAINER_")
    }
    result = subprocess.run(
        command,
        cwd=cwd,
        env={"CC": QUICK_COMPILER, "PIP_COMPILE": "0", **inherited, **variables},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    assert bool(result.returncode) == fails, result.stdout
    return result.stdout


def copy_source(target):
    made = ".*", "*.so", "*.egg-info", "__pycache__", "build", "dist"
    shutil.copytree(ROOT, target, ignore=shutil.ignore_patterns(*made))
    return target


class Environment:
    def __init__(self, folder):
        run(sys.executable, "-m", "venv", "--without-pip", folder)
        self.folder = folder
        self.python = folder / "bin" / "python"
        (self.site,) = folder.glob("lib/*/site-packages")

    def pip(self, *args, **options):
        return run(sys.executable, "-m", "pip", "--python", self.python, *args, **options)

    def probe(self):
        # A folder named in a .pth file has its own .pth files ignored.
        (self.site / "borrowed.pth").write_text(sysconfig.get_path("purelib") + "\n")
        return json.loads(run(self.python, "-c", PROBE, cwd=self.folder))

    def assert_works(self, kernels=True):
        assert self.probe() == {
            "grad": 6.0,
            "limit": 64 * 2**20,
            "chainer": str(self.site / "chainer_ub_vendor" / "chainer" / "__init__.py"),
            "kernels": kernels,
        }
        (self.site / "borrowed.pth").unlink()

    def assert_clean(self):
        assert [path for path in self.site.rglob("*chainer*") if path.suffix != ".pyc"] == []
        assert run(self.python, "-c", "pass") == ""


@pytest.fixture
def source(tmp_path):
    return copy_source(tmp_path / "source")


@pytest.fixture
def environment(tmp_path):
    return Environment(tmp_path / "environment")


@pytest.fixture(scope="module")
def tools(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tools")
    run(sys.executable, "-m", "pip", "install", "--target", folder, "uv", "pip")
    return folder / "bin"


@pytest.fixture(scope="module")
def wheelhouse(tmp_path_factory):
    """The build requirements, without Chainer."""
    folder = tmp_path_factory.mktemp("wheelhouse")
    run(sys.executable, "-m", "pip", "download", "-d", folder, "setuptools", "wheel", "pip")
    return folder


def test_editable_install_survives_losing_its_source(source, environment):
    environment.pip("install", "--no-deps", "-e", ".", cwd=source)
    environment.assert_works()
    shutil.rmtree(source)
    assert run(environment.python, "-c", "pass") == ""
    environment.pip("uninstall", "-y", "chainer_ub")
    environment.assert_clean()


def test_git_url_by_the_newest_pip(source, environment, tools):
    run("git", "init", cwd=source)
    run("git", "add", ".", cwd=source)
    run("git", "-c", "user.name=a", "-c", "user.email=a@a", "commit", "-m", "a", cwd=source)
    pip = sys.executable, tools.parent / "pip" / "__pip-runner__.py", "--python", environment.python
    run(*pip, "install", "--no-deps", f"chainer_ub[mpi,onnx] @ git+{source.as_uri()}")
    environment.assert_works()
    environment.pip("uninstall", "-y", "chainer_ub")
    environment.assert_clean()


def test_wheel_built_from_the_sdist_and_moved(source, environment, tools, tmp_path):
    run(tools / "uv", "build", "--python", sys.executable, cwd=source)
    moved = Path(shutil.move(source / "dist", tmp_path / "moved"))
    shutil.rmtree(source)

    (sdist,) = moved.glob("*.tar.gz")
    with tarfile.open(sdist) as archive:
        names = {name.partition("/")[2] for name in archive.getnames()}
    assert {f"{KERNELS}/{path.name}" for path in (ROOT / KERNELS).glob("*.[ch]")} <= names
    (wheel,) = moved.glob("*-cp310-abi3-*.whl")
    with zipfile.ZipFile(wheel) as archive:
        assert b"Preferred Networks" in b"".join(
            archive.read(name) for name in archive.namelist() if name.endswith("LICENSE")
        )

    environment.pip("install", "--no-deps", "--no-index", wheel)
    environment.assert_works()


def test_uv(source, environment, tools):
    """CI's own environments are a plain and an editable install by uv."""
    options = ["--python", environment.python]
    run(tools / "uv", "pip", "install", *options, "--no-deps", "-e", ".", cwd=source)
    environment.assert_works()
    run(tools / "uv", "pip", "uninstall", *options, "chainer_ub")
    environment.assert_clean()


def test_offline_and_without_a_compiler(source, environment, wheelhouse, tmp_path):
    shutil.copytree(wheelhouse, tmp_path / "local files")
    run(sys.executable, source / "build_support" / "chainer_release.py", tmp_path / "local files")
    options = ["--no-deps", "--no-index", "--find-links", "../local files"]
    environment.pip("install", *options, ".", cwd=source, CC="false")
    environment.assert_works(kernels=False)


def test_missing_sdist_names_the_remedy(source, environment, wheelhouse):
    options = ["--no-deps", "--no-index", "--find-links", wheelhouse]
    assert "chainer_release.py DIR" in environment.pip("install", *options, source, fails=True)


def test_altered_sdist_is_refused(source, tmp_path):
    (source / SDIST).write_bytes(b"not the release")
    script = source / "build_support" / "chainer_release.py"
    assert "DO NOT MATCH THE HASHES" in run(sys.executable, script, tmp_path / "out", fails=True)
