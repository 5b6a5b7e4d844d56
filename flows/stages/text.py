"""The stages that store a calibration or evaluation text as tokens."""

from dataclasses import dataclass

import torch
from torch import Tensor

from tessera.errors import InputError
from tessera.flows.cache.directories import get_stage_directory, has_intact_files
from tessera.flows.cache.run import Annotations, Run
from tessera.flows.cache.stage import Stage, StageResult, Workspace
from tessera.flows.context import ModelContext
from tessera.flows.datasets import Datasets, Purpose, TextSpec
from tessera.flows.type_aliases import JsonObject
from tessera.format.digests import digest_json
from tessera.gates.results import Record
from tessera.ledger.ledger import Ledger
from tessera.ledger.sql.index import format_sql_literal
from tessera.models.sampling.default_text import TextLayout, plan_layout, read_packaged_text, sample_default_text
from tessera.models.sampling.scripts import Vocabulary
from tessera.models.text.tokens import OVERLAP_NGRAM_LENGTH, Tokens, compute_overlap, iterate_batches

SAMPLING_SEEDS = {"calibration": 1, "evaluation": 2}
DEFAULT_LONG_LENGTHS = {"cpu": None, "cuda": 8192}
MAX_CALIBRATION_LENGTH = 8192  # of default text. One sequence's activations in one layer must fit in memory
MAX_OVERLAP = 0.02  # unrelated texts share some boilerplate, such as licences and system prompts
TOKENS_FILENAME = "tokens.safetensors"


class TextOutput(Record):
    """`text` is the digest of the tokens, and `sampled` says whether a model generated them.

    Receipts of release 0.1.0 lack the optional fields.
    """

    text: str
    sampled: bool
    tokens: int
    sequences: int
    domains_digest: str | None = None
    context_length: int | None = None


type TextResult = StageResult[TextOutput]


def _save_tokens(tokens: Tokens, is_sampled: bool, workspace: Workspace) -> TextOutput:
    tokens.save(workspace.directory / TOKENS_FILENAME)
    return TextOutput(
        text=tokens.compute_digest(),
        domains_digest=digest_json(tokens.domains),
        sampled=is_sampled,
        tokens=tokens.token_count,
        sequences=len(tokens.sequences),
        context_length=tokens.context_length,
    )


@dataclass(frozen=True)
class StoreText(Stage[TextOutput]):
    """Store tokens that are already in memory."""

    kind = "text"
    output_type = TextOutput

    tokens: Tokens
    is_sampled: bool

    def describe_inputs(self) -> JsonObject:
        inputs = {"text": self.tokens.compute_digest(), "domains_digest": digest_json(self.tokens.domains)}
        return inputs if self.is_sampled else inputs | {"contexts": self.tokens.contexts_digest}

    def execute(self, workspace: Workspace) -> TextOutput:
        return _save_tokens(self.tokens, self.is_sampled, workspace)


@dataclass(frozen=True)
class SampleText(Stage[TextOutput]):
    """Sample the default text from the source model."""

    kind = "text"
    output_type = TextOutput

    model: ModelContext
    vocabulary: Vocabulary
    layout: TextLayout
    seed: int

    def describe_inputs(self) -> JsonObject:
        sampling = {"seed": self.seed, "vocabulary": self.vocabulary.compute_digest(), **self.layout.to_dict()}
        return sampling | self.model.cache_identity

    def execute(self, workspace: Workspace) -> TextOutput:
        with self.model.layerwise_model.offload_vocabulary_modules():
            tokens = sample_default_text(
                self.model.load_whole_model(), self.vocabulary, self.layout, self.seed, workspace.report_progress
            )
        return _save_tokens(tokens, True, workspace)


def plan_text_layout(datasets: Datasets, spec: TextSpec, token_count: int) -> TextLayout:
    """Return the sequence lengths for `token_count` tokens of the default text `spec`, on the model of `datasets`."""
    default_length = DEFAULT_LONG_LENGTHS[datasets.model.device.type] or spec.window_length
    long_length = spec.context_length or min(default_length, datasets.max_context_length)
    if spec.purpose == "calibration":
        long_length = min(long_length, MAX_CALIBRATION_LENGTH)
    return plan_layout(spec.purpose, token_count, spec.window_length, long_length, spec.context_length is not None)


def _store_default_text(run: Run, datasets: Datasets, spec: TextSpec) -> TextResult:
    token_counts = [spec.token_count, *spec.added_token_counts]
    if not datasets.model.can_sample:
        layout = plan_text_layout(datasets, spec, sum(token_counts))
        tokens = read_packaged_text(datasets.vocabulary, layout, spec.purpose)
        return run.run_stage(StoreText(tokens, is_sampled=True), f"read packaged {spec.purpose} text")
    samples = []
    for seed, token_count in enumerate(token_counts, SAMPLING_SEEDS[spec.purpose]):
        stage = SampleText(datasets.model, datasets.vocabulary, plan_text_layout(datasets, spec, token_count), seed)
        samples.append(run.run_stage(stage, f"sample {spec.purpose} text"))
    if len(samples) == 1:
        return samples[0]
    tokens = Tokens.concatenate([load_tokens(sample) for sample in samples])
    return run.run_stage(StoreText(tokens, is_sampled=True), "join the samples")


def store_text(run: Run, stage: StoreText, purpose: Purpose, reading: JsonObject | None) -> TextResult:
    """Run `stage` for the text of `purpose`. A new receipt records `reading`, which `TextSpec` describes."""
    annotations = Annotations({"reading": reading} if reading else {})
    return run.run_stage(stage, f"read {purpose} text", annotations=annotations)


def prepare_text(run: Run, datasets: Datasets, spec: TextSpec) -> TextResult:
    """Sample or store the text that `spec` describes, and warn if it is shorter than the user requested."""
    if spec.file_tokens:
        reading = spec.reading if spec.purpose == "evaluation" else None
        text = store_text(run, StoreText(spec.file_tokens, is_sampled=False), spec.purpose, reading)
    else:
        text = _store_default_text(run, datasets, spec)
    if spec.is_count_explicit and text.output.tokens < spec.token_count:
        run.progress.warn(
            f"The {spec.purpose} text has only {text.output.tokens:,} of the {spec.token_count:,} tokens asked for."
        )
    if spec.purpose == "evaluation" and spec.is_shortened:
        run.progress.warn(
            f"Evaluation documents were cut into sequences of {spec.window_length:,} tokens, to get enough sequences "
            "for an interval. For longer ones, give more tokens or --context-length."
        )
    return text


def load_tokens(text: TextResult) -> Tokens:
    """Read the tokens that the stage `text` stored."""
    return Tokens.load(text.directory / TOKENS_FILENAME)


def load_token_batches(text: TextResult, device: torch.device) -> list[Tensor]:
    """Read `text` onto `device` as padded batches, int64 [sequence_count, length] each."""
    return [tokens for tokens, _ in iterate_batches(load_tokens(text).sequences, device)]


def find_cached_text(ledger: Ledger, digest: str) -> TextResult | None:
    """Return the text with this `digest` if an earlier run stored it in the ledger's home, and it is still intact."""
    query = f"SELECT key FROM indexed WHERE kind = 'text' AND (brief ->> 'text') = {format_sql_literal(digest)}"
    for row in ledger.sql(query):
        if (receipt := ledger.find_stage_receipt(row["key"])) and has_intact_files(ledger.home, receipt):
            return StageResult(receipt, get_stage_directory(ledger.home, receipt.key), TextOutput)
    return None


def validate_no_overlap(evaluation: TextResult, calibration: TextResult) -> None:
    """Raise InputError if more than MAX_OVERLAP of the n-grams of `evaluation` occur in `calibration`."""
    if evaluation.output.sampled and calibration.output.sampled:
        return  # samples with different seeds are independent, even if the model repeats itself
    overlap = compute_overlap(load_tokens(evaluation).contexts, load_tokens(calibration).contexts)
    if overlap > MAX_OVERLAP:
        raise InputError(
            f"The evaluation text overlaps the calibration text: {overlap:.0%} of its {OVERLAP_NGRAM_LENGTH}-grams "
            "occur there. Give text that calibration never saw."
        )
