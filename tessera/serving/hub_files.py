"""Make `from_pretrained` download the whole of a Tessera checkpoint. By itself it downloads only config and weights."""

from collections.abc import Mapping
from functools import wraps
from pathlib import Path
from typing import Any

from transformers import modeling_utils
from transformers.utils.hub import cached_file

from tessera.checkpoint.manifest import MANIFEST, read_manifest


def _download_sealed_files(repository: str, download_options: Mapping[str, Any]) -> None:
    """Download the manifest of `repository` and the files that it lists. A tessera-quant checkpoint has none."""
    manifest_path = cached_file(repository, MANIFEST, _raise_exceptions_for_missing_entries=False, **download_options)
    if manifest_path is None:
        return
    manifest = read_manifest(Path(manifest_path).parent)
    for name in (*manifest.files, *manifest.headers):
        cached_file(repository, name, **download_options)


def patch_checkpoint_download() -> None:
    """Wrap the function with which Transformers downloads weights.

    No hook of a quantizer receives the caller's `token`, `revision`, `cache_dir` or `local_files_only`.
    """
    resolve_checkpoint_files = modeling_utils._get_resolved_checkpoint_files

    @wraps(resolve_checkpoint_files)
    def resolve_all_files(*args: Any, **kwargs: Any) -> Any:
        model_name = kwargs.get("pretrained_model_name_or_path")
        is_tessera_checkpoint = (kwargs.get("user_agent") or {}).get("quant") == "tessera"
        if is_tessera_checkpoint and model_name and not Path(model_name).is_dir():
            _download_sealed_files(model_name, kwargs["download_kwargs"])
        return resolve_checkpoint_files(*args, **kwargs)

    modeling_utils._get_resolved_checkpoint_files = resolve_all_files
