"""Key numba's cache of this package's kernels on a digest of all the sources that they depend on.

numba checks only the kernel's own file, and pip keeps the cache during an upgrade, so a changed
callee in another file would stay stale. ``NUMBA_CACHE_LOCATOR_CLASSES`` cannot replace this patch:

- Child processes inherit the variable, and one that cannot import this package then raises on any
  ``cache=True``.
- A locator leaves the files of earlier digests to accumulate.
- A locator cannot disable caching, so numba raises if no directory is writable.
"""

import re
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from hashlib import sha256
from importlib.machinery import ModuleSpec
from importlib.util import resolve_name
from pathlib import Path
from types import ModuleType
from typing import Any

PACKAGE_DIRECTORY = Path(__file__).parents[1]
_RELATIVE_IMPORT = re.compile(r"\bfrom (\.[\w.]*) import (\([^)]*\)|.*)")


def _read_sources() -> dict[str, str]:
    """Return the source of each module by name; that of a package ends in ``.__init__``."""
    sources = {}
    for directory, subdirectories, file_names in PACKAGE_DIRECTORY.walk():
        subdirectories[:] = [name for name in subdirectories if name != "__pycache__"]
        package = ".".join(directory.relative_to(PACKAGE_DIRECTORY.parent).parts)
        for file_name in file_names:
            stem, _, suffix = file_name.partition(".")
            if suffix == "py" and stem.isidentifier():
                sources[f"{package}.{stem}"] = (directory / file_name).read_text(encoding="utf-8")
    return sources


# Read on import: after an upgrade during a run, old modules in memory must not be cached under
# the new digest.
SOURCES = _read_sources()


@cache
def find_imported_modules(module: str) -> set[str]:
    """Return the keys of `SOURCES` that `module` imports directly, inside functions too."""
    package = module.rpartition(".")[0]
    candidates = set()
    for relative_name, imported_names in _RELATIVE_IMPORT.findall(SOURCES[module]):
        parent = resolve_name(relative_name, package)
        candidates.add(parent)
        candidates.update(f"{parent}.{name}" for name in re.findall(r"\w+", imported_names))
    return SOURCES.keys() & (candidates | {f"{name}.__init__" for name in candidates})


@cache
def compute_kernel_digest(module: str) -> str:
    """Return a digest of every source file that the kernels of `module` can depend on.

    Callees and constants come from the transitive imports. The argument types are in numba's own
    key, except for the field names of named tuples, so their definitions are included too.
    """
    dependencies = set()
    pending = [module]
    while pending:
        if (name := pending.pop()) not in dependencies:
            dependencies.add(name)
            pending.extend(find_imported_modules(name))
    return compute_digest(dependencies | _find_named_tuple_modules())


def compute_digest(modules: set[str]) -> str:
    """Return a short digest of the names and sources of `modules`."""
    digest = sha256()
    for name in sorted(modules):
        digest.update(f"{name}\0{SOURCES[name]}\0".encode())
    return digest.hexdigest()[:16]


@cache
def _find_named_tuple_modules() -> set[str]:
    return {
        name for name, source in SOURCES.items() if "NamedTuple" in source or "namedtuple" in source
    }


def install_kernel_cache(is_enabled: bool) -> None:
    """Redefine ``cache=True`` for this package's kernels, without importing numba.

    If not `is_enabled`, they are not cached: numba would raise for lack of a writable directory.
    """
    if "numba" in sys.modules:
        _patch_dispatcher(is_enabled)
    else:
        sys.meta_path.insert(0, _PostImportHook("numba", partial(_patch_dispatcher, is_enabled)))


class _PostImportHook:
    """A meta path finder that calls `callback` as soon as the module `name` has been executed."""

    def __init__(self, name: str, callback: Callable[[], None]) -> None:
        self.name = name
        self.callback = callback

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != self.name:
            return None
        later_finders = sys.meta_path[sys.meta_path.index(self) + 1 :]
        specs = (finder.find_spec(name, path, target) for finder in later_finders)
        spec = next(filter(None, specs), None)
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_notify(module: ModuleType) -> None:
                execute(module)
                self.callback()

            spec.loader.exec_module = execute_and_notify  # type: ignore[method-assign]
        return spec


def _patch_dispatcher(is_enabled: bool) -> None:
    from numba.core.dispatcher import Dispatcher

    enable_default_cache: Callable[[Any], None] = Dispatcher.enable_caching
    cache_class = _define_cache_class()

    def enable_caching(dispatcher: Any) -> None:
        if dispatcher.py_func.__module__ not in SOURCES:
            enable_default_cache(dispatcher)
        elif is_enabled:
            dispatcher._cache = cache_class(dispatcher.py_func)

    Dispatcher.enable_caching = enable_caching  # type: ignore[method-assign, assignment]


def _define_cache_class() -> type:
    from numba.core.caching import CompileResultCacheImpl, FunctionCache

    class DigestInFileName(CompileResultCacheImpl):
        """A changed source stamp is insufficient: numba reuses the data file's name, and writes the
        index first, so another rank could load the old code through the new index.
        """

        def __init__(self, function: Any) -> None:
            self.digest = compute_kernel_digest(function.__module__)
            super().__init__(function)

        def get_filename_base(self, fullname: str, abiflags: str) -> str:
            return f"{super().get_filename_base(fullname, abiflags)}.{self.digest}"

    class KernelCache(FunctionCache):
        _impl_class: Any = DigestInFileName

        def save_overload(self, sig: Any, data: Any) -> None:
            """Save, and delete this kernel's files for other digests."""
            super().save_overload(sig, data)
            kernel_name = self._impl.filename_base.partition("-")[0]
            for path in Path(self.cache_path).glob(f"{kernel_name}-*.nb[ic]"):
                if self._impl.digest not in path.name:
                    with suppress(OSError):
                        path.unlink()

    return KernelCache
