"""Where the installer that runs this build was told to look for packages.

pip and uv do not pass their command line to a build backend. Without it, the pip that fetches
Chainer would reach for the network during ``pip install --no-index --find-links DIR .``.
"""

from __future__ import annotations

import argparse
import os
from collections.abc import Mapping, Sequence
from pathlib import Path

_COMMANDS = {"install", "wheel", "download", "sync", "build", "add"}


def translate(argv: Sequence[str], cwd: Path, environ: Mapping[str, str]) -> dict[str, str]:
    """The PIP_* variables that mean what an installer's arguments and uv's variables mean."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--no-index", "--offline", action="store_true")
    parser.add_argument("-f", "--find-links", nargs="?", action="append", default=[])
    parser.add_argument("-i", "--index-url", "--default-index", nargs="?")
    given, _ = parser.parse_known_args(argv if _COMMANDS.intersection(argv) else [])

    result = {}
    if given.no_index:
        result["PIP_NO_INDEX"] = "1"
    if index := given.index_url or environ.get("UV_DEFAULT_INDEX") or environ.get("UV_INDEX_URL"):
        result["PIP_INDEX_URL"] = index
    links = [
        *given.find_links,
        *environ.get("UV_FIND_LINKS", "").split(","),
        *environ.get("PIP_FIND_LINKS", "").split(),
    ]
    # As URLs, because the build runs in another folder and pip splits the variable at spaces.
    urls = [
        link if "://" in link else (cwd / os.path.expanduser(link)).as_uri()
        for link in filter(None, links)
    ]
    if urls:
        result["PIP_FIND_LINKS"] = " ".join(urls)
    return result


def as_pip_environment() -> dict[str, str]:
    """``translate`` for the parent process, whose arguments are known on Linux alone."""
    installer = Path("/proc", str(os.getppid()))
    try:
        argv = os.fsdecode((installer / "cmdline").read_bytes()).split("\0")
        cwd = (installer / "cwd").readlink()
    except OSError:
        argv, cwd = [], Path.cwd()
    return translate(argv, cwd, os.environ)
