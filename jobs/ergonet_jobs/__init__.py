"""The command line, its tasks and batch jobs, built on the public names of `ergonet` alone."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
