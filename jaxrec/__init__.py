"""Sequential recommendation in JAX.

Public names are imported on first use, so that `jaxrec --help` and `jaxrec report` do not import JAX.
`__init__.pyi` lists them, for type checkers and for the lazy loader.
"""

import lazy_loader

__version__ = "0.3.0.dev0"

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
