"""Side files: the tokenizer, configs, licence and model card that are copied from a source into a checkpoint."""

import re
from pathlib import Path

from tessera.errors import InputError

VOCABULARY_FILE_PATTERN = re.compile(
    r"tokenizer(\.[\d.]+)?\.json|tokenizer\.(bin|model(\.v\d\w*)?)|tekken\.json|vocab\.(json|txt)|[\w-]+\.tiktoken"
    r"|(spiece|spm|tiktoken|sentencepiece(\.bpe)?)\.model"
)
# An allowlist, since checkpoints are published and a training directory holds logs, data and keys.
SIDE_FILE_PATTERN = re.compile(
    rf"""{VOCABULARY_FILE_PATTERN.pattern}
    | merges\.txt | bpe\.codes | (added_tokens|special_tokens_map|emoji)\.json
    | (generation|tokenizer|processor|preprocessor|video_preprocessor|audio_tokenizer)_config\.json | config\.json
    | chat_template\.(jinja|json) | additional_chat_templates/[\w.-]+\.jinja
    | (configuration|modeling|tokenization|processing|image_processing)_\w+\.py
    | README\.md
    | (?i:((model[_-])?licen[cs]e([_-](model|code|agreement|apache|mit))?|notice|copying|use_policy)(\.(md|txt|pdf))?)
    """,
    re.VERBOSE,
)


def is_side_file(name: str) -> bool:
    """Return whether `name`, a path relative to the model's directory, is on the allowlist."""
    return SIDE_FILE_PATTERN.fullmatch(name) is not None


def require_contained_file(directory: Path, name: str) -> Path:
    """Return `directory / name`, provided that it resolves to a file of that model.

    Side files are copied into checkpoints and published, so a symbolic link must not expose any other file.

    Raises:
        InputError: The path resolves to a file outside `directory` and outside the hub cache's blobs.
    """
    path = directory / name
    root = directory.resolve()
    target = path.resolve()
    allowed_roots = [root]
    if root.parent.name == "snapshots":  # the hub cache stores each file of a snapshot as a link to a blob
        allowed_roots += [cache_directory / "blobs" for cache_directory in root.parents[1:3]]
    if not any(map(target.is_relative_to, allowed_roots)):
        raise InputError(
            f"{path} links to {target}, outside its directory. Remove the link, or replace it with a copy."
        )
    return path


def find_side_files(directory: Path) -> dict[str, Path]:
    """Return the paths of the side files in `directory`, by their relative names."""
    paths = [*directory.iterdir(), *directory.glob("additional_chat_templates/*")]
    names = sorted(path.relative_to(directory).as_posix() for path in paths if path.is_file())
    return {name: require_contained_file(directory, name) for name in names if is_side_file(name)}
