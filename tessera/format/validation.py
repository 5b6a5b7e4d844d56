"""Checks that the parsers of stored formats share."""

from collections.abc import Mapping
from typing import Any

from tessera.errors import FormatError


def require(condition: object, message: str) -> None:
    """Raise FormatError with `message` unless `condition` is true.

    `message` is a lowercase clause. The parser's entry point prefixes it with the file or tensor being parsed.
    """
    if not condition:
        raise FormatError(message)


def get_typed_field[T](record: Mapping[str, Any], key: str, expected_type: type[T]) -> T:
    """Return `record[key]`, whose type must be exactly `expected_type`: a bool is not accepted as an int.

    Raises:
        KeyError: `record` has no `key`.
        TypeError: The value has another type.
    """
    value = record[key]
    if type(value) is not expected_type:
        raise TypeError(f"the field {key!r} has type {type(value).__name__}, expected {expected_type.__name__}")
    return value
