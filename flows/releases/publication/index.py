"""The publication format: its file names, and the index that lists each file. docs/publishing.md specifies it."""

import json
import re
from dataclasses import dataclass
from typing import NamedTuple, Self

from tessera.checkpoint.manifest import MALFORMED_JSON_ERRORS, MANIFEST, MODEL_CARD, Manifest, describe_malformed_json
from tessera.errors import FormatError
from tessera.format.digests import serialize_canonical_json
from tessera.format.validation import get_typed_field
from tessera.ledger.storage.receipts import DIGEST_PATTERN, Receipt
from tessera.models.side_files import is_side_file
from tessera.models.source import INDEX_FILE

SCHEMA = "tessera.publication"
VERSION = 1
PUBLICATION_INDEX = "publication.json"
SIGNATURE_FILE = "model.sig"
RECEIPTS_FILE = "receipts.jsonl.gz"
WEIGHT_FILE_PATTERN = re.compile(r"\w[\w.-]*\.safetensors")
# Top-level entries that Git, the hub's client and file managers add. They are neither signed nor read.
IGNORED_ENTRIES = (".git", ".gitattributes", ".github", ".gitignore", ".cache", ".DS_Store")


class FileRecord(NamedTuple):
    """A file's SHA-256 digest in hexadecimal, and its size in bytes."""

    sha256: str
    size: int


def format_default_text_name(verdict: Receipt) -> str:
    """Return the name of the file with the evaluation tokens of `verdict`. Only default text is stored under it."""
    return f"default-text-{verdict.inputs['text'][:12]}.dat"


def list_required_files(manifest: Manifest) -> set[str]:
    """Return the names that the index of a publication of the checkpoint with `manifest` must list."""
    return {MANIFEST, MODEL_CARD, RECEIPTS_FILE, *manifest.headers, *manifest.files}


def is_allowed_file_name(name: str) -> bool:
    """Return whether a publication may list `name`. No allowed name is hidden or leaves the directory."""
    is_default_text = re.fullmatch(r"default-text-[0-9a-f]{12}\.dat", name) is not None
    is_weight_file = WEIGHT_FILE_PATTERN.fullmatch(name) is not None
    return name in (MANIFEST, INDEX_FILE, RECEIPTS_FILE) or is_side_file(name) or is_weight_file or is_default_text


def _get_digest_field(record: dict[str, object], key: str) -> str:
    if not DIGEST_PATTERN.fullmatch(digest := get_typed_field(record, key, str)):
        raise ValueError(f"{key} is not a SHA-256 digest")
    return digest


@dataclass(frozen=True)
class PublicationIndex:
    """The contents of publication.json.

    Attributes:
        verdict_id: The pass whose scope and policy a pulled alias depends on.
        files: Every file of the publication except the index and the signature, by relative name.
    """

    checkpoint_digest: str
    verdict_id: str
    files: dict[str, FileRecord]

    @property
    def total_bytes(self) -> int:
        return sum(record.size for record in self.files.values())

    def to_bytes(self) -> bytes:
        """Serialize to the exact bytes of publication.json. The keys are part of the stored format."""
        document = {
            "schema": SCHEMA,
            "version": VERSION,
            "checkpoint": self.checkpoint_digest,
            "verdict": self.verdict_id,
            "files": {name: {"sha256": record.sha256, "bytes": record.size} for name, record in self.files.items()},
        }
        return serialize_canonical_json(document) + b"\n"

    @classmethod
    def parse(cls, data: bytes) -> Self:
        """Parse and validate `data`, and raise FormatError unless it is an index of this version."""
        try:
            document = json.loads(data)
            if (document["schema"], document["version"]) != (SCHEMA, VERSION):
                raise ValueError(f"it is not a {SCHEMA} of version {VERSION}. For a later version, upgrade Tessera")
            files = {
                name: FileRecord(_get_digest_field(record, "sha256"), get_typed_field(record, "bytes", int))
                for name, record in document["files"].items()
            }
            index = cls(_get_digest_field(document, "checkpoint"), _get_digest_field(document, "verdict"), files)
            if index.to_bytes() != data:
                raise ValueError("it is not in canonical form, as happens when line endings are converted")
            for name, record in files.items():
                if not is_allowed_file_name(name) or record.size < 0:
                    raise ValueError(f"the file {name[:120]!r} has an unexpected name or size")
            if missing_names := {MANIFEST, RECEIPTS_FILE} - files.keys():
                raise ValueError(f"it does not list {min(missing_names)}")
        except MALFORMED_JSON_ERRORS as error:
            raise FormatError(f"{PUBLICATION_INDEX} is invalid: {describe_malformed_json(error)}.") from error
        return index
