"""setuptools' build backend, with Chainer and the start-up hook added to every wheel.

They are added to the finished wheel because setuptools has no way to put files into an
editable one.
"""

from __future__ import annotations

import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import chainer_release
from setuptools import build_meta

build_sdist = build_meta.build_sdist
get_requires_for_build_editable = build_meta.get_requires_for_build_editable
get_requires_for_build_sdist = build_meta.get_requires_for_build_sdist
get_requires_for_build_wheel = build_meta.get_requires_for_build_wheel
prepare_metadata_for_build_editable = build_meta.prepare_metadata_for_build_editable
prepare_metadata_for_build_wheel = build_meta.prepare_metadata_for_build_wheel


def _wheel_tool(*args: str | Path) -> None:
    subprocess.run([sys.executable, "-m", "wheel", *args], check=True)


def _with_chainer(build: Callable[..., str]) -> Callable[..., str]:
    def hook(
        wheel_directory: str,
        config_settings: dict[str, Any] | None = None,
        metadata_directory: str | None = None,
    ) -> str:
        with tempfile.TemporaryDirectory() as scratch:
            added, unpacked, packed = (Path(scratch, name) for name in ("add", "in", "out"))
            chainer_release.install(added / "chainer_ub_vendor")
            shutil.copy(Path(__file__).with_name("chainer_ub.pth"), added)

            name = build(scratch, config_settings, metadata_directory)
            _wheel_tool("unpack", Path(scratch, name), "--dest", unpacked)
            (root,) = unpacked.iterdir()
            shutil.copytree(added, root, dirs_exist_ok=True)
            packed.mkdir()
            _wheel_tool("pack", root, "--dest-dir", packed)
            (wheel,) = packed.iterdir()
            Path(wheel_directory).mkdir(parents=True, exist_ok=True)
            shutil.copy(wheel, wheel_directory)
            return wheel.name

    return hook


build_wheel = _with_chainer(build_meta.build_wheel)
build_editable = _with_chainer(build_meta.build_editable)
