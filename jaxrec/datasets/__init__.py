"""Named datasets, downloads and the TFDS builder.

After `import jaxrec.datasets`, `tfds.data_source("jaxrec/steam", split="test")` downloads, builds and opens a named
dataset. The builder is registered when both this package and TFDS have been imported, in either order. This package
does not import TFDS until it must write or decode a build, because that import takes a second.
"""

import importlib
from types import ModuleType

from jaxrec.datasets.import_hook import call_after_import


def _register_builder(tfds: ModuleType) -> None:
    # If one of its dependencies fails to import, TFDS logs the error and remains as a module without its API.
    if hasattr(tfds, "data_source"):
        importlib.import_module("jaxrec.datasets.builder")


call_after_import("tensorflow_datasets", _register_builder)
