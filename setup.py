"""Refuse to build from a checkout without symbolic links, which would give a wheel that lacks most code."""

from pathlib import Path

from setuptools import setup

for name in ("contracts", "flows", "gates", "kernels", "ledger"):
    if not (Path(__file__).parent / "tessera" / name).is_dir():
        raise SystemExit(
            f"tessera/{name} must be a symbolic link to ../{name}. Clone again with `git clone -c core.symlinks=true`."
        )
setup()
