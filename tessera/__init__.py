"""Trellis-coded LLM weights, with a ledger of the evidence that promotes them."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tessera.api.benchmark import bench
    from tessera.api.doctor import doctor
    from tessera.api.files import decode, expand, inspect, repack, shard, truncate, verify
    from tessera.api.models import encode, eval, gate, plan, price, promote, screen, sweep
    from tessera.api.releases import admit, gc, publish, pull, reattest, release, report, resolve, revoke, rollback
    from tessera.api.runs import cancel, logs, status
    from tessera.api.servers import serve, ui
    from tessera.ledger import Ledger
    from tessera.ledger.contract import Contract

_NAMES_BY_MODULE = {
    "api.benchmark": ["bench"],
    "api.doctor": ["doctor"],
    "api.files": ["decode", "expand", "inspect", "repack", "shard", "truncate", "verify"],
    "api.models": ["encode", "eval", "gate", "plan", "price", "promote", "screen", "sweep"],
    "api.releases": [
        "admit",
        "gc",
        "publish",
        "pull",
        "reattest",
        "release",
        "report",
        "resolve",
        "revoke",
        "rollback",
    ],
    "api.runs": ["cancel", "logs", "status"],
    "api.servers": ["serve", "ui"],
    "ledger": ["Ledger"],
    "ledger.contract": ["Contract"],
}
__all__ = [
    "Contract", "Ledger", "admit", "bench", "cancel", "decode", "doctor", "encode", "eval", "expand", "gate", "gc",
    "inspect", "logs", "plan", "price", "promote", "publish", "pull", "reattest", "release", "repack", "report",
    "resolve",
    "revoke", "rollback", "screen", "serve", "shard", "status", "sweep", "truncate", "ui", "verify",
]  # fmt: skip


def __getattr__(name: str) -> Any:
    """Import `name` on first use, so that the format and the kernels load without the flows and the ledger."""
    for module_name, names in _NAMES_BY_MODULE.items():
        if name in names:
            return getattr(import_module(f"tessera.{module_name}"), name)
    raise AttributeError(f"module 'tessera' has no attribute {name!r}")


def __dir__() -> list[str]:
    """List the public names, for completion in a notebook."""
    return __all__
