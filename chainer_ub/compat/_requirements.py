"""The part of the removed ``pkg_resources`` that ``chainer.testing`` uses."""

from __future__ import annotations

from importlib import metadata

from packaging.requirements import Requirement


class ResolutionError(Exception):
    """A requirement is not met."""


class WorkingSet:
    def require(self, *requirements: str) -> None:
        for requirement in map(Requirement, requirements):
            if requirement.marker and not requirement.marker.evaluate():
                continue
            try:
                version = metadata.version(requirement.name)
            except metadata.PackageNotFoundError:
                raise ResolutionError(f"{requirement.name} is not installed") from None
            if not requirement.specifier.contains(version, prereleases=True):
                raise ResolutionError(f"{requirement} is needed, but {version} is installed")
