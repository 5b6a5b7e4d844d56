"""A recorded verdict's inputs, and where this machine has them: the source model, the text and the baselines."""

from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from pydantic import ValidationError

from tessera.checkpoint.reader import Checkpoint
from tessera.errors import FormatError, InputError
from tessera.flows.cache.directories import get_stage_directory, has_intact_files
from tessera.flows.cache.stage import StageResult
from tessera.flows.datasets import Datasets
from tessera.flows.options.groups import EvaluationTextOptions
from tessera.flows.releases.publication.index import format_default_text_name
from tessera.flows.stages.text import TOKENS_FILENAME, find_cached_text, load_tokens
from tessera.flows.text_files import assign_domain_names, digest_text, read_text_files
from tessera.flows.type_aliases import JsonObject
from tessera.format.digests import digest_file
from tessera.gates.policy import Policy
from tessera.gates.results import ExactEvaluation
from tessera.ledger import Ledger
from tessera.ledger.digests import find_checkpoint_directory
from tessera.ledger.storage.receipts import Receipt
from tessera.models.text.tokens import Tokens

type Baseline = Checkpoint | StageResult[ExactEvaluation]


@dataclass(frozen=True)
class RecordedEvaluation:
    """A verdict and what it was computed from.

    Attributes:
        chain: The verdict's ancestors, by id.
        run_inputs: The options of its run. Empty if it came from another home, since a run's options contain paths.
    """

    ledger: Ledger
    verdict: Receipt
    chain: dict[str, Receipt]
    run_inputs: JsonObject

    @classmethod
    def read(cls, ledger: Ledger, verdict: Receipt) -> "RecordedEvaluation":
        """Read the receipts of `verdict` from `ledger`."""
        chain = {receipt.id: receipt for receipt in ledger.store.read_with_ancestors([verdict.id])}
        has_run = verdict.run is not None and ledger.store.get_path(verdict.run).exists()
        return cls(ledger, verdict, chain, ledger.store.read(str(verdict.run)).inputs if has_run else {})

    @property
    def policy(self) -> Policy:
        try:
            return Policy(**self.verdict.inputs["policy"])
        except TypeError as error:
            raise InputError(f"The recorded policy has an unknown setting ({error}). Upgrade Tessera.") from error

    @property
    def text(self) -> Receipt:
        """The receipt of the evaluation text: a parent of the stage that ran the source on it."""
        (evaluation_id, *_) = self.verdict.inputs["evaluations"]
        teacher = next(filter(lambda receipt: receipt.kind == "teach", self._list_parents(evaluation_id)))
        return self._list_parents(teacher.id)[0]

    def _list_parents(self, receipt_id: str) -> list[Receipt]:
        return [self.chain[parent_id] for parent_id in self.chain[receipt_id].parents]

    def locate_model(self) -> str:
        """Return the source model's directory or hub name, or raise InputError if the user must give it."""
        if Path(path := self.run_inputs.get("model", "")).is_absolute() and Path(path).is_dir():
            return str(path)
        name = self.verdict.result["model"].partition("@")[0]
        revisions = [
            receipt.inputs["revision"]
            for receipt in self.chain.values()
            if receipt.kind == "verify" and "revision" in receipt.inputs and receipt.result.get("model")
        ]
        if "/" in name or (revisions and name != revisions[0]):  # otherwise it is a directory's name
            return f"{name}@{revisions[0]}" if revisions else str(self.verdict.result["model"])
        digest = self.verdict.inputs["scope"]["model"]
        raise InputError(f"The source model {name} (digest {digest[:12]}) was not found. Give it as --model.")

    def find_stored_tokens(self, release_directory: Path) -> Tokens | None:
        """Return the evaluation text from the home's cache or from `release_directory`, if either has it."""
        text = self.text
        if has_intact_files(self.ledger.home, text):
            return Tokens.load(get_stage_directory(self.ledger.home, text.key) / TOKENS_FILENAME)
        path = release_directory / format_default_text_name(self.verdict)
        if path.is_file() and digest_file(path) == text.files[TOKENS_FILENAME]:
            return Tokens.load(path)
        cached_text = find_cached_text(self.ledger, text.result["text"])
        if cached_text and cached_text.output.domains_digest == text.result.get("domains_digest"):
            return load_tokens(cached_text)
        return None

    def _list_text_files(self) -> list[JsonObject]:
        """Return the `name` of each file in order, with its `sha256` unless the receipt is from an earlier version."""
        names = [{"name": row["text"]} for row in self.verdict.result["texts"]]
        return list(self.text.result.get("reading", {}).get("files", names))

    def _build_text_request(self, cause: str) -> InputError:
        files = ", ".join(
            f"{file['name']} (SHA-256 {file['sha256']})" if "sha256" in file else file["name"]
            for file in self._list_text_files()
        )
        text = self.text.result
        return InputError(
            f"{cause} It was evaluated on {files}: {text['tokens']:,} tokens with the digest {text['text'][:12]}. "
            "Give each of those files as --eval-text."
        )

    def _read_candidate_tokens(self, datasets: Datasets, paths: list[str]) -> list[Tokens]:
        """Read `paths` with the recorded settings. For a receipt without any, try the likely token counts."""
        if reading := self.text.result.get("reading"):
            return [read_text_files(datasets.reader, "evaluation", paths, **reading["settings"])[0]]
        added_token_counts = tuple(self.run_inputs.get("added_tokens", ()))
        specs = (
            datasets.specify_evaluation(
                EvaluationTextOptions(eval_text=paths, eval_tokens=count), self.policy.min_positions, added_token_counts
            )
            for count in (self.run_inputs.get("eval_tokens"), self.text.result["tokens"])
        )
        return [spec.file_tokens for spec in specs if spec.file_tokens]

    def read_text_files(self, datasets: Datasets, paths: list[str]) -> Tokens:
        """Tokenize the user's files as the recorded run did.

        Args:
            datasets: Provides the source model's tokenizer.
            paths: The files, in any order and under any names. If empty, the paths that the recorded run had.

        Raises:
            InputError: The files are absent, or do not give the recorded tokens. The message names those needed.
        """
        files = self._list_text_files()
        recorded_paths = self.run_inputs.get("eval_text", ())
        paths = paths or [path for path in recorded_paths if path.startswith("hf://") or Path(path).exists()]
        if len(paths) != len(files):
            raise self._build_text_request("The release's evaluation text is not in this home.")
        indices = {value: index for index, file in enumerate(files) for value in file.values()}
        paths = sorted(paths, key=lambda path: indices.get(digest_text(path), indices.get(Path(path).name, 0)))
        for tokens in self._read_candidate_tokens(datasets, paths):
            if tokens.compute_digest() == self.text.result["text"]:
                recorded_names = dict(zip(assign_domain_names(paths), (file["name"] for file in files), strict=True))
                return replace(tokens, domains=[recorded_names[domain] for domain in tokens.domains])
        raise self._build_text_request("That is not the release's evaluation text.")

    def find_baseline(self, evaluation_id: str) -> Baseline:
        """Return the checkpoint that `evaluation_id` measured if its files are here, and otherwise that evaluation.

        Raises:
            InputError: The files are absent, and release 0.1.0 recorded the evaluation.
        """
        evaluation = self.chain[evaluation_id]
        digest = evaluation.inputs["checkpoint"]
        with suppress(FormatError):
            if directory := find_checkpoint_directory(self.ledger, digest):
                return Checkpoint(directory)
        try:
            return StageResult(evaluation, get_stage_directory(self.ledger.home, evaluation.key), ExactEvaluation)
        except ValidationError as error:
            raise InputError(
                f"The baseline checkpoint {digest[:12]} is not in this home, and its evaluation by Tessera 0.1.0 "
                "cannot be reused. Promote the release's plan again."
            ) from error
