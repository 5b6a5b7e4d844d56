"""Read users' text files as token sequences. Only the selected records are kept in memory and tokenized."""

import random
from array import array
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np
from transformers import AutoTokenizer, PreTrainedTokenizerBase

from tessera.errors import InputError, summarize_error
from tessera.models.text.chat import Chat, count_common_prefix, find_assistant_spans, render_chat
from tessera.models.text.formats import open_text_files
from tessera.models.text.records import Completion, PlainText, Record, TokenIds, parse_record, validate_token_ids
from tessera.models.text.tokens import Tokens
from tessera.models.text.windows import Document, TokenBudget, select_windows

# Long texts are sampled in chunks of this many characters for each token of a window.
CHUNK_CHARACTERS_PER_TOKEN = 8
WHOLE_DOCUMENT_CHARACTERS_PER_TOKEN = 32  # more than tokenizers reach, so no document that fits a window is cut
MIN_CHUNK_CHARACTERS = 2048
FETCH_GROWTH_FACTOR = 4  # each pass over the files fetches this many times as many chunks as the previous one


class _Chunk(NamedTuple):
    """A record, or a part of a long plain text."""

    location: str  # for error messages
    record: Record


class _ChunkIndex:
    """The addresses of all chunks in the file or directory `path`. Building it validates every record."""

    def __init__(self, path: Path, chunk_characters: int, vocabulary_size: int) -> None:
        self.path = path
        self.chunk_characters = chunk_characters
        self.vocabulary_size = vocabulary_size
        self.files = open_text_files(path)
        # Compact arrays indexed by chunk id, since a text can have millions of chunks. Offsets are in characters.
        self.file_indices = array("I")
        self.row_indices = array("I")
        self.offsets = array("I")
        for file_index, file in enumerate(self.files):
            for row in file.read_rows():
                if (record := parse_record(row.value, row.location, vocabulary_size)) is None:
                    continue
                for offset in range(0, len(record.text), chunk_characters) if isinstance(record, PlainText) else [0]:
                    self.file_indices.append(file_index)
                    self.row_indices.append(row.row_index)
                    self.offsets.append(offset)

    def __len__(self) -> int:
        return len(self.offsets)

    def fetch_chunks(self, chunk_ids: Sequence[int]) -> dict[int, _Chunk]:
        """Read the chunks `chunk_ids`, in one pass over each file that holds any."""
        ids_by_file: dict[int, dict[int, list[int]]] = defaultdict(lambda: defaultdict(list))
        for chunk_id in chunk_ids:
            ids_by_file[self.file_indices[chunk_id]][self.row_indices[chunk_id]].append(chunk_id)
        chunks = {}
        for file_index, ids_by_row in ids_by_file.items():
            for row in self.files[file_index].read_rows(ids_by_row):
                record = parse_record(row.value, row.location, self.vocabulary_size)
                for chunk_id in ids_by_row[row.row_index]:
                    if isinstance(record, PlainText):
                        offset = self.offsets[chunk_id]
                        text = record.text[offset : offset + self.chunk_characters]
                        chunks[chunk_id] = _Chunk(row.location, PlainText(text, is_record_start=offset == 0))
                    elif record is not None:
                        chunks[chunk_id] = _Chunk(row.location, record)
        if len(chunks) < len(chunk_ids):
            raise InputError(f"{self.path} changed while it was being read. Run the command again.")
        return chunks

    def iterate_shuffled(self, fetch_count: int) -> Iterator[_Chunk]:
        """Yield all chunks in a seeded random order. They are fetched lazily, `fetch_count` in the first pass."""
        pending_ids = array("I", range(len(self)))
        random.Random(0).shuffle(pending_ids)
        while pending_ids:
            chunk_ids = pending_ids[:fetch_count]
            del pending_ids[:fetch_count]
            fetch_count *= FETCH_GROWTH_FACTOR
            yield from map(self.fetch_chunks(chunk_ids).pop, chunk_ids)


def get_start_tokens(tokenizer: PreTrainedTokenizerBase) -> list[int]:
    """Return the BOS token as a list if `tokenizer` adds it to every sequence, else an empty list."""
    first_tokens = tokenizer.encode("a")[:1]
    return first_tokens if first_tokens == [tokenizer.bos_token_id] else []


class TextReader:
    """Reads text files for one model. The tokenizer is loaded only if a record needs it.

    Args:
        model_directory: Holds the tokenizer's files.
        vocabulary_size: The model's vocabulary size, which bounds the token ids.
    """

    def __init__(self, model_directory: Path, vocabulary_size: int) -> None:
        self.model_directory = model_directory
        self.vocabulary_size = vocabulary_size

    @cached_property
    def tokenizer(self) -> PreTrainedTokenizerBase:
        """The model's tokenizer. Raises InputError if there is none, or if it fails to load."""
        remedy = "Add its tokenizer files, give input_ids in JSON Lines, or omit the text to sample it from the model."
        try:
            tokenizer: PreTrainedTokenizerBase = AutoTokenizer.from_pretrained(
                self.model_directory, trust_remote_code=False
            )
        except Exception as error:  # each tokenizer backend raises its own exceptions
            raise InputError(
                f"{self.model_directory} has no tokenizer that loads ({summarize_error(error)}). {remedy}"
            ) from error
        if len(tokenizer) <= len(tokenizer.all_special_ids):  # Transformers builds an empty one from a config alone
            raise InputError(f"{self.model_directory} has no tokenizer. {remedy}")
        return tokenizer

    @cached_property
    def start_tokens(self) -> list[int]:
        """The BOS token if the tokenizer adds one, else empty."""
        return get_start_tokens(self.tokenizer)

    def _encode_text(self, text: str) -> list[int]:
        """Tokenize `text`, and prepend `start_tokens` unless it already starts with them."""
        text = text.encode(errors="replace").decode()  # a JSON string can hold an unpaired surrogate
        ids: list[int] = self.tokenizer.encode(text, add_special_tokens=False, verbose=False)
        return ids if ids[:1] == self.start_tokens else self.start_tokens + ids

    def _render_record(
        self, record: PlainText | Completion | Chat, location: str, responses_only: bool
    ) -> tuple[str, list[tuple[int, int]] | None]:
        """Return the text of `record`, and its scored character spans, or None if all of it is scored."""
        if isinstance(record, PlainText):
            return record.text, None
        if isinstance(record, Completion):
            text = record.prompt + record.completion
            return text, [(len(record.prompt), len(text))] if responses_only else None
        tokenizer = self.tokenizer
        try:
            text = render_chat(tokenizer, record)
            return text, find_assistant_spans(tokenizer, record, text) if responses_only else None
        except Exception as error:  # a template may raise any exception
            raise InputError(
                f"{location}: the model's chat template rejects the chat ({error}). Correct it."
            ) from error

    def _tokenize_record(self, record: Record, location: str, responses_only: bool) -> Document:
        if isinstance(record, TokenIds):
            return Document(record.ids, record.mask)
        text, spans = self._render_record(record, location, responses_only)
        ids = self._encode_text(text)
        validate_token_ids(ids, location, self.vocabulary_size)
        mask = np.full(len(ids), spans is None)
        for start, stop in spans or []:
            # A token that straddles `start`, such as a word with its leading space, belongs to the response.
            prompt_length = count_common_prefix(self._encode_text(text[:start]), ids)
            # From the position that predicts the response's first token to the one that predicts its end marker.
            mask[max(prompt_length - 1, 0) : len(self._encode_text(text[:stop]))] = True
        is_record_start = not isinstance(record, PlainText) or record.is_record_start
        return Document(np.array(ids, np.int64), mask, len(self.start_tokens), is_record_start)

    def read(self, path: Path, budget: TokenBudget, domain: str, responses_only: bool = False) -> Tokens:
        """Tokenize a seeded random selection of the records and chunks in `path`.

        Args:
            path: A text file, or a directory of text files.
            budget: The number of tokens to select, and the lengths of the sequences.
            domain: The domain of every sequence.
            responses_only: Score only assistant messages and completions, in the records that have prompts.

        Raises:
            InputError: A file is unreadable or too large, or any record is invalid, selected or not.
        """
        keeps_documents_whole = budget.max_counted_length is None
        characters_per_token = (
            WHOLE_DOCUMENT_CHARACTERS_PER_TOKEN if keeps_documents_whole else CHUNK_CHARACTERS_PER_TOKEN
        )
        chunk_characters = max(MIN_CHUNK_CHARACTERS, characters_per_token * budget.window_length)
        fetch_count = max(-(-budget.token_count // budget.window_length), budget.min_sequence_count)
        chunks = _ChunkIndex(path, chunk_characters, self.vocabulary_size).iterate_shuffled(fetch_count)
        documents = (self._tokenize_record(record, location, responses_only) for location, record in chunks)
        return select_windows(documents, budget, domain)
