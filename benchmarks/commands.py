"""Each command and its function, on a usual input and on one ten times as large, beside a peer or a lower bound.

Prints a Markdown table of CPU seconds, with torch and Numba on one thread.
"""

import argparse
import gzip
import io
import json
import os
import resource
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from contextlib import redirect_stderr, redirect_stdout
from functools import cached_property, partial
from pathlib import Path
from typing import NamedTuple

os.environ |= {"OMP_NUM_THREADS": "1", "NUMBA_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": "", "TQDM_DISABLE": "1"}

import duckdb
import numpy as np
import torch
from llama import build_config, write_random_checkpoint, write_random_model
from matmul import STATE_BITS
from safetensors.torch import load_file, save_file
from torch.nn.functional import kl_div
from transformers import AutoModelForCausalLM

# The commands import their pipelines lazily. Importing them here excludes that from the functions' times.
import tessera.flows.pipelines.estimates
import tessera.flows.pipelines.promote
import tessera.flows.pipelines.reattest
import tessera.flows.pipelines.screen
import tessera.transformers
from ledger import fill_ledger
from tessera.allocator.allocate import Allocator
from tessera.allocator.budget import build_bits_budget
from tessera.cli import main as cli
from tessera.contracts.runtime import SERVE_MODE_VARIABLE
from tessera.encoder.identity import compute_encoder_identity
from tessera.encoder.recipe import build_recipe
from tessera.encoder.sensitivity import Sensitivity
from tessera.encoder.statistics import HessianCollector
from tessera.flows.context import SAMPLING_DTYPES
from tessera.format.digests import digest_file
from tessera.format.rungs import Rung, get_family
from tessera.kernels.code import count_cells
from tessera.models.layerwise import LayerwiseModel
from tessera.models.loading import compute_logits, load_model
from tessera.models.sampling.default_text import TextLayout, sample_default_text
from tessera.models.sampling.scripts import Vocabulary
from tessera.models.source import SourceModel
from tessera.models.structure import build_inventory
from tessera.models.text.tokens import iterate_batches

# The key of llama.SIZES, and the counts of layers, ranks, receipts, and layers in `Inputs.shallow_model`.
SIZES = {"usual": ("135M", 30, 3, 1000, 1), "large": ("1.3B", 24, 4, 10_000, 6)}
EVIDENCE_PATH = Path(__file__).parents[1] / "contracts/evidence/h100.jsonl.gz"
CPU = torch.device("cpu")
QUICK_RECIPE = build_recipe("quick")
SEQUENCE_LENGTH = 256
SMALL_RUN_FLAGS = "--calibration-tokens 512 --eval-tokens 512 --engine torch"
EVALUATION_FLAGS = "--eval-tokens 2048 --engine torch"
MAX_REPETITIONS = 3
REPETITION_BUDGET_SECONDS = 4


class Command(NamedTuple):
    """The arguments of `tessera`, separated by spaces, and the TESSERA_HOME to run them in."""

    arguments: str
    home: Path


class Case(NamedTuple):
    """What one row times: Tessera's command or function, and the peer's function if there is a peer.

    `set_up` runs before each call of the subject, and is not timed.
    """

    subject: Command | Callable[[], object]
    peer: Callable[[], object] | None = None
    set_up: Callable[[], object] | None = None


class Promotion(NamedTuple):
    """The arguments of a finished `promote`, and the path of its checkpoint."""

    arguments: str
    checkpoint: str


class Inputs:
    """The inputs of one size. Each is written when it is first used.

    Args:
        directory: Receives all files.
        size: A key of SIZES.
        token_count: The length of the text for sampling, calibration and eval.
    """

    def __init__(self, directory, size, token_count):
        self.directory = directory
        self.output_path = directory / "out"  # removed after each timed call
        self.model_size, self.layer_count, self.rank_count, self.receipt_count, self.shallow_layer_count = SIZES[size]
        self.layer_vocabulary_size = build_config(self.model_size).vocab_size // self.layer_count
        self.tokens = torch.randint(self.layer_vocabulary_size, (token_count // SEQUENCE_LENGTH, SEQUENCE_LENGTH))
        self.text_path = directory / "text.jsonl"
        self.text_path.write_text("".join(json.dumps({"input_ids": ids}) + "\n" for ids in self.tokens.tolist()))

    @cached_property
    def model(self):
        """The directory of the whole model."""
        directory = self.directory / "model"
        write_random_model(build_config(self.model_size, self.layer_count, tie_word_embeddings=True), directory)
        return directory

    @cached_property
    def layer(self):
        """The directory of a model with one layer, and a proportionally smaller vocabulary."""
        directory = self.directory / "layer"
        write_random_model(build_config(self.model_size, 1, vocab_size=self.layer_vocabulary_size), directory)
        return directory

    @cached_property
    def shallow_model(self):
        """The directory of a model with a few layers of the usual shapes, for the rows that need several encodes."""
        directory = self.directory / "shallow"
        config = build_config("135M", self.shallow_layer_count, vocab_size=self.layer_vocabulary_size)
        write_random_model(config, directory)
        return directory

    def get_checkpoint(self, rung="fp8@4", recipe="default", source=None):
        """Return the directory of a random checkpoint at `rung` under `recipe`. `source` defaults to `self.model`."""
        source = source or self.model
        directory = self.directory / f"{source.name}-{rung}-{recipe}"
        if not directory.exists():
            write_random_checkpoint(source, Rung.parse_stored(rung, recipe), directory)
        return directory

    @cached_property
    def ledger(self):
        """A ledger with copies of the packaged evidence. Its export is at the home's path plus `.gz`."""
        packaged = tessera.Ledger(self.directory / "packaged")
        packaged.merge(EVIDENCE_PATH)
        ledger = tessera.Ledger(self.directory / "home")
        fill_ledger(ledger, packaged, self.receipt_count)
        ledger.rebuild()
        ledger.export(self.directory / "home.gz")
        return ledger

    @cached_property
    def promotion(self):
        """A promotion of a tiny model in `self.ledger`, whose checkpoint has been released as `prod`."""
        write_random_model(build_config("tiny", 1), self.directory / "tiny")
        arguments = f"promote {self.directory / 'tiny'} --rung fp8@3 {SMALL_RUN_FLAGS}"
        checkpoint = json.loads(run_in_subprocess(f"{arguments} --json", self.ledger.home))["checkpoint"]
        tessera.release(checkpoint, alias="prod", engine="torch", home=self.ledger.home)
        return Promotion(arguments, checkpoint)


def run_python(*arguments):
    """Run Python with `arguments`, and return its output. A verdict other than pass is not an error."""
    process = subprocess.run([sys.executable, *arguments], capture_output=True, text=True)
    assert process.returncode == 0 or '"verdict"' in process.stdout, process.stderr
    return process.stdout


def run_in_subprocess(arguments, home):
    os.environ["TESSERA_HOME"] = str(home)
    return run_python("-m", "tessera", *arguments.split())


def run_in_process(arguments, home):
    os.environ["TESSERA_HOME"] = str(home)
    with redirect_stdout(io.StringIO()), redirect_stderr(stderr := io.StringIO()):
        assert cli.main(arguments.split()) == 0, stderr.getvalue()


def get_cpu_seconds():
    """Return the user and system time of this process and of its finished children."""
    usages = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return sum(usage.ru_utime + usage.ru_stime for usage in usages)


def measure_cpu_seconds(function, output_path, set_up=None):
    """Return the minimum CPU time of repeated calls of `function`, removing `output_path` after each."""
    durations: list[float] = []
    while len(durations) < MAX_REPETITIONS and sum(durations) < REPETITION_BUDGET_SECONDS:
        if set_up:
            set_up()
        start_seconds = get_cpu_seconds()
        function()
        durations.append(get_cpu_seconds() - start_seconds)
        if output_path.is_dir():
            shutil.rmtree(output_path)
        else:
            output_path.unlink(missing_ok=True)
    return min(durations)


# Peers. Each takes the directory that Tessera's command reads, and the inputs.


def hash_files(directory, _):
    return [digest_file(path) for path in directory.iterdir()]


def compress_files(directory, _):
    gzip.compress(b"".join(path.read_bytes() for path in directory.iterdir()), 6)


def copy_tensors(directory, inputs):
    inputs.output_path.mkdir()
    for path in directory.glob("*.safetensors"):
        save_file(load_file(path), inputs.output_path / path.name)


def copy_source_tensors(_, inputs):
    copy_tensors(inputs.model, inputs)


def read_receipts(directory, _):
    read_json_lines(directory / "*.json")


def read_json_lines(pattern):
    """Load the files that match the glob `pattern` into a DuckDB table."""
    with duckdb.connect(config={"threads": 1}) as connection:
        connection.sql(f"CREATE TABLE rows AS FROM read_json_objects('{pattern}', format = 'newline_delimited')")


@torch.inference_mode()
def compute_first_token(directory):
    """Load the model in `directory` with Transformers, and run it on one token."""
    AutoModelForCausalLM.from_pretrained(directory)(torch.zeros(1, 1, dtype=torch.long))


# Each function below writes the inputs that its row needs, and returns the row's Case.


def prepare_startup(inputs):
    return Case(Command("--help", inputs.output_path), partial(run_python, "-c", ""))


def prepare_sampling(inputs):
    model = load_model(inputs.layer, CPU, SAMPLING_DTYPES["cpu"])
    layout = TextLayout(inputs.tokens.numel(), SEQUENCE_LENGTH)
    prompts = inputs.tokens[:, :1]
    options = {"max_new_tokens": SEQUENCE_LENGTH - 1, "do_sample": True, "top_k": 0}
    return Case(
        partial(sample_default_text, model, Vocabulary(model.config, None), layout, 0, lambda _: None),
        partial(model.generate, prompts, attention_mask=torch.ones_like(prompts), **options),
    )


def prepare_calibration(inputs):
    source = SourceModel(str(inputs.layer))
    inventory = build_inventory(source)
    model = load_model(inputs.layer, CPU).requires_grad_()
    batches = list(iterate_batches(list(inputs.tokens), CPU))
    collector = HessianCollector(
        LayerwiseModel(source, CPU), inventory, inventory.layer_matrix_names, batches, QUICK_RECIPE.stripe_cells
    )
    return Case(
        lambda: list(collector.collect_factors(inputs.output_path, lambda _: None)),
        lambda: [model(tokens, labels=tokens).loss.backward() for tokens in inputs.tokens.split(2)],
    )


def prepare_allocation(inputs):
    inventory = build_inventory(SourceModel(str(inputs.model)))
    families = [get_family("fp8")]
    generator = np.random.default_rng(0)
    sensitivities = {}
    for name in inventory.layer_matrix_names:
        matrix = inventory.matrices[name]
        cell_shape = count_cells(matrix.rows), count_cells(matrix.columns)
        sensitivities[name] = Sensitivity(generator.lognormal(size=cell_shape), 1)
    budget = build_bits_budget(inventory, list(sensitivities), families, 4)
    return Case(lambda: Allocator(inventory, sensitivities, families, STATE_BITS).allocate(budget))


def prepare_evaluation(inputs, is_external=False):
    """Evaluate a checkpoint of one layer. If `is_external`, it is first decoded to an ordinary BF16 model."""

    @torch.inference_mode()
    def evaluate_with_torch():
        models = [load_model(inputs.layer, CPU) for _ in range(2)]
        for tokens in inputs.tokens.split(2):
            log_probabilities = (compute_logits(model, tokens).log_softmax(-1) for model in models)
            kl_div(*log_probabilities, reduction="sum", log_target=True)

    checkpoint = inputs.get_checkpoint(source=inputs.layer)
    if is_external:
        checkpoint = tessera.decode(checkpoint, out=inputs.directory / "decoded")["checkpoint"]
    text_flags = f"--eval-text {inputs.text_path} --eval-tokens {inputs.tokens.numel()}"
    arguments = f"eval {checkpoint} --teacher {inputs.layer} {text_flags} --engine torch"
    return Case(Command(arguments, inputs.output_path), evaluate_with_torch)


def prepare_budget_command(name, inputs):
    """Run `plan` or `encode`, by `name`, on one layer."""
    text_flags = f"--calibration {inputs.text_path} --calibration-tokens 1024"
    arguments = f"{name} {inputs.layer} --bits 4 {text_flags} --out {inputs.output_path}/result"
    return Case(Command(arguments, inputs.output_path))


def prepare_screening(inputs):
    arguments = f"screen {inputs.layer} --rungs fp8@4 --calibration-tokens 1024 --eval-tokens 512"
    return Case(Command(arguments, inputs.output_path))


def prepare_gate(inputs):
    plan_path = inputs.directory / "plan.json"
    plan_path.write_text(json.dumps({"default": "fp8@4", "units": {"*.v_proj": "fp8@5"}}))
    return Case(Command(f"gate {plan_path} --model {inputs.layer} {SMALL_RUN_FLAGS} --json", inputs.output_path))


def prepare_target_search(inputs):
    """Run `promote` with a KL that random weights reach, beside a promotion of one given size."""
    arguments = f"promote {inputs.shallow_model} --family bf16 {SMALL_RUN_FLAGS} --json"
    peer = partial(run_in_subprocess, f"{arguments} --bits 4", inputs.output_path)
    return Case(Command(f"{arguments} --target-kl 0.003", inputs.output_path), peer)


def prepare_reattestation(inputs):
    """Run `reattest` in a home that has only pulled the release, beside `eval` of the same checkpoint.

    Both serve in another mode than the recorded one, so that no recorded stage is reused.
    """
    home = inputs.directory / "publisher"
    publication = inputs.directory / "publication"
    promotion = f"promote {inputs.shallow_model} --rung fp8@3 --calibration-tokens 512 {EVALUATION_FLAGS} --json"
    checkpoint = json.loads(run_in_subprocess(promotion, home))["checkpoint"]
    tessera.release(checkpoint, alias="prod", engine="torch", home=home)
    evaluation = f"eval {checkpoint} --teacher {inputs.shallow_model} --mode resident {EVALUATION_FLAGS}"
    tessera.publish("prod", publication, home=home)
    return Case(
        Command(f"reattest prod --model {inputs.shallow_model} --mode resident", inputs.output_path),
        partial(run_in_process, evaluation, inputs.output_path),
        partial(tessera.pull, publication, alias="prod", allow_unsigned=True, home=inputs.output_path),
    )


def prepare_result_files(inputs):
    """Repeat a cached `eval` with `--summary` and `--junit`, beside the same call without them."""
    home = inputs.directory / "evaluated"
    checkpoint = inputs.get_checkpoint(source=inputs.shallow_model)
    arguments = f"eval {checkpoint} --teacher {inputs.shallow_model} {EVALUATION_FLAGS}"
    run_in_process(arguments, home)
    flags = f"--summary {inputs.output_path}/summary.md --junit {inputs.output_path}/junit.xml"
    return Case(
        Command(f"{arguments} {flags}", home), partial(run_in_process, arguments, home), inputs.output_path.mkdir
    )


def prepare_sweep(inputs):
    campaign_path = inputs.directory / "campaign.toml"
    campaign_path.write_text(f"models = ['{inputs.model}']\nbudgets = [3, 4]")
    return Case(Command(f"sweep {campaign_path} --dry-run", inputs.output_path))


def prepare_file_command(template, peer, inputs, **checkpoint_options):
    """`template` may use {checkpoint}, {ranks} and {out}. `checkpoint_options` go to `Inputs.get_checkpoint`."""
    checkpoint = inputs.get_checkpoint(**checkpoint_options)
    arguments = template.format(checkpoint=checkpoint, ranks=inputs.rank_count, out=inputs.output_path)
    return Case(Command(arguments, inputs.output_path), partial(peer, checkpoint, inputs))


def prepare_ledger_command(template, peer, inputs):
    """`template` may use {out}. `peer` is given the directory of receipts."""
    command = Command(template.format(out=inputs.output_path), inputs.ledger.home)
    return Case(command, partial(peer, inputs.ledger.store.directory, inputs))


def prepare_release_command(template, inputs):
    """`template` may use {checkpoint}, which is the released one."""
    return Case(Command(template.format(checkpoint=inputs.promotion.checkpoint), inputs.ledger.home))


def prepare_repeated_promotion(inputs):
    return Case(Command(inputs.promotion.arguments, inputs.ledger.home))


def prepare_import_bound_command(template, inputs):
    """`template` may use {inputs}. The peer only imports Transformers."""
    command = Command(template.format(inputs=inputs), inputs.output_path)
    return Case(command, partial(run_python, "-c", "from transformers import LlamaForCausalLM"))


def prepare_loading(mode, inputs):
    checkpoint = inputs.get_checkpoint()

    def load_checkpoint():
        os.environ[SERVE_MODE_VARIABLE] = mode
        compute_first_token(checkpoint)

    return Case(load_checkpoint, partial(hash_files, checkpoint, inputs))


def prepare_export(inputs):
    return Case(
        partial(write_random_checkpoint, inputs.model, Rung.parse("fp8@4"), inputs.output_path),
        partial(copy_tensors, inputs.get_checkpoint(), inputs),
    )


def prepare_ledger_import(inputs):
    export_path = f"{inputs.ledger.home}.gz"
    return Case(Command(f"ledger import {export_path}", inputs.output_path), partial(read_json_lines, export_path))


IMPORT_PEER = "Importing Transformers"
SOURCE_COPY_PEER = "Copy of the source"
DUCKDB_PEER = "DuckDB reading the receipts"
# By row name: the peer's name, and a function from Inputs to a Case.
ROWS: dict[str, tuple[str, Callable[[Inputs], Case]]] = {
    "start-up": ("Starting Python", prepare_startup),
    "doctor": (IMPORT_PEER, partial(prepare_import_bound_command, "doctor")),
    "price": (IMPORT_PEER, partial(prepare_import_bound_command, "price {inputs.model} --rung fp8@4")),
    "sampling": ("`generate`", prepare_sampling),
    "calibration": ("Forward and backward", prepare_calibration),
    "allocation": ("", prepare_allocation),
    "plan": ("", partial(prepare_budget_command, "plan")),
    "encode": ("", partial(prepare_budget_command, "encode")),
    "eval": ("Two models and `kl_div`", prepare_evaluation),
    "eval external": ("Two models and `kl_div`", partial(prepare_evaluation, is_external=True)),
    "summary and JUnit": ("`tessera.eval` without them", prepare_result_files),
    "screen": ("", prepare_screening),
    "gate": ("", prepare_gate),
    "target KL": ("`promote --bits 4`", prepare_target_search),
    "reattest": ("`tessera.eval`", prepare_reattestation),
    "sweep dry run": ("", prepare_sweep),
    "export": ("Copy", prepare_export),
    "verify": ("SHA-256", partial(prepare_file_command, "verify {checkpoint}", hash_files)),
    "inspect": ("SHA-256", partial(prepare_file_command, "inspect {checkpoint}", hash_files)),
    "truncate": (
        "Copy",
        partial(prepare_file_command, "truncate {checkpoint} --bits 3 --out {out}", copy_tensors, rung="bf16@4[3,4]"),
    ),
    "shard": ("Copy", partial(prepare_file_command, "shard {checkpoint} --ranks {ranks} --out {out}", copy_tensors)),
    "decode": (SOURCE_COPY_PEER, partial(prepare_file_command, "decode {checkpoint} --out {out}", copy_source_tensors)),
    "expand": (
        SOURCE_COPY_PEER,
        partial(prepare_file_command, "expand {checkpoint} --out {out}", copy_source_tensors, recipe="plain"),
    ),
    "load streamed": ("SHA-256", partial(prepare_loading, "streamed")),
    "load resident": ("SHA-256", partial(prepare_loading, "resident")),
    "ledger import": ("DuckDB reading the export", prepare_ledger_import),
    "ledger export": ("gzip", partial(prepare_ledger_command, "ledger export --out {out}", compress_files)),
    "ledger verify": ("SHA-256", partial(prepare_ledger_command, "ledger verify", hash_files)),
    "ledger rungs": (DUCKDB_PEER, partial(prepare_ledger_command, "ledger rungs", read_receipts)),
    "ledger why": (DUCKDB_PEER, partial(prepare_ledger_command, "ledger why", read_receipts)),
    "contract show": (DUCKDB_PEER, partial(prepare_ledger_command, "contract show", read_receipts)),
    "report": (DUCKDB_PEER, partial(prepare_ledger_command, "report --out {out}", read_receipts)),
    "promote again": ("", prepare_repeated_promotion),
    "status": ("", partial(prepare_release_command, "status")),
    "admit": ("", partial(prepare_release_command, "admit {checkpoint} --engine torch")),
    "release": ("", partial(prepare_release_command, "release {checkpoint} --alias prod --engine torch")),
    "resolve": ("", partial(prepare_release_command, "resolve prod")),
    "revoke": ("", partial(prepare_release_command, "revoke bf16@9 --why timing")),
    "gc": ("", partial(prepare_release_command, "gc --dry-run")),
}
# The first has no function, and the others would leave Prefect's server running in this process.
SUBPROCESS_ONLY_ROWS = "start-up", "gate", "target KL", "promote again"


def measure_row(name, inputs):
    """Return the table's cells for the row `name` on `inputs`: the command's, the function's and the peer's time."""
    _, prepare_case = ROWS[name]
    subject, peer, set_up = prepare_case(inputs)
    if isinstance(subject, Command):
        function = None if name in SUBPROCESS_ONLY_ROWS else partial(run_in_process, *subject)
        calls = [(partial(run_in_subprocess, *subject), set_up), (function, set_up), (peer, None)]
    else:
        calls = [(None, None), (subject, set_up), (peer, None)]
    return [f"{measure_cpu_seconds(call, inputs.output_path, before):.2f}" if call else "" for call, before in calls]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"default: {', '.join(ROWS)}")
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=list(SIZES))
    parser.add_argument("--tokens", type=int, default=8192, help="for sampling, calibration and eval")
    options = parser.parse_args()
    tessera.doctor()  # this call and the next fill Numba's cache
    compute_encoder_identity(QUICK_RECIPE, CPU)
    columns = [f"{size.capitalize()}: {part}" for size in options.sizes for part in ("command", "function", "peer")]
    print("| |", " | ".join(columns), "| Peer |\n" + "|---" * (len(columns) + 2) + "|")
    with tempfile.TemporaryDirectory() as scratch:
        all_inputs = [Inputs(Path(tempfile.mkdtemp(dir=scratch)), size, options.tokens) for size in options.sizes]
        for name in options.rows or ROWS:
            peer_name, _ = ROWS[name]
            cells = [cell for inputs in all_inputs for cell in measure_row(name, inputs)]
            print("|", " | ".join([name, *cells, peer_name]), "|", flush=True)
