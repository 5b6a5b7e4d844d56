"""Keys for publications, and helpers that alter a publication or compare a home before and after a command."""

import json

from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec

from tessera.format.digests import digest_file, serialize_canonical_json
from tessera.ledger.storage.exchange import read_export, write_export
from tessera.ledger.storage.store import Store


def write_key_pair(directory, name="signer", password=None, private_key=None):
    """Write `private_key`, by default a new one on P-256, and return the paths of it and of its public key."""
    key = private_key or ec.generate_private_key(ec.SECP256R1())
    encryption = serialization.BestAvailableEncryption(password) if password else serialization.NoEncryption()
    private_path = directory / f"{name}.key"
    public_path = directory / f"{name}.pub"
    pem = serialization.Encoding.PEM
    private_path.write_bytes(key.private_bytes(pem, serialization.PrivateFormat.PKCS8, encryption))
    public_path.write_bytes(key.public_key().public_bytes(pem, serialization.PublicFormat.SubjectPublicKeyInfo))
    return private_path, public_path


def digest_tree(directory):
    """Return the digest of each file under `directory` by relative path, and None for each subdirectory."""
    paths = directory.rglob("*")
    return {str(path.relative_to(directory)): digest_file(path) if path.is_file() else None for path in paths}


def update_index(publication, *names, **fields):
    """Record the current contents of the files `names` in the index of `publication`, and set its `fields`."""
    index_path = publication / "publication.json"
    index = json.loads(index_path.read_bytes()) | fields
    for name in names:
        path = publication / name
        index["files"][name] = {"sha256": digest_file(path), "bytes": path.stat().st_size}
    index_path.write_bytes(serialize_canonical_json(index) + b"\n")


def read_receipts(publication):
    return list(read_export(publication / "receipts.jsonl.gz"))


def replace_receipts(publication, receipts):
    """Make `receipts` the evidence of `publication`, with a consistent index."""
    store = Store(publication.with_name("receipt store"))
    store.directory.mkdir(parents=True)
    store.add(receipts)
    (publication / "receipts.jsonl.gz").unlink()
    write_export(store, [receipt.id for receipt in receipts], publication / "receipts.jsonl.gz")
    update_index(publication, "receipts.jsonl.gz")
