"""Reading small user-written files (text, JSON and TOML) within size and depth limits, and writing output files."""

import json
import re
import tomllib
from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from tessera.errors import InputError

MAX_DOCUMENT_BYTES = 2**25
MAX_TOML_BYTES = 2**20
MAX_NESTING_DEPTH = 64  # of lists and objects
EXCERPT_LENGTH = 40  # characters quoted around a syntax error


def read_text(path: Path, limit_bytes: int = MAX_DOCUMENT_BYTES) -> str:
    """Read the UTF-8 text file at `path`, dropping any byte order mark.

    Raises:
        InputError: `path` is unreadable, is not a regular file, exceeds `limit_bytes`, or is not UTF-8 text.
    """
    try:
        if path.stat().st_size > limit_bytes:
            raise InputError(f"{path} is larger than the limit of {limit_bytes >> 20} MiB. Give a smaller file.")
        if not path.is_file():  # a pipe is unbounded, and cannot be read twice
            raise InputError(f"{path} is a directory, a pipe or a device. Give a regular file.")
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 (at byte {error.start}). Save it as UTF-8.") from error
    if "\0" in text:
        raise InputError(f"{path} contains NUL bytes, so it is binary or UTF-16. Save it as UTF-8 text.")
    return text


def _build_unique_dict(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Return `dict(pairs)`, but raise ValueError on a duplicate key."""
    entries = dict(pairs)
    if len(entries) < len(pairs):
        ((duplicate_key, _),) = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"{duplicate_key!r} is given twice")
    return entries


def _is_too_deep(value: object, remaining_depth: int = MAX_NESTING_DEPTH - 1) -> bool:
    """Return whether lists and dicts are nested more than `remaining_depth` levels below `value`."""
    if remaining_depth < 0:
        return True
    children = value.values() if type(value) is dict else value if type(value) is list else ()
    return any(_is_too_deep(child, remaining_depth - 1) for child in children if type(child) in (dict, list))


def _describe_syntax_error(text: str, error: ValueError) -> str:
    """Return the message of `error`, with an excerpt of `text` if the message gives a position."""
    if not text.strip():
        return "it is empty"
    position = re.search(r"line (\d+),? column (\d+)", str(error))
    if position is None:
        return str(error)
    line = text.split("\n")[int(position[1]) - 1]
    start = max(int(position[2]) - EXCERPT_LENGTH // 2, 0)
    return f"{error}, near {line[start : start + EXCERPT_LENGTH]!r}"  # repr makes invisible characters visible


def _parse_document(text: str, error_context: str, language: str, parse: Callable[[str], Any]) -> Any:
    try:
        document = parse(text)
        # Counting brackets skips the traversal for most documents.
        if text.count("[") + text.count("{") >= MAX_NESTING_DEPTH and _is_too_deep(document):
            raise RecursionError
    except RecursionError as error:
        raise InputError(
            f"{error_context} is nested deeper than the limit of {MAX_NESTING_DEPTH} levels. Check the file."
        ) from error
    except ValueError as error:
        cause = _describe_syntax_error(text, error)
        raise InputError(f"{error_context} is not valid {language}: {cause}. Correct it there.") from error
    return document


def parse_json(text: str, error_context: str) -> Any:
    """Parse `text` as JSON.

    Raises:
        InputError: The syntax is invalid, a key is duplicated, or the nesting exceeds `MAX_NESTING_DEPTH`. The message
            starts with `error_context`, such as a path and a line number.
    """
    return _parse_document(text, error_context, "JSON", partial(json.loads, object_pairs_hook=_build_unique_dict))


def read_json_object(path: Path) -> dict[str, Any]:
    """Read the JSON object in `path`, and raise InputError if the file contains anything else."""
    document = parse_json(read_text(path), str(path))
    if not isinstance(document, dict):
        raise InputError(f"{path} must contain one JSON object, in braces.")
    return document


def _parse_toml(text: str) -> dict[str, Any]:
    # tomllib's time and memory are quadratic in the number of dots in a key, so check that first.
    if re.search(rf"^(?:[^.,=#\n]*\.){{{MAX_NESTING_DEPTH}}}", text, re.MULTILINE):
        raise RecursionError
    return _build_unique_dict([(key.lower().replace("-", "_"), value) for key, value in tomllib.loads(text).items()])


def read_toml(path: Path) -> dict[str, Any]:
    """Read the TOML file at `path`. Top-level keys are lowercased, and their hyphens become underscores.

    Raises:
        InputError: The file is unreadable, too large, too deeply nested or invalid, or two keys normalize to one.
    """
    return dict(_parse_document(read_text(path, MAX_TOML_BYTES), str(path), "TOML", _parse_toml))


def write_new_file(path: Path, data: bytes) -> None:
    """Write `data` to a new file at `path`, creating its parents. A failed write leaves no partial file.

    Raises:
        InputError: `path` exists, or cannot be created.
    """
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        file = path.open("xb")
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}. Choose another --out.") from error
    try:
        with file:
            file.write(data)
    except BaseException:
        path.unlink()
        raise
