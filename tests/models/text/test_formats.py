"""Text file formats as users save them, and the errors for invalid files."""

import gzip
import json

import pandas as pd
import pytest

from support.model_texts import TOOL_TEMPLATE, UNLIMITED_BUDGET, decode_sequences, format_json_lines, write_records
from support.tiny import generate_prose
from tessera.errors import InputError
from tessera.models.text import formats

DOCUMENTS = [generate_prose(seed, 30) for seed in range(5)]
TEXTS = [f'"Quoted", {generate_prose(seed, 30)}; and\tmore' for seed in range(5)]


def test_plain_text_with_bom_and_crlf_equals_clean_text(read_sequences):
    assert read_sequences("my text.TXT", generate_prose(0).replace("\n", "\r\n").encode("utf-8-sig")) == read_sequences(
        "a.txt", generate_prose(0)
    )


def test_json_lines_json_and_parquet_agree(read_sequences, tmp_path):
    records = [{"text": text} for text in DOCUMENTS]
    expected = read_sequences("a.jsonl", format_json_lines(records))
    assert sum(map(len, expected)) == len("".join(DOCUMENTS).encode())
    unnormalized = format_json_lines({"id": 1, "Text": text} for text in DOCUMENTS).replace("\n", "\r\n\r\n")
    assert read_sequences("b.JSONL", unnormalized.encode("utf-8-sig")) == expected
    assert read_sequences("c.json", json.dumps(records, indent=2)) == expected
    pd.DataFrame([*records, {"text": None}, {"text": ""}]).to_parquet(tmp_path / "d.parquet")
    assert read_sequences("d.parquet", None) == expected


def test_parquet_adds_no_keys_to_tool_arguments(reader, tmp_path):
    reader.tokenizer.chat_template = TOOL_TEMPLATE
    calls = [{"function": {"name": "f", "arguments": {name: 1}}} for name in "ab"]
    records = [{"messages": [{"role": "assistant", "content": None, "tool_calls": [call]}]} for call in calls]
    pd.DataFrame(records).to_parquet(tmp_path / "a.parquet")
    expected = decode_sequences(reader.read(write_records(tmp_path / "a.jsonl", records), UNLIMITED_BUDGET, "a"))
    assert decode_sequences(reader.read(tmp_path / "a.parquet", UNLIMITED_BUDGET, "a")) == expected


@pytest.mark.parametrize(("name", "delimiter"), [("a.csv", ","), ("a.CSV", ";"), ("a.tsv", "\t"), ("a.csv.gz", ",")])
def test_csv_as_spreadsheets_save_it(reader, tmp_path, name, delimiter):
    frame = pd.DataFrame({" Text": [*TEXTS, None], "id": range(6)})
    frame.to_csv(tmp_path / name, sep=delimiter, encoding="utf-8-sig", lineterminator="\r\n")
    assert decode_sequences(reader.read(tmp_path / name, UNLIMITED_BUDGET, "a")) == sorted(TEXTS)


@pytest.mark.parametrize("content", ["prompt,completion\na, b", 'prompt, completion\na, " b"'])
def test_csv_keeps_leading_spaces_unless_the_header_is_padded(reader, tmp_path, content):
    (tmp_path / "a.csv").write_text(content)
    assert decode_sequences(reader.read(tmp_path / "a.csv", UNLIMITED_BUDGET, "a")) == ["a b"]


def test_directory_of_mixed_formats_is_one_text(reader, tmp_path):
    write_records(tmp_path / "nested" / "a.jsonl", [{"text": text} for text in TEXTS[:2]])
    (tmp_path / "b.jsonl.gz").write_bytes(gzip.compress("\n".join(map(json.dumps, TEXTS[2:4])).encode()))
    (tmp_path / "c.txt").write_text(TEXTS[4], encoding="utf-8")
    (tmp_path / "README.md").write_text("About this dataset")
    write_records(tmp_path / ".cache" / "state.json", [{}])
    assert decode_sequences(reader.read(tmp_path, UNLIMITED_BUDGET, "a")) == sorted(TEXTS)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", '{"text": "a"}\n{"text": \n', "line 2 is not valid JSON"),
        ("a.jsonl", '{"body": "a"}', "line 1 has none of the fields"),
        ("a.jsonl", '{"text": 5}', "must be a string"),
        ("a.jsonl", '{"messages": ["hi"]}', '"role"'),
        ("a.jsonl", '{"messages": [{"role": "user", "text": "hi"}]}', '"content"'),
        ("a.jsonl", '{"input_ids": [300]}', "token 300.*from 0 to 299"),
        ("a.jsonl", '{"input_ids": [7.0]}', "token 7.0.*integers"),
        ("a.jsonl", '{"input_ids": [7], "attention_mask": [null]}', "a 0 or a 1"),
        ("a.jsonl", '// mine\n{"text": "a"}', "line 1 is not valid JSON.*near '// mine'"),
        ("a.txt", "café".encode("latin-1"), "not UTF-8"),
        ("a.txt", "text".encode("utf-16-le"), "UTF-16"),
        ("a.parquet", "not parquet", "as Parquet"),
        ("a.zip", "PK", "JSON Lines"),
        ("missing.txt", None, "No such file"),
    ],
)
def test_invalid_text_or_record_error_names_the_cause(read_sequences, name, content, message):
    with pytest.raises(InputError, match=message):
        read_sequences(name, content)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        *((name, b'{"text": "a"}\r\n', "holds JSON Lines.*end in .jsonl") for name in ("a.txt", "a.jl", "a")),
        ("a.txt", b'\xef\xbb\xbf\n{"body": "a"}\n{"body": "b"}', "holds JSON Lines"),
        ("a.txt", b'[\n {"text": "a"}\n]', "JSON records"),
        ("a.jsonl.gz", b'{"text": "a"}', "as gzip"),
        ("a.jsonl.gz", gzip.compress(b'{"text": "a"}')[:-9], "as gzip"),
        ("a.tar.gz", b"", "a .tar.gz file"),
        ("a.csv", b"Export\ntext\na", "header 'Export' has none of the fields"),
        ("a.csv", b"text\na\nb, c", "line 3 has 2 cells"),
        ("a.csv", b'text\na\n"b\nc', "line 3 is not valid CSV"),
        ("a.csv", b"text,Text\na,b", "'text' twice"),
        ("a.jsonl", b'{"input_ids": [1, 2], "labels": [1]}', "labels must have"),
        ("a.jsonl", b'{"messages": [{"role": "user", "content": "a"}], "tools": [{}]}', '"name"'),
        ("a.jsonl", b'{"instruction": "a", "output": "b", "history": ["c"]}', "history must be"),
    ],
)
def test_invalid_file_error_names_the_cause(reader, tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=message):
        reader.read(tmp_path / name, UNLIMITED_BUDGET, "a")


def test_prose_that_starts_with_json_is_plain_text(reader, tmp_path):
    (tmp_path / "a.txt").write_text('{"a": 1} is an object')
    assert decode_sequences(reader.read(tmp_path / "a.txt", UNLIMITED_BUDGET, "a")) == ['{"a": 1} is an object']


def test_oversized_file_is_rejected_without_reading_it(read_sequences, tmp_path):
    with (tmp_path / "huge.txt").open("wb") as file:
        file.truncate(2**31)
    with pytest.raises(InputError, match="1024 MiB"):
        read_sequences("huge.txt", None)


def test_size_limit_applies_to_unpacked_bytes_and_to_a_whole_directory(reader, tmp_path, monkeypatch):
    monkeypatch.setattr(formats, "MAX_TEXT_BYTES", 2**20)
    with pytest.raises(InputError, match="no text files"):
        reader.read(tmp_path, UNLIMITED_BUDGET, "a")
    for name in ("a.txt", "b.txt"):
        (tmp_path / name).write_bytes(b"a" * 600_000)
    with pytest.raises(InputError, match="limit of 1 MiB"):
        reader.read(tmp_path, UNLIMITED_BUDGET, "a")
    (tmp_path / "a.jsonl.gz").write_bytes(gzip.compress(b" " * 2**21))
    with pytest.raises(InputError, match="limit of 1 MiB"):
        reader.read(tmp_path / "a.jsonl.gz", UNLIMITED_BUDGET, "a")
