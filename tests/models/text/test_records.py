"""Record schemas, and the positions that each scores."""

import json

import pytest

from support.model_texts import MESSAGES, TOKENIZER, UNLIMITED_BUDGET, decode_sequences, decode_targets, write_records


@pytest.mark.parametrize(
    "record",
    [
        {"messages": MESSAGES},
        {"messages": json.dumps(MESSAGES)},
        {"prompt": MESSAGES[:4], "completion": MESSAGES[4:]},
        {"system": "Be brief", "history": [["Hi", "Hi"]], "instruction": "Add", "input": "1+1", "output": "2"},
        {
            "system": "Be brief",
            "conversations": [
                {"from": {"user": "human", "assistant": "gpt"}[message["role"]], "value": message["content"]}
                for message in MESSAGES[1:]
            ],
        },
    ],
)
def test_chat_schemas_agree_and_evaluation_counts_assistant_tokens(reader, tmp_path, record):
    path = write_records(tmp_path / "a.jsonl", [record])
    calibration = reader.read(path, UNLIMITED_BUDGET, "a")
    assert decode_sequences(calibration) == [TOKENIZER.apply_chat_template(MESSAGES, tokenize=False)]
    assert calibration.masks[0].all()
    assert decode_targets(reader.read(path, UNLIMITED_BUDGET, "a", responses_only=True)) == ["Hi\n2\n"]


def test_completion_is_scored_after_its_prompt_with_no_template(reader, tmp_path):
    path = write_records(tmp_path / "a.jsonl", [{"prompt": "The sky is", "completion": " blue"}])
    text = reader.read(path, UNLIMITED_BUDGET, "a", responses_only=True)
    assert (decode_sequences(text), decode_targets(text)) == (["The sky is blue"], [" blue"])


def test_attention_mask_removes_padding_from_a_record_that_spans_lines(read_sequences):
    assert read_sequences("a.json", json.dumps({"input_ids": [5, 6, 0], "attention_mask": [1, 1, 0]}, indent=1)) == [
        [5, 6]
    ]
