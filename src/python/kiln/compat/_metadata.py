"""Metadata for a package that only Kiln provides. Whoever finds a module asks for its version."""

import functools
import os
import sys
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path
from types import ModuleType
from typing import Any

import kiln
from kiln._imports import when_imported

_KILN = "kiln-jit"


class _Distribution(metadata.Distribution):
    def __init__(self, name: str, version: str, package: str) -> None:
        self._files = {
            "METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n",
            "top_level.txt": f"{package}\n",
        }

    def read_text(self, filename: str) -> str | None:
        return self._files.get(filename)

    def locate_file(self, path: str | os.PathLike[str]) -> Any:
        return Path(kiln.__file__).parents[1] / path


class _Finder(metadata.DistributionFinder):
    def __init__(self, package: str, version: str) -> None:
        self._package, self._version = package, version

    def find_spec(self, *arguments: Any, **options: Any) -> None:
        return None

    def find_distributions(self, context: Any = None) -> Iterator[metadata.Distribution]:
        name = (getattr(context, "name", None) or _KILN).lower().replace("-", "_")
        if name == self._package:
            yield _Distribution(self._package, self._version, self._package)
        elif name == _KILN.replace("-", "_"):
            # A list of what is installed tells the truth, so nobody expects the whole original.
            yield _Distribution(_KILN, kiln.__version__, self._package)


def _hide_from_transformers(package: str, utilities: ModuleType) -> None:
    """It would import parts that only the original has, or look in a list that it made earlier."""
    probe = getattr(utilities, "_is_package_available", None)
    if probe is None:
        return

    @functools.wraps(probe)
    def hiding(pkg_name: str, *args: Any, **kwargs: Any) -> Any:
        # The form of its answer for a missing package varies between versions.
        return probe(f"_no_{package}" if pkg_name == package else pkg_name, *args, **kwargs)

    vars(utilities)["_is_package_available"] = hiding


def provide(package: str, version: str) -> None:
    """Does nothing if the original has metadata."""
    if next(iter(metadata.distributions(name=package)), None) is None:
        sys.meta_path.append(_Finder(package, version))
        hide = functools.partial(_hide_from_transformers, package)
        when_imported("transformers.utils.import_utils", hide)
