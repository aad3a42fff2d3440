"""The exact long-run behaviour of recurrent neural networks.

The public names are listed in ``__init__.pyi`` and imported on first use, so that a small job
does not wait for numba, pandas or MPI.
"""

import lazy_loader

from .runtime import launcher as _launcher  # noqa: F401  (configures numba, so must precede it)

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
