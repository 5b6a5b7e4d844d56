"""Local paths in a model's configuration files. Transformers has saved them, and no loader needs them."""

import json
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from tessera.errors import InputError
from tessera.format.documents import read_json_object

# Only these keys are examined, because a token such as "/think" also looks like a path.
PATH_KEY_PATTERN = re.compile(r".*_(path|file|dir)")
LOCAL_PATH_PATTERN = re.compile(r"(~|\.{0,2})/|[A-Za-z]:[\\/]")


def remove_local_paths(document: Any) -> Any:
    """Return a copy of the JSON value `document` without entries such as `"_name_or_path": "/home/user/model"`."""
    if not isinstance(document, dict):
        return document
    return {
        key: remove_local_paths(value)
        for key, value in document.items()
        if not (isinstance(value, str) and PATH_KEY_PATTERN.fullmatch(key) and LOCAL_PATH_PATTERN.match(value))
    }


def list_files_with_local_paths(directory: Path, names: Iterable[str]) -> list[str]:
    """Return those of the files `names` in `directory` that are configuration files with a local path."""
    matching_names = []
    for name in sorted(name for name in names if name.endswith("config.json")):
        with suppress(InputError):  # no loader reads a file that is not a JSON object
            document = read_json_object(directory / name)
            if remove_local_paths(document) != document:
                matching_names.append(name)
    return matching_names


def remove_local_paths_from_files(directory: Path, names: Iterable[str]) -> None:
    """Rewrite those of the files `names` in `directory` that have a local path. The others keep their bytes."""
    for name in list_files_with_local_paths(directory, names):
        document = remove_local_paths(read_json_object(directory / name))
        (directory / name).write_text(json.dumps(document, indent=2) + "\n")
