"""How many tokens to read from users' text files, and in sequences of what length."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from tessera.errors import InputError
from tessera.flows.options.groups import MIN_CONTEXT_LENGTH
from tessera.format.digests import digest_file, digest_json
from tessera.gates.intervals import MIN_VERDICT_SEQUENCES
from tessera.models.text.formats import list_text_paths, locate_text
from tessera.models.text.reader import TextReader
from tessera.models.text.split import Half, split_tokens
from tessera.models.text.tokens import Tokens
from tessera.models.text.windows import TokenBudget

DEFAULT_CONTEXT_LENGTHS = {"calibration": {"cpu": 1024, "cuda": 1024}, "evaluation": {"cpu": 1024, "cuda": 8192}}
CALIBRATION_SEQUENCE_COUNT = 24  # at least, unless --context-length is given
MIN_FILE_TOKENS = 128
MAX_LENGTH_PER_COUNTED_TOKEN = 8  # bounds the default cost of long prompts with short answers


def assign_domain_names(paths: Sequence[str]) -> list[str]:
    """Return the file name of each of `paths`, numbered if it repeats. Evidence must not contain paths."""
    domains: list[str] = []
    for name in (Path(path).name for path in paths):
        candidates = (name, *(f"{name} ({number})" for number in range(2, len(paths) + 1)))
        domains.append(next(candidate for candidate in candidates if candidate not in domains))
    return domains


def digest_text(path: str) -> str:
    """Return the SHA-256 digest of the file at `path`, or for a directory of several files a digest of theirs."""
    digests = list(map(digest_file, list_text_paths(locate_text(path))))
    return digests[0] if len(digests) == 1 else digest_json(digests)


def digest_distinct_texts(paths: Sequence[str]) -> list[str]:
    """Return the digest of each of `paths`, or raise InputError if two have the same content."""
    digests = list(map(digest_text, paths))
    if len(set(digests)) < len(paths):
        raise InputError(
            "Two of the texts are the same, so they overlap. Give each once, and evaluate on text that "
            "calibration never saw."
        )
    return digests


def _limit_counted_length(budget: TokenBudget, token_count: int, sequence_count: int) -> TokenBudget:
    return replace(budget, max_counted_length=max(token_count // sequence_count, MIN_CONTEXT_LENGTH))


def read_text_files(
    reader: TextReader,
    purpose: str,
    paths: Sequence[str],
    *,
    token_count: int,
    added_token_count: int,
    is_default_count: bool,
    is_required_count: bool,
    context_length: int,
    is_default_length: bool,
    half: Half | None = None,
) -> tuple[Tokens, int]:
    """Read an equal share of `token_count` from each file.

    Args:
        reader: The model's tokenizer.
        purpose: `calibration` or `evaluation`.
        paths: The files or directories.
        token_count: The number of tokens that count, over all files.
        context_length: The maximum length of a sequence.
        added_token_count: From --extend. It changes no window, so the text only grows.
        is_default_count: Evaluation may exceed a default `token_count` to get enough sequences for a verdict.
        is_required_count: A policy sets a minimum, so a default `token_count` is met whatever the prompts cost.
        is_default_length: A default `context_length` is shortened where the tokens give too few sequences.
        half: Read twice as many tokens and sequences, and return this half of them.

    Returns:
        The text, and the lowest limit on the counted positions of a sequence that was applied.
    """
    is_evaluation = purpose == "evaluation"
    part_count = 2 if half else 1
    verdict_sequence_count = part_count * MIN_VERDICT_SEQUENCES
    file_token_count = part_count * -(-token_count // len(paths))
    initial_budget = TokenBudget(file_token_count, context_length, context_length if is_default_length else None)
    if is_default_count:
        initial_budget = replace(
            initial_budget,
            min_sequence_count=-(-verdict_sequence_count // len(paths)) if is_evaluation else 0,
            max_total_length=None if is_required_count else MAX_LENGTH_PER_COUNTED_TOKEN * file_token_count,
        )
    if is_default_length and not (is_evaluation and is_default_count):
        sequence_count = verdict_sequence_count if is_evaluation else CALIBRATION_SEQUENCE_COUNT
        initial_budget = _limit_counted_length(initial_budget, file_token_count, sequence_count)

    def read_file(name: str, domain: str) -> tuple[Tokens, int]:
        path = locate_text(name)
        budget = initial_budget
        tokens = reader.read(path, budget, domain, responses_only=is_evaluation)
        if tokens.token_count < (required_count := min(file_token_count, MIN_FILE_TOKENS)):
            raise InputError(
                f"{name} has {tokens.token_count} tokens that count, and {purpose} needs at least {required_count}. "
                "Give more text. A repeated prefix counts once, and evaluation counts only a chat's assistant messages."
            )
        min_sequence_count = budget.min_sequence_count or verdict_sequence_count
        if is_evaluation and is_default_length and len(tokens.sequences) < min_sequence_count:
            budget = _limit_counted_length(budget, tokens.token_count, min_sequence_count)
            tokens = reader.read(path, budget, domain, responses_only=is_evaluation)
        initial_tokens = tokens
        if added_token_count:
            extended_count = tokens.token_count + -(-added_token_count // len(paths))
            tokens = reader.read(
                path,
                replace(budget, token_count=extended_count, max_total_length=None),
                domain,
                responses_only=is_evaluation,
            )
        return split_tokens(initial_tokens, tokens)[half] if half else tokens, budget.window_length

    # The calibration file's name is not recorded, so that renaming the file invalidates no cached stage.
    domains = assign_domain_names(paths) if is_evaluation else [purpose] * len(paths)
    parts, window_lengths = zip(*map(read_file, paths, domains), strict=True)
    return Tokens.concatenate(parts), min(window_lengths)
