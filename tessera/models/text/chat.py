"""Normalize and render chats as vLLM's server does, and find the character spans of the assistant's messages."""

import json
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import datetime
from itertools import takewhile
from operator import eq
from typing import TYPE_CHECKING, Any

from jinja2 import TemplateError

from tessera.errors import InputError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

type Message = dict[str, Any]

ROLE_ALIASES = {"human": "user", "observation": "tool", "function_response": "tool", "function_call": "assistant"}
ROLE_ALIASES |= dict.fromkeys(("gpt", "chatgpt", "bard", "bing", "bot", "model"), "assistant")
TEMPLATE_DATE = datetime(2025, 1, 1)  # some templates print today's date, which would change a text's digest daily
DATE_CALL_PATTERN = re.compile(r"""strftime_now\(\s*('[^']*'|"[^"]*")\s*\)""")
PLACEHOLDER = "\ue000placeholder\ue001"  # private-use characters, so that no chat contains it


@dataclass(frozen=True)
class Chat:
    """A conversation in OpenAI's format, with the definitions of the tools that it may call."""

    messages: list[Message]
    tools: list[dict[str, Any]] | None = None


def normalize_keys(value: object) -> dict[str, Any]:
    """Return the fields of `value` with stripped, lower-case names, or an empty dict if `value` is not a dict."""
    return {key.strip().lower(): item for key, item in value.items()} if isinstance(value, dict) else {}


def _decode_json_string(value: object) -> Any:
    """Parse `value` if it is a string, or return it unchanged. Invalid JSON gives None."""
    with suppress(ValueError, RecursionError):
        return json.loads(value) if isinstance(value, str) else value
    return None


def _get_function(item: object, location: str) -> dict[str, Any]:
    """Return the function of a tool or a tool call: its "function" field, or else `item` itself."""
    function = item.get("function", item) if isinstance(item, dict) else None
    if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
        raise InputError(f'{location}: each tool and each tool call must be an object with a function "name".')
    return function


def _parse_tool(tool: object, location: str) -> dict[str, Any]:
    """Normalize `tool`. Templates print tools as JSON, so the keys and their order are those of vLLM's server."""
    function = _get_function(_decode_json_string(tool), location)
    optional = {key: function[key] for key in ("strict", "defer_loading") if function.get(key) is not None}
    required = {key: function.get(key) for key in ("name", "description", "parameters")}
    return {"type": "function", "function": required | optional}


def _parse_tool_calls(value: object, location: str) -> list[dict[str, Any]]:
    """Normalize tool calls. Templates expect `arguments` as an object, so vLLM replaces anything else by {}."""
    decoded = _decode_json_string(value)
    calls = []
    for call in decoded if isinstance(decoded, list) else [decoded]:
        function = _get_function(call, location)
        arguments = _decode_json_string(function.get("arguments"))
        parsed_function = function | {"arguments": arguments if isinstance(arguments, dict) else {}}
        outer_fields = call if "function" in call else {"type": "function"}
        calls.append(outer_fields | {"function": parsed_function})
    return calls


def _parse_message(value: object, location: str) -> Message:
    """Normalize a message. Many templates skip an unknown role, and print a null field as "None"."""
    fields = normalize_keys(value)
    if "from" in fields and "value" in fields:  # ShareGPT
        fields |= {"role": fields.pop("from"), "content": fields.pop("value")}
    role = fields.get("role")
    content = fields.get("content") or ""
    if isinstance(content, list) and all(isinstance(normalize_keys(part).get("text"), str) for part in content):
        content = "\n".join(normalize_keys(part)["text"] for part in content)
    if not (isinstance(role, str) and isinstance(content, str) and fields.keys() & {"content", "tool_calls"}):
        raise InputError(f'{location}: each message must be an object with a "role", and text as its "content".')
    role = role.strip().lower()
    if role == "function_call":
        fields["tool_calls"] = content
        content = ""
    tool_calls = _parse_tool_calls(fields.pop("tool_calls", None) or [], location)
    message = {name: field for name, field in fields.items() if field is not None}
    if tool_calls:
        message["tool_calls"] = tool_calls
    if "reasoning" in message:
        message["reasoning_content"] = message["reasoning"]
    return message | {"role": ROLE_ALIASES.get(role, role), "content": content}


def parse_chat(messages: list[Any], tools: list[Any] | None, system_prompt: str, location: str) -> Chat:
    """Normalize a conversation.

    Args:
        messages: At least one message, in OpenAI's or ShareGPT's format.
        tools: The tool definitions, if any.
        system_prompt: Prepended, unless it is empty or `messages` starts with a system message.
        location: Names the record in error messages.

    Raises:
        InputError: A message or a tool is malformed.
    """
    parsed_messages = [_parse_message(message, location) for message in messages]
    if system_prompt and parsed_messages[0]["role"] != "system":
        parsed_messages.insert(0, {"role": "system", "content": system_prompt})
    return Chat(parsed_messages, [_parse_tool(tool, location) for tool in tools or []] or None)


def _render_without_template(chat: Chat, add_generation_prompt: bool) -> str:
    paragraphs = [f"tools: {json.dumps(chat.tools, ensure_ascii=False)}"] if chat.tools else []
    for message in chat.messages:
        calls = [json.dumps(call["function"], ensure_ascii=False) for call in message.get("tool_calls", [])]
        paragraphs.append(f"{message['role']}: " + "\n".join(filter(None, [message["content"], *calls])))
    if add_generation_prompt:
        paragraphs.append("assistant:")
    return "\n\n".join(paragraphs)


def render_chat(tokenizer: "PreTrainedTokenizerBase", chat: Chat, add_generation_prompt: bool = False) -> str:
    """Render `chat` with the template of `tokenizer`, or as "role: content" paragraphs if it has none.

    With `add_generation_prompt`, the text ends with the start of an assistant message.
    """
    if tokenizer.chat_template is None:
        return _render_without_template(chat, add_generation_prompt)
    tools: Any = chat.tools
    # Transformers passes only data to a template, so `strftime_now` is replaced in the template's source.
    template = tokenizer.get_chat_template(tools=tools)
    template = DATE_CALL_PATTERN.sub(lambda match: TEMPLATE_DATE.strftime(match[1]), template)
    messages = chat.messages
    if not any(literal in template for literal in ('"developer"', "'developer'")):
        messages = [message | {"role": "system"} if message["role"] == "developer" else message for message in messages]
    rendered = tokenizer.apply_chat_template(
        messages, tools=tools, chat_template=template, tokenize=False, add_generation_prompt=add_generation_prompt
    )
    return str(rendered)


def count_common_prefix(first: Iterable[object], second: Iterable[object]) -> int:
    """Return the number of leading elements that are equal in `first` and `second`."""
    return sum(takewhile(bool, map(eq, first, second)))


def find_assistant_spans(tokenizer: "PreTrainedTokenizerBase", chat: Chat, text: str) -> list[tuple[int, int]]:
    """Find each assistant message, without its role markers, in a rendered chat.

    Few templates mark these spans, and many render a message differently when it is the last. So each span is the part
    of `text` that changes when that message is replaced by a placeholder.

    Args:
        tokenizer: Provides the chat template.
        chat: The conversation.
        text: The result of `render_chat` for `chat`.

    Returns:
        The start and stop of each span, as character offsets in `text`.
    """

    def render_messages(messages: list[Message], add_generation_prompt: bool = False) -> str:
        return render_chat(tokenizer, replace(chat, messages=messages), add_generation_prompt)

    spans = []
    for index, message in enumerate(chat.messages):
        if message["role"] != "assistant":
            continue
        earlier_messages = chat.messages[:index]
        placeholder_message = {"role": "assistant", "content": PLACEHOLDER}
        try:
            rendered = render_messages([*earlier_messages, placeholder_message, *chat.messages[index + 1 :]])
        except TemplateError:  # the template rejects a tool's result without its call
            start = count_common_prefix(text, render_messages(earlier_messages, add_generation_prompt=True))
            stop = count_common_prefix(text, render_messages([*earlier_messages, message]))
            spans.append((start, max(start, stop)))
            continue
        prefix, placeholder, suffix = rendered.partition(PLACEHOLDER)
        if placeholder:
            start = count_common_prefix(text, prefix)
            suffix_length = count_common_prefix(text[start:][::-1], suffix[::-1])
            spans.append((start, len(text) - suffix_length))
    return spans
