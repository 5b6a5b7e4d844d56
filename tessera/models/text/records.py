"""Parse the record schemas that datasets use into plain text, a completion, token ids or a chat."""

from dataclasses import dataclass
from itertools import compress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tessera.errors import InputError
from tessera.format.documents import parse_json
from tessera.models.text.chat import Chat, normalize_keys, parse_chat

IGNORED_LABEL = -100
RECORD_SCHEMAS = (  # the fields that identify each schema, in order of precedence
    ("input_ids",),
    ("messages",),
    ("text",),
    ("content",),
    ("conversations",),
    ("conversation",),
    ("prompt", "completion"),
    ("instruction", "output"),
    ("instruction", "response"),
)
FIELDS_HINT = f'none of the fields {", ".join(map(" + ".join, RECORD_SCHEMAS))}. Name the text\'s field "text".'


@dataclass(frozen=True)
class PlainText:
    """A document without a prompt."""

    text: str
    is_record_start: bool = True  # False for the later chunks of a long record


@dataclass(frozen=True)
class Completion:
    """A prompt and its continuation, which are concatenated without a chat template."""

    prompt: str
    completion: str


@dataclass(frozen=True)
class TokenIds:
    """A record that is already tokenized."""

    ids: NDArray[np.int64]
    mask: NDArray[np.bool_]  # True where the prediction at that position is scored


type Record = PlainText | Completion | TokenIds | Chat


def find_record_schema(row: object) -> tuple[str, ...] | None:
    """Return the member of RECORD_SCHEMAS whose fields `row` has, or None.

    If several match, the first whose last field is not null takes precedence.
    """
    fields = normalize_keys(row)
    schemas = [schema for schema in RECORD_SCHEMAS if all(name in fields for name in schema)]
    return min(schemas, key=lambda schema: fields[schema[-1]] is None, default=None)


def _get_string(fields: dict[str, Any], name: str, location: str) -> str:
    if not isinstance(value := fields.get(name), str | None):
        raise InputError(f"{location}: {name} must be a string.")
    return value or ""


def _get_list(fields: dict[str, Any], name: str, location: str) -> list[Any] | None:
    """Return the list in the field `name`. CSV files and many datasets store a list as a JSON string."""
    value = fields.get(name)
    if isinstance(value, str):
        value = parse_json(value, f"{location}: {name}") if value.strip() else None
    if not isinstance(value, list | None):
        raise InputError(f"{location}: {name} must be a list.")
    return value


def _parse_token_ids(fields: dict[str, Any], location: str, vocabulary_size: int) -> TokenIds | None:
    ids = _get_list(fields, "input_ids", location) or []
    attention_mask = _get_list(fields, "attention_mask", location)
    # A classification dataset has one label for the whole record.
    labels = _get_list(fields, "labels", location) if isinstance(fields.get("labels"), list | str) else None
    if labels is not None and (len(labels) != len(ids) or set(map(type, labels)) - {int}):
        raise InputError(f"{location}: labels must have a token id or {IGNORED_LABEL} for each of the input_ids.")
    if attention_mask is not None:
        if len(attention_mask) != len(ids) or attention_mask.count(0) + attention_mask.count(1) < len(ids):
            raise InputError(f"{location}: attention_mask must have a 0 or a 1 for each of the input_ids.")
        ids = list(compress(ids, attention_mask))
        labels = labels and list(compress(labels, attention_mask))
    if not ids:
        return None
    validate_token_ids(ids, location, vocabulary_size)
    if labels is None:
        return TokenIds(np.array(ids, np.int64), np.ones(len(ids), bool))
    # As in Transformers, labels[i] is the target of the prediction made at position i - 1.
    mask = [label != IGNORED_LABEL for label in labels[1:]] + [False]
    return TokenIds(np.array(ids, np.int64), np.array(mask))


def validate_token_ids(ids: list[Any], location: str, vocabulary_size: int) -> None:
    """Raise an InputError that names `location` unless all `ids` are integers in range(vocabulary_size)."""
    if ids and (set(map(type, ids)) != {int} or min(ids) < 0 or max(ids) >= vocabulary_size):
        invalid_token = next(token for token in ids if not (type(token) is int and 0 <= token < vocabulary_size))
        raise InputError(
            f"{location} has the token {invalid_token!r:.40}. "
            f"The model's token ids are integers from 0 to {vocabulary_size - 1}."
        )


def _convert_alpaca(fields: dict[str, Any], answer_field: str, location: str) -> list[dict[str, Any]]:
    """Convert the `fields` of an Alpaca record into chat messages."""
    prompt_parts = (_get_string(fields, name, location) for name in ("instruction", "input", "context"))
    exchanges = [
        *(_get_list(fields, "history", location) or []),
        ["\n\n".join(filter(None, prompt_parts)), _get_string(fields, answer_field, location)],
    ]
    if not all(isinstance(exchange, list) and len(exchange) == 2 for exchange in exchanges):
        raise InputError(f"{location}: history must be a list of [prompt, response] pairs.")
    return [
        {"role": role, "content": content}
        for exchange in exchanges
        for role, content in zip(("user", "assistant"), exchange, strict=True)
    ]


def parse_record(row: object, location: str, vocabulary_size: int) -> Record | None:
    """Parse one row of a text file.

    Args:
        row: A string, or an object with the fields of one of RECORD_SCHEMAS, in any letter case.
        location: Names the row in error messages.
        vocabulary_size: Bounds the token ids.

    Returns:
        The record, or None if it is empty or null.

    Raises:
        InputError: `row` matches no schema, or a field has an invalid value.
    """
    if isinstance(row, str):
        return PlainText(row) if row else None
    if (schema := find_record_schema(row)) is None:
        raise InputError(f"{location} has {FIELDS_HINT}")
    fields = normalize_keys(row)
    field = schema[-1]
    if fields[field] is None:
        return None
    if field == "input_ids":
        return _parse_token_ids(fields, location, vocabulary_size)
    if field in ("text", "content"):
        return PlainText(text) if (text := _get_string(fields, field, location)) else None
    if field == "completion" and not isinstance(fields["prompt"], list):
        completion = _get_string(fields, field, location)
        return Completion(_get_string(fields, "prompt", location), completion) if completion else None

    if schema[0] == "instruction":
        messages = _convert_alpaca(fields, field, location) if fields[field] != "" else []
    elif field == "completion" and isinstance(fields[field], str):
        messages = [*fields["prompt"], {"role": "assistant", "content": fields[field]}]
    else:
        messages = [message for name in schema for message in _get_list(fields, name, location) or []]
    if not messages:
        return None
    tools = _get_list(fields, "tools", location)
    system_prompt = _get_string(fields, "system", location)
    return parse_chat(messages, tools, system_prompt, location)
