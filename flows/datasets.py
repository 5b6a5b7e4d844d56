"""Choosing the calibration and evaluation text: the user's files, or the size and layout of the default text."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, cast

from transformers import PreTrainedTokenizerBase

from tessera.errors import InputError
from tessera.flows.cache.keys import get_cache_identity
from tessera.flows.context import ModelContext
from tessera.flows.options.groups import CalibrationOptions, EvaluationTextOptions
from tessera.flows.text_files import (
    DEFAULT_CONTEXT_LENGTHS,
    assign_domain_names,
    digest_distinct_texts,
    read_text_files,
)
from tessera.flows.type_aliases import JsonObject, StrPath
from tessera.format.digests import digest_json
from tessera.gates.intervals import MIN_VERDICT_SEQUENCES
from tessera.models.sampling.scripts import Vocabulary
from tessera.models.text.reader import TextReader
from tessera.models.text.split import Half
from tessera.models.text.tokens import Tokens

type Purpose = Literal["calibration", "evaluation"]

DEFAULT_TOKEN_COUNTS = {"calibration": {"cpu": 16384, "cuda": 524288}, "evaluation": {"cpu": 8192, "cuda": 65536}}
MIN_TOKEN_COUNTS = {"calibration": 16, "evaluation": 128}
FALLBACK_CONTEXT_LENGTH = 1024  # for a model whose config states no limit
MAX_SAMPLE_LENGTHS = {"cpu": 256, "cuda": 512}  # each sampled token is a pass over the weights and the KV cache
MIN_SAMPLE_LENGTH = MIN_TOKEN_COUNTS["evaluation"] // MIN_VERDICT_SEQUENCES
MIN_SAMPLE_COUNT = 32  # samples are shortened to get this many
TEXT_FLAGS = {"calibration": "--calibration", "evaluation": "--eval-text"}


@get_cache_identity.register
def _get_vocabulary_identity(vocabulary: Vocabulary) -> object:
    return vocabulary.compute_digest()


@get_cache_identity.register
def _get_tokenizer_identity(tokenizer: PreTrainedTokenizerBase) -> object:
    return digest_json(tokenizer.get_vocab())


@get_cache_identity.register
def _get_tokens_identity(tokens: Tokens) -> object:
    return [tokens.compute_digest(), tokens.domains, tokens.contexts_digest]


@dataclass(frozen=True)
class TextSpec:
    """A calibration or evaluation text that has been validated, but not yet sampled or cached.

    Attributes:
        token_count: The number of tokens that count.
        window_length: The length of a sample, or the limit on the counted positions of a file's sequence.
        file_tokens: The tokens of the user's files, or None for the default text.
        is_count_explicit: Whether the user chose `token_count`.
        context_length: The value of --context-length.
        added_token_counts: The sizes of further samples of the default text, one for each --extend.
        is_shortened: Whether a file's sequences were cut below the default length to get enough of them.
        reading: How `file_tokens` were read, so that `reattest` can repeat it: the `settings` of `read_text_files`
            and, for an evaluation text, the name and digest of each of its `files`.
    """

    purpose: Purpose
    token_count: int
    window_length: int
    file_tokens: Tokens | None
    is_count_explicit: bool
    context_length: int | None
    added_token_counts: tuple[int, ...] = ()
    is_shortened: bool = False
    reading: JsonObject | None = None


class Datasets:
    """Specifies the texts for one model.

    Args:
        model: The source model.
        model_name: The model as the user gave it, for error messages.
        options: The calibration text, and the context length of both texts.

    Raises:
        InputError: `options.context_length` exceeds the model's.
    """

    def __init__(self, model: ModelContext, model_name: StrPath, options: CalibrationOptions) -> None:
        self.model = model
        self.reader = TextReader(model.source.directory, model.vocabulary_size)
        self._model_name = model_name
        self._options = options
        self._calibration_paths = [] if options.calibration is None else [str(options.calibration)]
        requested_length = options.context_length or 0
        configured_length = getattr(model.config.get_text_config(), "max_position_embeddings", None)
        self.max_context_length: int = configured_length or max(FALLBACK_CONTEXT_LENGTH, requested_length)
        if requested_length > self.max_context_length:
            raise InputError(
                f"--context-length {requested_length} exceeds the context of {model_name}. "
                f"Give at most {self.max_context_length}."
            )

    @cached_property
    def tokenizer(self) -> PreTrainedTokenizerBase | None:
        """None if the model has no tokenizer that loads."""
        try:
            return self.reader.tokenizer
        except InputError:
            return None

    @cached_property
    def vocabulary(self) -> Vocabulary:
        return Vocabulary(self.model.config, self.tokenizer)

    def validate_available(self, text: TextSpec) -> TextSpec:
        """Return `text`, or raise InputError if it is default text that can be neither sampled nor tokenized."""
        if not (text.file_tokens or self.model.can_sample or self.vocabulary.tokenizer):
            raise InputError(
                f"{self._model_name} is too large to sample {text.purpose} text from: that takes "
                f"{self.model.sampling_bytes / 1e9:.1f} GB, and {self.model.max_sampling_bytes / 1e9:.1f} GB "
                "can be spared. The packaged text needs a tokenizer, and the model has none that fits it. "
                f"Add its tokenizer files, or give {TEXT_FLAGS[text.purpose]} a file of input_ids."
            )
        return text

    def specify_calibration(self, *, uses_context_length: bool = True) -> TextSpec:
        """Specify the calibration text. With `uses_context_length` False, ignore --context-length."""
        context_length = self._options.context_length if uses_context_length else None
        return self._specify_text(
            "calibration", self._calibration_paths, self._options.calibration_tokens, context_length
        )

    def specify_evaluation(
        self,
        options: EvaluationTextOptions,
        min_token_count: int = 0,
        added_token_counts: tuple[int, ...] = (),
        half: Half | None = None,
    ) -> TextSpec:
        """Specify the evaluation text.

        Args:
            options: The files and the token count.
            min_token_count: The policy's minimum, which raises the default count.
            added_token_counts: The tokens that each --extend added.
            half: With --target-kl, the half of the files' text to select.

        Raises:
            InputError: A file is unusable or is given twice, or the default text is unavailable.
        """
        paths = cast(tuple[str, ...], options.eval_text)
        text = self._specify_text(
            "evaluation",
            paths,
            options.eval_tokens,
            self._options.context_length,
            min_token_count,
            added_token_counts,
            half,
        )
        digests = digest_distinct_texts([*paths, *self._calibration_paths])
        if text.reading:
            pairs = zip(assign_domain_names(paths), digests, strict=False)
            files = [{"name": name, "sha256": digest} for name, digest in pairs]
            text = replace(text, reading=text.reading | {"files": files})
        return self.validate_available(text)

    def _specify_text(
        self,
        purpose: Purpose,
        paths: Sequence[str],
        requested_count: int | None,
        context_length: int | None,
        min_token_count: int = 0,
        added_token_counts: tuple[int, ...] = (),
        half: Half | None = None,
    ) -> TextSpec:
        device_type = self.model.device.type
        is_explicit = requested_count is not None
        default_count = max(DEFAULT_TOKEN_COUNTS[purpose][device_type], min_token_count)
        token_count = default_count if requested_count is None else requested_count
        if token_count < (required_count := MIN_TOKEN_COUNTS[purpose] * max(len(paths), 1)):
            raise InputError(f"{token_count} tokens are too few for {purpose}. Ask for at least {required_count}.")

        if not paths:
            if not is_explicit and purpose == "evaluation":  # one long sequence, and as many tokens in short ones
                token_count = max(token_count, 2 * (context_length or 0))
            sample_length = min(
                max(token_count // MIN_SAMPLE_COUNT, MIN_SAMPLE_LENGTH),
                MAX_SAMPLE_LENGTHS[device_type],
                context_length or self.max_context_length,
            )
            return TextSpec(purpose, token_count, sample_length, None, is_explicit, context_length, added_token_counts)

        max_length = context_length or min(DEFAULT_CONTEXT_LENGTHS[purpose][device_type], self.max_context_length)
        settings: JsonObject = {  # receipts store these keys
            "token_count": token_count,
            "added_token_count": sum(added_token_counts),
            "is_default_count": not is_explicit,
            "is_required_count": min_token_count > 0,
            "context_length": max_length,
            "is_default_length": context_length is None,
            **({"half": half} if half else {}),
        }
        tokens, window_length = read_text_files(self.reader, purpose, paths, **settings)
        is_explicit = is_explicit or bool(added_token_counts)
        token_count = token_count + sum(added_token_counts) if is_explicit else tokens.token_count
        has_full_window = any(len(mask) == window_length and mask.all() for mask in tokens.masks)
        is_shortened = window_length < max_length and has_full_window
        return TextSpec(
            purpose,
            token_count,
            window_length,
            tokens,
            is_explicit,
            context_length,
            (),
            is_shortened,
            {"settings": settings},
        )
