"""SHA-256 digests of bytes, files and JSON values, in hexadecimal."""

import hashlib
import json
import re
from functools import cache
from pathlib import Path

DIGEST_PREFIX_PATTERN = re.compile("[0-9a-f]{6,64}")


def parse_digest_prefix(text: str) -> str | None:
    """Return `text` in lower case without surrounding whitespace, or None unless it is 6 to 64 hexadecimal digits."""
    prefix = text.strip().lower()
    return prefix if DIGEST_PREFIX_PATTERN.fullmatch(prefix) else None


def serialize_canonical_json(value: object) -> bytes:
    """Serialize `value` deterministically: sorted keys, no whitespace, ASCII escapes, and no NaN or infinity."""
    return json.dumps(value, sort_keys=True, separators=(",", ":"), allow_nan=False).encode()


def digest_bytes(data: bytes | memoryview) -> str:
    """Hash `data`."""
    return hashlib.sha256(data).hexdigest()


def digest_json(value: object) -> str:
    """Hash the canonical JSON of `value`."""
    return digest_bytes(serialize_canonical_json(value))


def digest_file(path: Path) -> str:
    """Hash the contents of the file at `path`."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@cache
def digest_code(*packages: str) -> str:
    """Hash the source and data files in `packages`, which are subpackages of `tessera`, recursively.

    The packaged evidence is excluded, so that adding evidence changes neither a scope nor a cache key. The result is
    cached, as the process's imported code is.
    """
    root = Path(__file__).parent.parent
    digests: dict[str, str] = {}
    for package in packages:
        for directory, _, filenames in (root / package).walk(follow_symlinks=True):
            prefix = f"{directory.relative_to(root).as_posix()}/"
            if not prefix.startswith("contracts/evidence/"):
                source_names = (name for name in filenames if name.endswith((".py", ".json", ".safetensors")))
                digests |= {prefix + name: digest_file(directory / name) for name in source_names}
    return digest_json(digests)
