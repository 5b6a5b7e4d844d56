"""Load lm-eval's tasks, and tokenize their requests once for all the checkpoints of a run."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from functools import cached_property
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Any

from transformers import PreTrainedTokenizerBase

from tessera.errors import InputError, summarize_error
from tessera.flows.options.groups import TaskOptions
from tessera.flows.tasks.harness import FEWSHOT_SEED, use_harness
from tessera.format.digests import serialize_canonical_json
from tessera.format.documents import read_json_object
from tessera.models.source import CONFIG_FILE
from tessera.serving.task_requests import GenerationRequest, ScoringRequest

if TYPE_CHECKING:
    from tessera.flows.tasks.encoding import RequestEncoder

type EngineRequest = ScoringRequest | GenerationRequest


@dataclass(frozen=True, eq=False)
class Task:
    """One of lm-eval's tasks.

    Attributes:
        definition: lm-eval's `Task`, with its instances built.
        requests: The engine's requests for each of those instances.
    """

    definition: Any
    requests: list[list[EngineRequest]]

    @property
    def name(self) -> str:
        return str(self.definition.task_name)


@dataclass(frozen=True)
class TaskGroup:
    """One of lm-eval's groups or tags. `aggregations` has an `AggMetricConfig` for each metric that it averages."""

    name: str
    members: list["Task | TaskGroup"]
    aggregations: list[Any]


def list_tasks(node: Task | TaskGroup) -> list[Task]:
    """Return `node` if it is a task, or else the tasks at any depth of that group."""
    return [node] if isinstance(node, Task) else [task for member in node.members for task in list_tasks(member)]


class TaskSuite:
    """The tasks of a run.

    Args:
        selection: The task or group that each of the user's names selects.
        tokenizer: The source model's tokenizer.
        truncated_count: The number of requests whose prompt was cut to fit the model's context.
    """

    def __init__(
        self, selection: dict[str, Task | TaskGroup], tokenizer: PreTrainedTokenizerBase, truncated_count: int
    ) -> None:
        self.selection = selection
        self.tokenizer = tokenizer
        self.truncated_count = truncated_count
        self.tasks = [task for node in selection.values() for task in list_tasks(node)]
        self.requests = [request for task in self.tasks for requests in task.requests for request in requests]

    @property
    def max_sequence_length(self) -> int:
        return max(
            len(request.tokens)
            if isinstance(request, ScoringRequest)
            else len(request.prompt) + request.max_token_count
            for request in self.requests
        )

    @cached_property
    def cache_identity(self) -> str:
        """The digest of the requests, which is all that an engine's responses depend on."""
        digest = hashlib.sha256()
        for request in self.requests:
            digest.update(serialize_canonical_json(request))
        return digest.hexdigest()


def _is_defined_locally(reference: object, index: dict[str, Any]) -> bool:
    """Whether `index` has the name `reference` and, if that is a group, all that it refers to."""
    if not isinstance(reference, str) or reference not in index:
        return False
    config = index[reference].cfg or {}
    return "group" not in config or all(_is_defined_locally(member, index) for member in config.get("task") or [])


def _iterate_unreadable_files(task_directory: Path) -> Iterator[str]:
    """lm-eval's index skips a file that it cannot parse, without a message."""
    from lm_eval.tasks._yaml_loader import load_yaml

    for path in sorted(task_directory.glob("**/*.yaml")):
        try:
            load_yaml(path, resolve_func=False)
        except Exception as error:
            yield f"{path} cannot be read ({summarize_error(error)})."
    yield from (f"{path} is ignored, as its name must end in .yaml." for path in task_directory.glob("**/*.yml"))


def _build_task_manager(names: Sequence[str], task_directory: Path | None) -> Any:
    """Index lm-eval's thousands of packaged tasks only if `task_directory` does not suffice, since that is slow."""
    from lm_eval.tasks import TaskManager

    manager = TaskManager(include_path=task_directory, include_defaults=False)
    if all(_is_defined_locally(name, manager.task_index) for name in names):
        return manager
    # An unreadable file may be meant to replace a packaged task, so its name could silently select that one.
    if task_directory and (cause := next(_iterate_unreadable_files(task_directory), None)):
        raise InputError(f"{cause} Correct or remove that file.")
    manager = TaskManager(include_path=task_directory)
    for name in names:
        if name not in manager.task_index:
            suggestions = get_close_matches(name, manager.all_tasks)
            hint = f"Similar names: {', '.join(suggestions)}." if suggestions else "`lm-eval ls tasks` lists its own."
            location = f"neither in lm-eval nor in {task_directory}" if task_directory else "not in lm-eval"
            raise InputError(f"The task {name!r} is {location}. {hint}")
    return manager


def _build_task(definition: Any, encoder: "RequestEncoder", options: TaskOptions) -> Task:
    for flag, reason in (
        ("UNSAFE_CODE", "runs code that the model generates"),
        ("MULTIMODAL", "needs images or audio"),
    ):
        if getattr(definition, flag, False):
            raise InputError(f"The task {definition.task_name} {reason}, which Tessera does not support.")
    definition.set_fewshot_seed(FEWSHOT_SEED)
    definition.build_all_requests(
        limit=options.task_limit,
        apply_chat_template=options.task_chat,
        fewshot_as_multiturn=options.task_chat,
        chat_template=encoder.apply_chat_template if options.task_chat else None,
    )
    return Task(
        definition, [getattr(encoder, instance.request_type)([instance])[0] for instance in definition.instances]
    )


def _build_node(definition: Any, encoder: "RequestEncoder", options: TaskOptions) -> Task | TaskGroup:
    from lm_eval.api.group import Group

    if not isinstance(definition, Group):
        return _build_task(definition, encoder, options)
    members = [_build_node(member, encoder, options) for member in definition]
    return TaskGroup(definition.name, members, definition.aggregate_metric_list or [])


def _load_selection(manager: Any, name: str, encoder: "RequestEncoder", options: TaskOptions) -> Task | TaskGroup:
    loaded = manager.load([name])
    if not loaded["tasks"]:
        raise ValueError("it has no task")
    if name in loaded["groups"]:
        return _build_node(loaded["groups"][name], encoder, options)
    return TaskGroup(name, [_build_node(task, encoder, options) for _, task in sorted(loaded["tasks"].items())], [])


def _read_stop_token_ids(model_directory: Path, tokenizer: PreTrainedTokenizerBase) -> list[int]:
    """A chat model's end of turn is often listed only in its generation config."""
    paths = (model_directory / name for name in ("generation_config.json", CONFIG_FILE))
    configured = read_json_object(next(filter(Path.is_file, paths))).get("eos_token_id")
    candidates = [tokenizer.eos_token_id, *(configured if isinstance(configured, list) else [configured])]
    return sorted({token_id for token_id in candidates if isinstance(token_id, int)})


def load_task_suite(
    names: Sequence[str],
    options: TaskOptions,
    model_directory: Path,
    tokenizer: PreTrainedTokenizerBase,
    context_length: int,
) -> TaskSuite:
    """Load tasks with their data, which lm-eval downloads unless it is local or cached.

    Args:
        names: Tasks, groups or tags.
        options: Where else to find them, how many documents to use, and whether to apply the chat template.
        model_directory: The source model's directory.
        tokenizer: Its tokenizer.
        context_length: Its limit on the length of a sequence.

    Raises:
        InputError: lm-eval is not installed, or a task is unknown, invalid or unsupported.
    """
    task_directory = None if options.task_path is None else Path(options.task_path)
    if task_directory and not task_directory.is_dir():
        raise InputError(f"{task_directory} is not a directory. Give --task-path a directory of lm-eval's YAML files.")
    if options.task_chat and not tokenizer.chat_template:
        raise InputError(f"{model_directory} has no chat template. Leave out --task-chat.")
    with use_harness("index its tasks"):
        from tessera.flows.tasks.encoding import RequestEncoder

        manager = _build_task_manager(names, task_directory)
    encoder = RequestEncoder(tokenizer, _read_stop_token_ids(model_directory, tokenizer), context_length)
    selection = {}
    for name in names:
        with use_harness(f"load the task {name}"):
            selection[name] = _load_selection(manager, name, encoder, options)
    return TaskSuite(selection, tokenizer, encoder.truncated_count)


def get_harness_version() -> str:
    """Return the version of lm-eval."""
    return version("lm_eval")
