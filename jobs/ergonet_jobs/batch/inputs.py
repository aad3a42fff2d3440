"""The input files of a job: glob patterns, registration by content, and cached reading."""

import glob
import json
import os
import re
from collections.abc import Callable
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import ergonet as en

from .schema import InputFile, compute_content_id, is_input_file
from .values import find_close_match

_INPUT_CACHE_SIZE = 6


class InputFiles:
    """The files that a job file names, relative to `base_directory`.

    `source_paths` maps the content ID of each registered file to its path.
    """

    def __init__(self, base_directory: Path) -> None:
        self._base_directory = base_directory
        self.source_paths: dict[str, str] = {}

    def register_file(self, name: str) -> InputFile:
        """Hash the file `name`, and return its value in a point's parameters."""
        path = self._resolve_path(name)
        if not path.is_file():
            if "\\" in name or not name.isprintable():  # In TOML, nets\new.csv holds a newline.
                raise en.InputError(f"there is no file {name!r}; write paths with /")
            siblings = path.parent.glob("*") if path.parent.is_dir() else []
            close_match = find_close_match(path.name, [sibling.name for sibling in siblings])
            hint = f"; did you mean {close_match!r}?" if close_match else ""
            raise en.InputError(f"there is no file {path}{hint}")
        content_id = compute_content_id(path)
        self.source_paths.setdefault(content_id, str(path))
        return {"file": name, "content": content_id}

    def expand_glob(self, value: Any) -> list[Any]:
        """Return the files that `value`, such as ``nets/*.npy``, matches, or else ``[value]``."""
        is_pattern = isinstance(value, str) and "\0" not in value and re.search(r"[*?\[]", value)
        if not is_pattern or self._resolve_path(value).exists():
            return [value]
        pattern = os.path.expanduser(value)  # noqa: PTH111
        names = glob.glob(pattern, root_dir=self._base_directory, recursive=True)  # noqa: PTH207
        file_names = [name for name in sorted(names) if self._resolve_path(name).is_file()]
        return sorted(file_names, key=_get_natural_sort_key) if file_names else [value]

    def _resolve_path(self, name: str) -> Path:
        # Path.expanduser would raise an error for an unknown user in "~name".
        return self._base_directory / os.path.expanduser(name)  # noqa: PTH111


class InputCache:
    """An LRU cache of parsed input files. `locate_input` maps a content ID to a path."""

    def __init__(self, locate_input: Callable[[str], Path | str]) -> None:
        self._read_cached = lru_cache(_INPUT_CACHE_SIZE)(partial(_read_input, locate_input))

    def read_file(self, reader: Callable[..., Any], file: InputFile, **options: Any) -> Any:
        """Return ``reader(path, **options)``. Errors are cached too.

        `options` must be JSON-serialisable. An `InputFile` among them is replaced by its path.
        """
        result = self._read_cached(reader, json.dumps([file, options]))  # Dicts are unhashable.
        if isinstance(result, en.Error):
            raise result.with_traceback(None)
        return result


def _read_input(
    locate_input: Callable[[str], Path | str], reader: Callable[..., Any], arguments_json: str
) -> Any:
    """Return the result of `reader`, or its error, which `lru_cache` would not store if raised."""
    file, options = json.loads(arguments_json)
    option_files = {name: value for name, value in options.items() if is_input_file(value)}
    option_paths = {name: locate_input(value["content"]) for name, value in option_files.items()}
    try:
        return reader(locate_input(file["content"]), **(options | option_paths))
    except en.Error as error:
        message = str(error)
        for input_file in (file, *option_files.values()):  # Name the user's file, not the copy.
            message = message.replace(str(locate_input(input_file["content"])), input_file["file"])
        return type(error)(message)


def _get_natural_sort_key(name: str) -> list[str]:
    """Sort net2 before net10."""
    return [part.zfill(40) if part.isdecimal() else part for part in re.split(r"(\d+)", name)]
