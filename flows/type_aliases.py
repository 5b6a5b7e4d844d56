"""Type aliases that all layers of `flows` share."""

from collections.abc import Callable
from os import PathLike
from typing import Any

type StrPath = str | PathLike[str]
type JsonObject = dict[str, Any]
type Report = dict[str, Any]  # what a command's function returns, and what the command prints with --json
type ProgressCallback = Callable[[float], None]  # called with each completed fraction of a stage
