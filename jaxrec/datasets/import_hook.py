"""Runs a callback once another package has been imported, without importing that package."""

import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


def call_after_import(module_name: str, callback: Callable[[ModuleType], None]) -> None:
    """Calls `callback` with the module now if it is imported, and otherwise at the end of its import."""
    if module := sys.modules.get(module_name):
        callback(module)
    else:
        sys.meta_path.insert(0, _PostImportFinder(module_name, callback))


class _PostImportFinder:
    """Finds one module through the other finders, and wraps its loader."""

    def __init__(self, module_name: str, callback: Callable[[ModuleType], None]):
        self._module_name, self._callback = module_name, callback

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name != self._module_name:
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            if spec := finder.find_spec(name, path, target):
                if spec.loader is not None:
                    spec.loader = _PostImportLoader(spec.loader, self._callback)  # type: ignore[assignment]
                return spec
        return None


class _PostImportLoader:
    """Delegates to a loader, and calls a callback after it has executed the module."""

    def __init__(self, loader: Any, callback: Callable[[ModuleType], None]):
        self._loader, self._callback = loader, callback

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__ is not None
        module.__loader__ = module.__spec__.loader = self._loader  # resource lookups depend on the loader's class
        self._loader.exec_module(module)
        self._callback(module)
