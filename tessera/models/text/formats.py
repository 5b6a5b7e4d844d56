"""Find users' text files and stream their rows: plain text, JSON, JSON Lines, CSV, TSV and Parquet."""

import csv
import gzip
import json
import re
import zlib
from collections.abc import Container, Iterator
from contextlib import contextmanager
from functools import cached_property
from itertools import chain, count
from pathlib import Path
from typing import Any, NamedTuple

from tessera.errors import InputError, summarize_error
from tessera.format.documents import parse_json
from tessera.models.text.records import FIELDS_HINT, find_record_schema

MAX_TEXT_BYTES = 2**30
JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
DELIMITERS = {".csv": ",;\t", ".tsv": "\t,;"}  # spreadsheets write semicolons where the decimal mark is a comma
UNSUPPORTED_SUFFIXES = (".arrow", ".bz2", ".tar", ".tgz", ".xls", ".xlsx", ".xz", ".zip", ".zst")
METADATA_NAME_PATTERN = re.compile(r"(readme|licen[cs]e)(\.\w+)?|dataset_infos?\.json", re.IGNORECASE)
PARQUET_BATCH_ROWS = 64
JSON_LOOKAHEAD_CHARACTERS = 64  # searched for a second object after the first


class Row(NamedTuple):
    """One parsed line, array item or table row of a file, before its schema is determined."""

    row_index: int  # within its file
    location: str  # for error messages
    value: Any


def locate_text(name: str) -> Path:
    """Return the local path of a text. A hub file is downloaded unless it is cached.

    Args:
        name: A path, or a file of a hub dataset as hf://datasets/OWNER/NAME/FILE.

    Raises:
        InputError: `name` is empty, or the hub file cannot be fetched.
    """
    if not name:
        raise InputError("The path of a text is empty. Give a file or a directory.")
    if not name.startswith("hf://"):
        return Path(name)
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    try:
        repository_type, owner, dataset, file = name.removeprefix("hf://").split("/", 3)
        if repository_type != "datasets":
            raise ValueError("it does not start with hf://datasets/")
        repository = f"{owner}/{dataset}"
        cached_path = try_to_load_from_cache(repository, file, repo_type="dataset")
        if isinstance(cached_path, str):
            return Path(cached_path)
        return Path(hf_hub_download(repository, file, repo_type="dataset"))
    except Exception as error:  # the hub client's exceptions share no narrower base class
        raise InputError(
            f"Cannot fetch {name} ({summarize_error(error)}). Write hf://datasets/OWNER/NAME/FILE."
        ) from error


def list_text_paths(path: Path) -> list[Path]:
    """Return `path` if it is a file, or else the files below it, except hidden files and dataset metadata.

    Raises:
        InputError: The directory `path` has no such files.
    """
    if not path.is_dir():
        return [path]
    paths = sorted(
        entry
        for entry in path.rglob("*")
        if not entry.is_dir()
        and not METADATA_NAME_PATTERN.fullmatch(entry.name)
        and not any(part.startswith(".") for part in entry.relative_to(path).parts)
    )
    if not paths:
        raise InputError(f"The directory {path} has no text files. Check the path.")
    return paths


def _validate_size(path: Path, byte_count: int) -> None:
    if byte_count > MAX_TEXT_BYTES:
        raise InputError(f"{path} holds more than the limit of {MAX_TEXT_BYTES >> 20} MiB. Give a part of it.")


def _drop_nulls(value: Any) -> Any:
    """Remove null fields. Parquet adds the keys of all other nested objects to each, and templates would print them."""
    if isinstance(value, dict):
        return {key: _drop_nulls(item) for key, item in value.items() if item is not None or key == "content"}
    if isinstance(value, list) and value and type(value[0]) is dict:
        return list(map(_drop_nulls, value))
    return value


def _is_json_records(text: str) -> bool:
    """Return whether `text` is JSON Lines of objects, a JSON array of objects, or one record."""
    if not (start := re.match(r"(\[\s*)?(?=\{)", text)):
        return False
    try:
        value, stop = json.JSONDecoder().raw_decode(text, start.end())
    except (ValueError, RecursionError):
        return False
    is_followed_by_object = re.match(r"\s*,?\s*\{", text[stop : stop + JSON_LOOKAHEAD_CHARACTERS]) is not None
    return is_followed_by_object or find_record_schema(value) is not None


class TextFile:
    """One file, whose rows can be read repeatedly.

    Args:
        path: Its suffix determines the format, and may be followed by .gz.

    Attributes:
        byte_count: The size of the file, after gzip decompression.

    Raises:
        InputError: The file is unreadable, has an unsupported format, or exceeds MAX_TEXT_BYTES.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.is_compressed = path.suffix.lower() == ".gz"
        self.suffix = (path.with_suffix("") if self.is_compressed else path).suffix.lower()
        if self.suffix in UNSUPPORTED_SUFFIXES or (self.is_compressed and self.suffix == ".parquet"):
            raise InputError(
                f"{path} is a {self.suffix}{'.gz' * self.is_compressed} file. "
                "Give plain text, JSON Lines (.jsonl), CSV or Parquet."
            )
        with self._translate_errors():
            self.byte_count = path.stat().st_size
            if not path.is_file():  # a pipe could be endless, and would be empty when it is read again
                raise InputError(f"{path} is a pipe or a device. Give a regular file.")
            if self.is_compressed and self.byte_count <= MAX_TEXT_BYTES:
                with gzip.open(path) as file:
                    self.byte_count = file.seek(MAX_TEXT_BYTES + 1)  # decompresses in chunks, and stops at the end
        _validate_size(path, self.byte_count)

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise InputError(f"Cannot read {self.path} as gzip: {error}. Check the file.") from error
        except OSError as error:
            raise InputError(f"Cannot read {self.path}: {error.strerror}. Check the path.") from error
        except UnicodeDecodeError as error:
            excerpt = error.object[max(error.start - 20, 0) : error.end + 20]
            raise InputError(f"{self.path} is not UTF-8 (near {excerpt!r}). Save it as UTF-8.") from error

    def _read_lines(self) -> Iterator[str]:
        opener = gzip.open if self.is_compressed else open
        with self._translate_errors(), opener(self.path, "rt", encoding="utf-8-sig") as file:
            for line in file:
                if "\0" in line:
                    raise InputError(f"{self.path} holds NUL bytes, so it is binary or UTF-16. Save it as UTF-8 text.")
                yield line

    def read_rows(self, row_indices: Container[int] | None = None) -> Iterator[Row]:
        """Stream the rows in `row_indices`, or all rows for None. JSON Lines and Parquet skip the others unparsed.

        Raises:
            InputError: The file is malformed.
        """
        if self.suffix == ".parquet":
            rows = self._read_parquet(row_indices)
        elif self.suffix in JSON_SUFFIXES:
            document_rows = self._json_document_rows
            rows = self._read_json_lines(row_indices) if document_rows is None else iter(document_rows)
        elif self.suffix in DELIMITERS:
            rows = self._read_csv()
        else:
            rows = self._read_plain_text()
        return (row for row in rows if row_indices is None or row.row_index in row_indices)

    def _read_plain_text(self) -> Iterator[Row]:
        text = "".join(self._read_lines()).strip()
        if _is_json_records(text):
            raise InputError(
                f"{self.path} holds JSON Lines or JSON records, but its name makes it plain text. "
                f"Rename it to end in .jsonl{'.gz' * self.is_compressed}."
            )
        yield Row(0, str(self.path), text)

    @cached_property
    def _json_document_rows(self) -> list[Row] | None:
        """The rows of a JSON array, or of one record that spans lines. None for JSON Lines."""
        first_line = next(filter(None, map(str.strip, self._read_lines())), "")
        if first_line != "{" and not first_line.startswith("["):
            return None
        document = parse_json("".join(self._read_lines()), str(self.path))
        if isinstance(document, dict):
            return [Row(0, str(self.path), document)]
        return [Row(index, f"{self.path}, item {index + 1}", value) for index, value in enumerate(document)]

    def _read_json_lines(self, row_indices: Container[int] | None) -> Iterator[Row]:
        for row_index, line in enumerate(self._read_lines()):
            if (row_indices is None or row_index in row_indices) and line.strip():
                location = f"{self.path}, line {row_index + 1}"
                yield Row(row_index, location, parse_json(line.removesuffix("\n"), location))

    def _parse_csv_header(self, header_line: str) -> tuple[list[str], str]:
        """Return the lower-case column names, and the first delimiter with which they match a record schema."""
        for delimiter in DELIMITERS[self.suffix]:
            cells = next(csv.reader([header_line], delimiter=delimiter, skipinitialspace=True))
            header = [cell.strip().lower() for cell in cells]
            if find_record_schema(dict.fromkeys(header)):
                break
        else:
            raise InputError(f"{self.path}: the header {header_line.strip()[:80]!r} has {FIELDS_HINT}")
        if duplicate_names := [name for name in header if name and header.count(name) > 1]:
            raise InputError(f"{self.path} has the column {duplicate_names[0]!r} twice. Rename one.")
        return header, delimiter

    def _read_csv(self) -> Iterator[Row]:
        csv.field_size_limit(max(csv.field_size_limit(), MAX_TEXT_BYTES))
        lines = self._read_lines()
        nonblank_lines = ((line_number, line) for line_number, line in enumerate(lines, 1) if line.strip())
        header_line_number, header_line = next(nonblank_lines, (0, ""))
        if not header_line:
            return
        header, delimiter = self._parse_csv_header(header_line)
        # A cell's leading space is text, as in a completion, unless the header shows that it is padding.
        reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=f"{delimiter} " in header_line, strict=True)
        for row_index in count():
            location = f"{self.path}, line {header_line_number + reader.line_num + 1}"
            try:
                cells = next(reader, None)
            except csv.Error as error:
                raise InputError(f"{location} is not valid CSV: {error}. Check its quotes.") from error
            if cells is None:
                return
            if any(cells[len(header) :]):
                raise InputError(
                    f"{location} has {len(cells)} cells, and the header has {len(header)}. "
                    f"Put text that contains {delimiter!r} in double quotes."
                )
            values = chain((cell if cell.strip() else None for cell in cells), [None] * len(header))
            yield Row(row_index, location, dict(zip(header, values, strict=False)))

    def _read_parquet(self, row_indices: Container[int] | None) -> Iterator[Row]:
        import pyarrow
        import pyarrow.parquet

        try:
            file = pyarrow.parquet.ParquetFile(self.path)
            row_groups = map(file.metadata.row_group, range(file.num_row_groups))
            _validate_size(self.path, sum(group.total_byte_size for group in row_groups))
            byte_count = 0  # the metadata counts a repeated value only once
            row_count = 0
            for batch in file.iter_batches(PARQUET_BATCH_ROWS):
                byte_count += batch.nbytes
                _validate_size(self.path, byte_count)
                batch_indices = range(row_count, row_count + len(batch))
                row_count += len(batch)
                if row_indices is None or any(row_index in row_indices for row_index in batch_indices):
                    for row_index, row in zip(batch_indices, batch.to_pylist(), strict=True):
                        fields = {name: _drop_nulls(value) for name, value in row.items()}
                        yield Row(row_index, f"{self.path}, row {row_index + 1}", fields)
        except (pyarrow.ArrowException, OSError) as error:
            raise InputError(f"Cannot read {self.path} as Parquet: {error}. Check the file.") from error


def open_text_files(path: Path) -> list[TextFile]:
    """Open the file `path`, or the text files below that directory.

    Raises:
        InputError: A file cannot be opened, or the files together exceed MAX_TEXT_BYTES.
    """
    files = []
    byte_count = 0
    for file in map(TextFile, list_text_paths(path)):
        byte_count += file.byte_count
        _validate_size(path, byte_count)
        files.append(file)
    return files
