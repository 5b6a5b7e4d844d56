"""Signatures in the OpenSSF Model Signing format, made and checked with elliptic-curve keys and no network access.

The library is given the digests that the transfer computes. So no file is read again, and a signature can be checked
before any weights are downloaded. It is imported only when a key is given.
"""

import os
from pathlib import Path, PurePosixPath
from typing import Any

from model_signing import hashing, manifest, signing, verifying
from model_signing._hashing.hashing import Digest  # the public manifest classes take it, but do not export it

from tessera.errors import FormatError, InputError, summarize_error
from tessera.flows.releases.publication.index import (
    IGNORED_ENTRIES,
    PUBLICATION_INDEX,
    SIGNATURE_FILE,
    PublicationIndex,
)
from tessera.format.digests import digest_bytes
from tessera.format.documents import read_text

PASSWORD_VARIABLE = "TESSERA_KEY_PASSWORD"
MAX_KEY_BYTES = 2**20
KEY_FORMAT = "in PEM format, on the curve P-256, P-384 or P-521"


class _IndexHashingConfig(hashing.Config):
    """Returns the digests in `index`, and that of the index itself, instead of hashing a directory."""

    def __init__(self, index: PublicationIndex) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._index = index

    def hash(self, model_path: Any, *, files_to_hash: Any = None) -> manifest.Manifest:
        digests = {name: record.sha256 for name, record in self._index.files.items()}
        digests[PUBLICATION_INDEX] = digest_bytes(self._index.to_bytes())
        items = [
            manifest.FileManifestItem(path=PurePosixPath(name), digest=Digest("sha256", bytes.fromhex(digest)))
            for name, digest in digests.items()
        ]
        settings = {"method": "files", "hash_type": "sha256", "allow_symlinks": False}
        serialization = manifest.SerializationType.from_args(
            settings | {"ignore_paths": [SIGNATURE_FILE, *IGNORED_ENTRIES]}
        )
        return manifest.Manifest(self._index.checkpoint_digest, items, serialization)


class Signer:
    """Signs with the private key at `key_path`. An encrypted key's password is read from PASSWORD_VARIABLE.

    Raises:
        InputError: The key cannot be used.
    """

    def __init__(self, key_path: Path) -> None:
        is_encrypted = "ENCRYPTED" in read_text(key_path, MAX_KEY_BYTES)
        password: Any = os.environb.get(PASSWORD_VARIABLE.encode())  # annotated as str, but the library needs bytes
        if is_encrypted and not password:
            raise InputError(f"The key {key_path} is encrypted. Set {PASSWORD_VARIABLE} to its password.")
        try:
            self._config = signing.Config().use_elliptic_key_signer(
                private_key=key_path, password=password if is_encrypted else None
            )
        except Exception as error:  # each kind of unsupported key raises another class
            condition = f", and {PASSWORD_VARIABLE} its password" if is_encrypted else ""
            raise InputError(f"--key {key_path} must be a private key {KEY_FORMAT}{condition}.") from error

    def write_signature(self, index: PublicationIndex, output_path: Path) -> None:
        """Write the signature of `index` and of the files that it lists to `output_path`."""
        self._config.set_hashing_config(_IndexHashingConfig(index)).sign(output_path.parent, output_path)


class Verifier:
    """Checks signatures against the public key at `key_path`.

    Raises:
        InputError: The key cannot be used.
    """

    def __init__(self, key_path: Path) -> None:
        read_text(key_path, MAX_KEY_BYTES)  # names the cause if it is not a small, regular file
        self._key_path = key_path
        try:
            self._config = verifying.Config().use_elliptic_key_verifier(public_key=key_path)
        except Exception as error:  # each kind of unsupported key raises another class
            raise InputError(f"--public-key {key_path} must be a public key {KEY_FORMAT}.") from error

    def validate_signature(self, index: PublicationIndex, signature_path: Path) -> None:
        """Raise FormatError unless the file at `signature_path` is this key's signature of exactly `index`."""
        try:
            self._config.set_hashing_config(_IndexHashingConfig(index)).verify(signature_path.parent, signature_path)
        except Exception as error:  # a malformed bundle raises whatever its parser meets first
            raise FormatError(
                f"{SIGNATURE_FILE} is not a signature of these files by {self._key_path} ({summarize_error(error)})."
            ) from error
