"""The stages that run the source model: as the teacher, and with round-to-nearest weights as a baseline."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor, nn

from tessera.contracts.scope import ServingScope
from tessera.flows.cache.run import Run
from tessera.flows.cache.stage import Stage, StageResult, Workspace
from tessera.flows.context import ModelContext
from tessera.flows.datasets import Datasets
from tessera.flows.stages.text import TextResult, load_token_batches, load_tokens
from tessera.flows.type_aliases import JsonObject, ProgressCallback
from tessera.format.digests import digest_json
from tessera.format.rungs import Family
from tessera.gates.baselines import RtnQuantizer, quantize_unrotated_inputs
from tessera.gates.divergence import BatchLogits, compute_kl_metrics
from tessera.gates.results import ExactEvaluation, Record
from tessera.kernels.code import Grid
from tessera.models.layerwise import LayerwiseModel
from tessera.models.sampling.sampler import generate_greedy
from tessera.models.structure import get_weight_matrix

HIDDEN_STATES_FILENAME = "hidden.safetensors"
SAMPLE_PROMPT = "The best way to learn a language is"
SAMPLE_TOKEN_COUNT = 24


@dataclass(frozen=True)
class LazyLogits:
    """Applies the head only to the positions that are indexed, because a long sequence's logits take gigabytes.

    Attributes:
        tokens: int64 [sequence_count, length].
        hidden_states: Their final hidden states, [sequence_count, length, ..., width].
    """

    model: LayerwiseModel
    tokens: Tensor
    hidden_states: Tensor

    def __getitem__(self, index: tuple[Tensor, Tensor]) -> Tensor:
        # Each position is a sequence of its own, so no chunk exceeds the model's context length.
        return self.model.compute_logits(self.tokens[index][:, None], self.hidden_states[index][:, None])[:, 0]


class Generation(Record):
    """The source's greedy continuation of a prompt, as token ids. A report shows the student's beside it."""

    prompt: list[int]
    source: list[int]


class TeacherOutput(Record):
    tokens: int
    generation: Generation | None


@dataclass(frozen=True)
class ComputeTeacherStates(Stage[TeacherOutput]):
    """Store the source's final hidden states, from which one product with the head gives its logits."""

    kind = "teach"
    output_type = TeacherOutput

    model: ModelContext
    text: TextResult
    prompt: list[int] | None
    generated_token_count: int

    def describe_inputs(self) -> JsonObject:
        return {"text": self.text.output.text, **self.model.cache_identity}

    def execute(self, workspace: Workspace) -> TeacherOutput:
        model = self.model.layerwise_model
        hidden_states = model.compute_final_hidden_states(
            load_token_batches(self.text, self.model.device),
            workspace.scratch_directory,
            lambda *_: workspace.report_progress(1 / len(model.layer_names)),
        )
        tensors = {str(batch_index): states.cpu().contiguous() for batch_index, states in enumerate(hidden_states)}
        save_file(tensors, workspace.directory / HIDDEN_STATES_FILENAME)
        generation = None
        if self.prompt is not None:
            continuation = generate_greedy(self.model.load_whole_model(), self.prompt, self.generated_token_count)
            generation = Generation(prompt=self.prompt, source=continuation)
        return TeacherOutput(tokens=self.text.output.tokens, generation=generation)


@dataclass(frozen=True)
class Teacher:
    """The source model's predictions on the evaluation text."""

    model: ModelContext
    text: TextResult
    states: StageResult[TeacherOutput]

    def iterate_logits(self) -> Iterator[LazyLogits]:
        """Yield the logits of each batch of the text."""
        device = self.model.device
        with safe_open(self.states.directory / HIDDEN_STATES_FILENAME, "pt", device.type) as file:
            for batch_index, tokens in enumerate(load_token_batches(self.text, device)):
                yield LazyLogits(self.model.layerwise_model, tokens, file.get_tensor(str(batch_index)))

    def evaluate_student(self, logits: Iterable[BatchLogits], report_progress: ProgressCallback) -> ExactEvaluation:
        """Compare a student's `logits`, one item for each batch of the text, with the teacher's."""
        pairs = zip(self.iterate_logits(), logits, strict=True)
        return compute_kl_metrics(pairs, load_tokens(self.text), self.model.device, report_progress)

    def describe_inputs(self) -> JsonObject:
        """Return its part of a receipt's inputs."""
        text = self.text.output
        return {"teacher": self.model.source.digest, "text": text.text, "domains_digest": text.domains_digest}


def prepare_teacher(run: Run, datasets: Datasets, text: TextResult) -> Teacher:
    """Run the `ComputeTeacherStates` stage on `text`, for the model of `datasets`."""
    model = datasets.model
    tokenizer = datasets.tokenizer
    max_length = datasets.max_context_length // 2
    prompt = tokenizer.encode(SAMPLE_PROMPT)[:max_length] if tokenizer is not None and model.can_sample else None
    stage = ComputeTeacherStates(model, text, prompt, min(SAMPLE_TOKEN_COUNT, max_length))
    return Teacher(model, text, run.run_stage(stage, "run the source", [text]))


def iterate_baseline_logits(
    teacher: Teacher,
    unit_names: Sequence[str],
    quantize_weight: Callable[[str, Tensor], Tensor],
    grid: Grid,
    scratch_directory: Path,
) -> Iterator[LazyLogits]:
    """Yield the logits of the source model with simulated quantization, for each batch of the teacher's text.

    Args:
        teacher: Provides the model and the text.
        unit_names: The matrices to quantize.
        quantize_weight: Maps a matrix's name and weights to its dequantized weights.
        grid: The format that the inputs of those matrices are quantized to.
        scratch_directory: For activations that do not fit in memory.
    """
    context = teacher.model
    vocabulary_modules = [name for name in unit_names if not context.inventory.matrices[name].is_in_layers]
    # The teacher needs its head unmodified, so quantizing the head or the embedding takes a second instance.
    model = LayerwiseModel(context.source, context.device) if vocabulary_modules else context.layerwise_model

    def quantize_module(name: str, module: nn.Module) -> None:
        weight = get_weight_matrix(module)
        weight.copy_(quantize_weight(name, weight))
        if not isinstance(module, nn.Embedding):
            module.register_forward_pre_hook(lambda _, inputs: quantize_unrotated_inputs(inputs[0], grid))

    def quantize_layer(layer_index: int, layer: nn.Module) -> None:
        for name, relative_name in model.select_layer_modules(layer_index, unit_names).items():
            quantize_module(name, layer.get_submodule(relative_name))

    for name in vocabulary_modules:
        quantize_module(name, model.model.get_submodule(name))
    batches = load_token_batches(teacher.text, context.device)
    hidden_states = model.compute_final_hidden_states(batches, scratch_directory, quantize_layer)
    return map(partial(LazyLogits, model), batches, hidden_states)


class RtnEvaluation(ExactEvaluation):
    """`encoded_bytes` is the size of the quantized matrices."""

    encoded_bytes: int


@dataclass(frozen=True)
class EvaluateRtn(Stage[RtnEvaluation]):
    """Measure the KL of round-to-nearest weights, with the activation format of `family`."""

    kind = "evaluate"
    output_type = RtnEvaluation

    teacher: Teacher
    unit_names: list[str]
    quantizer: RtnQuantizer
    family: Family
    scope: ServingScope

    def describe_inputs(self) -> JsonObject:
        units_digest = digest_json(sorted(self.unit_names))
        baseline = {"rounding": str(self.quantizer), "family": self.family.name, "units": units_digest}
        return baseline | self.teacher.describe_inputs() | self.scope.to_dict()

    def execute(self, workspace: Workspace) -> RtnEvaluation:
        logits = iterate_baseline_logits(
            self.teacher,
            self.unit_names,
            lambda _, weight: self.quantizer.round_to_nearest(weight),
            self.family.grid,
            workspace.scratch_directory,
        )
        evaluation = self.teacher.evaluate_student(logits, workspace.report_progress)
        matrices = [self.teacher.model.inventory.matrices[name] for name in self.unit_names]
        return RtnEvaluation(encoded_bytes=self.quantizer.count_bytes(matrices), **evaluation.to_dict())
