"""Networks and their one-step probabilities. This package imports neither MPI nor PETSc."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach(__name__, submodules=["gallery"])
