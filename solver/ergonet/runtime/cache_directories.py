"""Cache directories for numba, matplotlib and CuPy if the installation and home are read-only.

numba raises on the definition of a cached kernel unless its cache is writable. It also unpickles
the cached files, so the directory must be inaccessible to other users.
"""

import os
import stat
import sys
from contextlib import suppress
from hashlib import sha256
from pathlib import Path

from .numba_cache import PACKAGE_DIRECTORY, SOURCES, compute_digest

_TEMPORARY_ROOTS = ["/tmp", "/dev/shm"]  # The second is writable even in a read-only container.
_DIRECTORY_PREFIX = "ergonet-cache-"


def configure_cache_directories() -> bool:
    """Set the cache variable of each library whose default directory is not writable.

    ERGONET_KERNELS names a precompiled numba cache to start from, as in the container image.
    Returns whether numba has a writable cache directory.
    """
    precompiled = os.environ.get("ERGONET_KERNELS")
    home_cache = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))  # noqa: PTH111
    numba_defaults = [PACKAGE_DIRECTORY / "linalg/__pycache__", home_cache / "numba"]
    has_numba_cache = _validate_variable("NUMBA_CACHE_DIR")
    if not has_numba_cache and not precompiled:
        has_numba_cache = any(map(_is_writable, numba_defaults))
    if not has_numba_cache:
        has_numba_cache = _configure_numba_directory(precompiled)
    for variable, library in (("MPLCONFIGDIR", "matplotlib"), ("CUPY_CACHE_DIR", "cupy")):
        if _validate_variable(variable) or _is_writable(home_cache):
            continue
        if private_directory := _create_private_directory():
            os.environ[variable] = str(private_directory / library)
    return has_numba_cache


def _validate_variable(variable: str) -> bool:
    """Return whether the user set `variable` to a writable path. Unset a value of this module's."""
    path = os.environ.get(variable)
    if not path:
        return False
    if Path(path).parent.name.startswith(_DIRECTORY_PREFIX):
        del os.environ[variable]  # Inherited, perhaps from another host: check its owner again.
        return False
    return _is_writable(Path(path).absolute())


def _is_writable(directory: Path) -> bool:
    """Return whether `directory`, or else its nearest existing ancestor, is writable."""
    if not directory.is_absolute():  # "~" is not expanded for a user without a home directory.
        return False
    nearest = next(path for path in (directory, *directory.parents) if os.access(path, os.F_OK))
    return nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)


def _create_private_directory() -> Path | None:
    if not hasattr(os, "geteuid"):  # On Windows each user has a separate temporary directory.
        from tempfile import gettempdir

        directory = Path(gettempdir(), f"{_DIRECTORY_PREFIX}user")
        directory.mkdir(mode=0o700, exist_ok=True)
        return directory
    for parent in filter(None, [os.environ.get("TMPDIR"), *_TEMPORARY_ROOTS]):
        directory = Path(parent, f"{_DIRECTORY_PREFIX}{os.geteuid()}").absolute()
        with suppress(OSError):
            directory.mkdir(mode=0o700, exist_ok=True)
            status = directory.lstat()  # Another user may have created it, or a symbolic link.
            is_private = stat.S_ISDIR(status.st_mode) and not status.st_mode & 0o077
            if is_private and status.st_uid == os.geteuid() and _is_writable(directory):
                return directory
    return None


def _configure_numba_directory(precompiled: str | None) -> bool:
    private_directory = _create_private_directory()
    if private_directory is None:
        return False
    # Container images have equal paths, but each needs a separate copy of its precompiled kernels.
    identity = precompiled, os.environ.get("NUMBA_CPU_NAME"), compute_digest(set(SOURCES))
    cache = private_directory / f"numba-{sha256(repr(identity).encode()).hexdigest()[:16]}"
    if precompiled and not cache.exists():
        with suppress(OSError):  # Another rank copied it first, or numba compiles what is missing.
            _copy_cache_atomically(Path(precompiled), cache)
    os.environ["NUMBA_CACHE_DIR"] = str(cache)
    if "numba" in sys.modules:
        sys.modules["numba"].config.reload_config()
    return True


def _copy_cache_atomically(source: Path, target: Path) -> None:
    from shutil import copyfile  # `copytree` would preserve read-only modes.
    from tempfile import TemporaryDirectory

    with TemporaryDirectory(dir=target.parent) as temporary_directory:
        staging = Path(temporary_directory, "staging")
        for file in source.glob("*/*.nb[ic]"):
            (staging / file.parent.name).mkdir(parents=True, exist_ok=True)
            copyfile(file, staging / file.parent.name / file.name)
        staging.rename(target)
