"""Finds and executes config files: a user's own, or the built-in ones."""

import builtins
import hashlib
import importlib.util
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import FileFinder, ModuleSpec, SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from jaxrec.common.errors import JaxrecError
from jaxrec.common.files import open_local_file
from jaxrec.common.paths import is_bucket_path, parse_path
from jaxrec.config.schema import Config, Overrides

# The wheel holds the repository's configs/ directory inside the package.
_WHEEL_CONFIG_DIRECTORY = Path(__file__).parents[1] / "configs"
_CLONE_CONFIG_DIRECTORY = Path(__file__).parents[2] / "configs"
BUILT_IN_CONFIG_DIRECTORY = _WHEEL_CONFIG_DIRECTORY if _WHEEL_CONFIG_DIRECTORY.is_dir() else _CLONE_CONFIG_DIRECTORY
_PACKAGE_PREFIX = "jaxrec_config_"


def get_config(name: str | Path, overrides: Overrides | None = None) -> Config:
    """Executes a config file, and returns the result of its `get_config` function.

    Args:
        name: A built-in config (`steam` or `configs/steam.py`) or the path of a Python file. A recipe after a colon,
            as in `steam:sasrec`, is passed to the file's `get_config`.
        overrides: New field values by dotted name, such as `{"train.epochs": 5}`. Strings are converted.

    Returns:
        The config, with `overrides` applied.

    Raises:
        JaxrecError: If the file, the recipe or a field does not exist, a value is invalid, or the file has no
            `get_config` that returns a `Config`.
    """
    file, recipe = split_config_name(name)
    config_function = load_config_function(file, "get_config")
    config = config_function(recipe) if recipe else config_function()
    if not isinstance(config, Config):
        raise JaxrecError(f"get_config in {file} must return a jaxrec.Config, but returned {type(config).__name__}.")
    return config.override(overrides or {})


def split_config_name(name: str | Path) -> tuple[str, str]:
    """Splits `FILE:RECIPE` into the file and the recipe. The recipe is empty if `name` has none."""
    file, colon, recipe = str(name).rpartition(":")
    return (file, recipe) if colon and "/" not in recipe else (str(name), "")


def load_config_function(file: str | Path, function_name: str) -> Callable[..., Any]:
    """Executes a config, sweep or search-space file, and returns one of its functions.

    Raises:
        JaxrecError: If `file` does not exist, or does not define `function_name`.
    """
    with open_local_file(_find_config_file(parse_path(file))) as local_file:  # `tune` may write to a bucket
        module = _execute_config_file(local_file)
    function = getattr(module, function_name, None)
    if not callable(function):
        raise JaxrecError(f"{file} has no function {function_name}.")
    return function


def _find_config_file(file: Path) -> Path:
    """Returns `file` if it is an existing Python file, and otherwise the built-in file of that name."""
    if file.suffix == ".py" and file.is_file():
        return file
    relative_path = Path(*file.parts[1:]) if file.parts[:1] == ("configs",) and len(file.parts) > 1 else file
    if relative_path.name and not is_bucket_path(file):
        built_in_path = (BUILT_IN_CONFIG_DIRECTORY / relative_path).with_suffix(".py")
        if built_in_path.is_file():
            return built_in_path
    names = ", ".join(sorted(path.stem for path in BUILT_IN_CONFIG_DIRECTORY.glob("*.py")))
    raise JaxrecError(f"There is no config file {file}. The built-in configs are {names}.")


def _execute_config_file(path: Path) -> ModuleType:
    """Executes a config file from source, as a module of a private package that also holds its sibling files.

    `sys.path` is not changed, so equally named files in two directories never collide, and libraries never see them.
    """
    path = path.resolve()
    package_name = _PACKAGE_PREFIX + hashlib.sha256(bytes(path)).hexdigest()[:16]
    for name in list(sys.modules):
        if name.partition(".")[0] == package_name:
            del sys.modules[name]
    if _SiblingFinder not in sys.meta_path:
        sys.meta_path.insert(0, _SiblingFinder)
    package = sys.modules[package_name] = ModuleType(package_name)
    package.__path__ = [str(path.parent)]

    name = f"{package_name}.__config__"
    spec = importlib.util.spec_from_file_location(name, path, loader=_ConfigLoader(name, str(path)))
    assert spec and spec.loader
    module = sys.modules[name] = importlib.util.module_from_spec(spec)  # dataclasses look their module up
    spec.loader.exec_module(module)
    return module


class _SiblingFinder:
    """Finds the modules of a config file's private package, without caching directory listings."""

    @staticmethod
    def find_spec(name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if not name.startswith(_PACKAGE_PREFIX) or not path:
            return None
        return FileFinder(path[0], (_ConfigLoader, [".py"])).find_spec(name)


class _ConfigLoader(SourceFileLoader):
    """Loads a module whose `import` statements, even those inside functions, search the config's directory first."""

    def get_code(self, fullname: str) -> CodeType:
        # Cached bytecode would hide an edit that keeps the file's size and is made within the same second.
        return self.source_to_code(self.get_data(self.path), self.path)

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__builtins__"] = vars(builtins) | {"__import__": self._import}
        super().exec_module(module)

    def _import(self, name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0) -> Any:
        package_name, top_level_name = self.name.partition(".")[0], name.partition(".")[0]
        if level or not self._is_sibling(package_name, top_level_name):
            return builtins.__import__(name, globals, locals, fromlist, level)
        module = builtins.__import__(f"{package_name}.{name}", fromlist=fromlist)
        return module if fromlist else sys.modules[f"{package_name}.{top_level_name}"]

    def _is_sibling(self, package_name: str, name: str) -> bool:
        if name == "jaxrec" or name in sys.stdlib_module_names:
            return False
        spec = _SiblingFinder.find_spec(f"{package_name}.{name}", sys.modules[package_name].__path__)
        if spec is None or spec.origin == self.path:  # a config file named optax.py can import the library
            return False
        if spec.origin is not None:
            return True
        # A directory with no __init__.py may hold only data, so it does not shadow another importable package.
        importable = importlib.util.find_spec(name)
        return (
            importable is None or list(importable.submodule_search_locations or []) == spec.submodule_search_locations
        )
