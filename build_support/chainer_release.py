"""Gets Chainer's published release through pip, checked against its hash.

``python build_support/chainer_release.py DIR`` saves the sdist in DIR, for an offline build.
"""

from __future__ import annotations

import argparse
import importlib.util
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import installer_options

VERSION = "7.8.1"
SHA256 = "179f06176f8d7a42385bc7811956db04e68213cfe30f5081491b9e2b6ff70de8"

# Chainer's setup.py asks pkg_resources, which setuptools 82 removed, whether two obsolete
# packages are installed. They cannot clash with a copy in a private folder.
_PKG_RESOURCES = """\
class DistributionNotFound(Exception): pass
def get_distribution(name): raise DistributionNotFound(name)
"""

_REMEDY = f"""
chainer_ub could not get and build chainer-{VERSION}.tar.gz; pip's reason is above.
Without a package index, run this on a machine that has one:

    python -m pip install setuptools
    python build_support/chainer_release.py DIR

Then copy DIR/chainer-{VERSION}.tar.gz next to chainer_ub's setup.py, or name its folder
in PIP_FIND_LINKS, and install again. See docs/install.rst.
"""


def _pip(*args: str | Path) -> None:
    # These name our build backend, and would send the inner pip there for Chainer's.
    ours = ("_PYPROJECT_HOOKS_", "PEP517_")
    environment = {
        **{name: value for name, value in os.environ.items() if not name.startswith(ours)},
        **installer_options.as_pip_environment(),
        "CHAINER_BUILD_CHAINERX": "0",
        "PIP_DISABLE_PIP_VERSION_CHECK": "1",
        "PIP_REQUIRE_VIRTUALENV": "0",
    }
    options: list[str | Path] = ["--no-deps", "--no-build-isolation", "--no-binary", "chainer"]
    source_root = Path(__file__).resolve().parent.parent
    if (source_root / f"chainer-{VERSION}.tar.gz").exists():
        options += ["--no-index", "--find-links", source_root]
    with tempfile.TemporaryDirectory() as scratch:
        if importlib.util.find_spec("pkg_resources") is None:
            Path(scratch, "pkg_resources.py").write_text(_PKG_RESOURCES)
            paths = [scratch, environment.get("PYTHONPATH")]
            environment["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
        requirement = Path(scratch, "chainer.txt")
        requirement.write_text(f"chainer=={VERSION} --hash=sha256:{SHA256}\n")
        command = [sys.executable, "-m", "pip", *args, *options, "--require-hashes"]
        if subprocess.run([*command, "-r", requirement], env=environment).returncode:
            raise SystemExit(_REMEDY)


def install(folder: Path) -> None:
    """Installs the release into ``folder``, with its licence and metadata."""
    _pip("install", "--no-user", "--no-compile", "--no-warn-conflicts", "--target", folder)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Save Chainer's sdist for an offline build.")
    parser.add_argument("folder", type=Path)
    _pip("download", "--dest", parser.parse_args().folder)
