"""Rendering chats, and finding the assistant's spans."""

import json
from datetime import date

import pandas as pd
import pytest

from support.model_texts import MESSAGES, TOOL_TEMPLATE, format_json_lines
from support.tiny import build_byte_tokenizer
from tessera.models.text.chat import Chat, find_assistant_spans, render_chat
from tessera.models.text.records import parse_record


def build_tokenizer(template):
    tokenizer = build_byte_tokenizer()
    tokenizer.chat_template = template
    return tokenizer


def test_chats_are_normalized_and_rendered_with_the_template(read_sequences, tmp_path):
    chat = {"messages": [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Olá"}]}
    (tokens,) = read_sequences("chat.jsonl", format_json_lines([chat]))
    assert build_byte_tokenizer().decode(tokens) == "<user>Hi\n<assistant>Olá\n"
    pd.DataFrame([chat]).to_parquet(tmp_path / "chat.parquet")
    assert read_sequences("chat.parquet", None) == [tokens]
    parts = [{"type": "text", "text": "Olá"}]
    unnormalized = [{"Role": "User ", "Content": "Hi", "tool_calls": None}, {"role": "ASSISTANT", "content": parts}]
    assert read_sequences("unnormalized.jsonl", format_json_lines([{"Messages": unnormalized}])) == [tokens]


@pytest.mark.parametrize(
    "template",
    [
        None,
        "{% for m in messages %}[{{ m.role }}]{% if loop.last %}<think/>{% endif %}{{ m.content }}.{% endfor %}END",
        "{% for m in messages[1:] %}{% if loop.revindex == 2 %}{{ messages[0].content }}{% endif %}"
        "[{{ m.content | trim }}]{% endfor %}",
    ],
)
def test_assistant_spans_in_templates_that_depend_on_the_last_message(template):
    tokenizer = build_tokenizer(template)
    text = render_chat(tokenizer, Chat(MESSAGES))
    spans = find_assistant_spans(tokenizer, Chat(MESSAGES), text)
    assert [text[start:stop] for start, stop in spans] == ["Hi", "2"]
    assert spans[0][0] == text.rindex("Hi")


def test_template_that_prints_the_date_renders_the_same_every_day():
    text = render_chat(build_tokenizer("{{ strftime_now('%Y-%m-%d') }}"), Chat(MESSAGES))
    assert text == "2025-01-01" != date.today().isoformat()


@pytest.mark.parametrize("requires_call", [False, True])
def test_tools_and_string_arguments_render_as_the_server_does(requires_call):
    guard = "{% if messages[2] and not messages[1].tool_calls %}{{ raise_exception('no call') }}{% endif %}"
    tokenizer = build_tokenizer(guard * requires_call + TOOL_TEMPLATE)
    function = {"parameters": {"type": "object"}, "name": "add"}
    call = {"name": "add", "arguments": '{"a": 1}'}
    openai_record = {
        "tools": [{"function": function, "type": "function"}],
        "messages": [
            {"role": "developer", "content": [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]},
            {"role": "assistant", "content": None, "tool_calls": [{"type": "function", "function": call}]},
            {"role": "tool", "content": "2"},
        ],
    }
    turns = {"system": "a\nb", "function_call": json.dumps(call), "observation": "2"}
    sharegpt_record = {
        "tools": json.dumps([function]),
        "conversations": [{"from": role, "value": value} for role, value in turns.items()],
    }
    for record in (openai_record, sharegpt_record):
        chat = parse_record(record, "a.jsonl", 300)
        text = render_chat(tokenizer, chat)
        assert text == (
            '[{"type": "function", "function": {"name": "add", "description": null, "parameters": {"type": "object"}}}]'
            '<system>a\nb</><assistant>add{"a": 1}</><tool>2</>'
        )
        ((start, stop),) = find_assistant_spans(tokenizer, chat, text)
        assert text[start:stop].removesuffix("</>") == 'add{"a": 1}'
