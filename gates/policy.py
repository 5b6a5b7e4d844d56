"""A policy: the limits that a checkpoint must meet to pass. Ledger queries import this, so it loads no pydantic."""

import math
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, NamedTuple, Self

from annotated_types import Ge, Lt, MinLen

from tessera.errors import InputError
from tessera.format.documents import read_toml

if TYPE_CHECKING:
    from tessera.gates.results import ExactEvaluation

type Grade = Literal["route only", "KL bound", "exact KL"]
type Fraction = Annotated[float, Ge(0), Lt(1)]
type Limit = Annotated[float, Ge(0), Lt(math.inf)]

KL_BOUND: Grade = "KL bound"
EXACT_KL: Grade = "exact KL"
MAX_TOKEN_COUNT = 2**24  # for the calibration or the evaluation text of one run

# Each setting, and the field of ExactEvaluation or of CheckpointSize that it limits.
METRIC_CEILINGS = {"kl_p99_ceiling": "kl_p99", "kl_max_ceiling": "kl_max", "perplexity_ceiling": "perplexity_ratio"}
SIZE_CEILINGS = {"file_bytes_ceiling": "file_bytes", "memory_bytes_ceiling": "memory_bytes"}
TASK_LIMITS = (
    "task_drop_ceiling",
    "flip_rate_ceiling",
    "length_ratio_ceiling",
    "length_ratio_floor",
    "unstopped_rate_ceiling",
)


class CheckpointSize(NamedTuple):
    """The bytes of all weights, unencoded ones included: in the files, and in memory in the serving mode.

    `memory_bytes` is None for an external checkpoint, whose layout in memory is the engine's choice.
    """

    file_bytes: int
    memory_bytes: int | None

    def to_dict(self) -> dict[str, int | None]:
        """Serialize with the keys that reports use."""
        return {"file_bytes": self.file_bytes, "memory_bytes": self.memory_bytes}


def split_task_names(text: str) -> list[str]:
    """Return the distinct names in the comma-separated `text`. lm-eval's names are case-sensitive."""
    return list(dict.fromkeys(filter(None, map(str.strip, text.split(",")))))


def _normalize_setting(key: str, value: object) -> object:
    """Convert the alternative forms that a policy file may use for `key`."""
    if key in SIZE_CEILINGS:
        from tessera.allocator.budget import parse_size  # imports NumPy

        return parse_size(value)
    if key in ("engine", "grade") and isinstance(value, str):
        return re.sub(r"[\s_-]+", " ", value.strip().lower()).replace("kl", "KL" if key == "grade" else "kl")
    if key == "tasks":
        names: list[Any] = value if isinstance(value, list) else [value]
        if all(isinstance(name, str) for name in names):
            return sorted(split_task_names(",".join(names))) or None
    if key == "min_positions" and isinstance(value, float) and value >= 0:
        with suppress(OverflowError):
            return math.ceil(value)
    return value


def extract_settings(policy: Mapping[str, Any]) -> dict[str, Any]:
    """Return the stored `policy` without its name and its unset limits."""
    return {key: value for key, value in policy.items() if key != "name" and value is not None}


@dataclass(frozen=True)
class Policy:
    """The field names are the keys of a policy file and of receipts.

    A new field must default to None. The ledger ignores unset limits, so recorded policies then keep their identity.
    """

    name: str = "default"
    margin: Fraction = 0.06  # relative KL margin for seed variance, which does not decrease with `eval_tokens`
    kl_ceiling: Limit = 0.25  # nats
    kl_p99_ceiling: Limit | None = None
    kl_max_ceiling: Limit | None = None
    perplexity_ceiling: Limit | None = None
    against_ceiling: Limit | None = None
    file_bytes_ceiling: int | None = None
    memory_bytes_ceiling: int | None = None
    agreement_floor: Fraction = 0.0
    min_positions: Annotated[int, Ge(0)] = 0
    engine: str | None = None
    grade: Grade = EXACT_KL
    tasks: list[str] | None = None  # the tasks that are always run, and that TASK_LIMITS apply to
    task_drop_ceiling: Limit | Annotated[dict[str, Limit], MinLen(1)] | None = None  # for all metrics, or by metric
    flip_rate_ceiling: Fraction | None = None
    length_ratio_ceiling: Limit | None = None
    length_ratio_floor: Limit | None = None
    unstopped_rate_ceiling: Fraction | None = None

    @classmethod
    def read(cls, path: Path) -> Self:
        """Read the TOML file at `path`. The policy's name defaults to the file's stem.

        Raises:
            InputError: The file is unreadable or empty, or a setting is unknown or invalid.
        """
        from pydantic import TypeAdapter, ValidationError

        # A failed copy leaves an empty file, and the default policy may be less strict than the intended one.
        if not (document := read_toml(path)):
            raise InputError(f"{path} sets nothing. For the default policy, leave out --policy.")
        types: dict[str, Any] = {field.name: field.type for field in fields(cls)}
        settings: dict[str, Any] = {"name": path.stem}
        for key, value in document.items():
            if key not in types:
                raise InputError(f"{path} has the unknown setting {key!r}. A policy has: {', '.join(types)}.")
            try:
                settings[key] = TypeAdapter(types[key]).validate_python(_normalize_setting(key, value), strict=True)
            except ValidationError as error:
                cause = error.errors()[0]["msg"]
                raise InputError(f"In {path}, {key}: {cause}. Write text in quotes, and numbers without.") from error
            except InputError as error:
                raise InputError(f"In {path}, {key}: {error}") from error
        policy = cls(**settings)
        # Otherwise a pass on any easy task would attest a checkpoint under this policy.
        if policy.task_limit_names and not policy.tasks:
            raise InputError(f'{path} sets {policy.task_limit_names[0]}. Name its tasks there too: tasks = ["NAME"].')
        return policy

    def to_dict(self) -> dict[str, Any]:
        """Serialize every setting, as a verdict's receipt stores them."""
        return asdict(self)

    @property
    def settings(self) -> dict[str, Any]:
        """The policy's identity, as in the ledger's `policy_settings` column: no name, and no unset limit."""
        return extract_settings(self.to_dict())

    @property
    def limits_metrics(self) -> bool:
        """Whether it limits a metric other than the mean KL. Only an exact evaluation has those."""
        return bool(self.agreement_floor) or any(getattr(self, setting) is not None for setting in METRIC_CEILINGS)

    @property
    def task_limit_names(self) -> list[str]:
        """The task limits that are set. One that applies to a single metric is named `setting.metric`."""
        return [
            name
            for setting in TASK_LIMITS
            if (limit := getattr(self, setting)) is not None
            for name in ([f"{setting}.{metric}" for metric in limit] if isinstance(limit, dict) else [setting])
        ]

    def matches(self, recorded: Mapping[str, Any]) -> bool:
        """Whether the `recorded` policy has the same settings, ignoring its name. Missing settings are defaults."""
        return self.settings == extract_settings(Policy().to_dict() | dict(recorded))

    def find_violations(self, size: CheckpointSize, evaluation: "ExactEvaluation | None") -> Iterator[str]:
        """Describe each limit on a point estimate that `size` or `evaluation` violates.

        Args:
            size: The checkpoint's size.
            evaluation: Its metrics, or None to check the size alone.
        """
        for setting, metric in METRIC_CEILINGS.items():
            ceiling = getattr(self, setting)
            if evaluation and ceiling is not None and (value := getattr(evaluation, metric)) > ceiling:
                yield f"{metric} is {value:.4g}, above the ceiling of {ceiling:g}"
        for setting, metric in SIZE_CEILINGS.items():
            ceiling = getattr(self, setting)
            if ceiling is not None and (value := getattr(size, metric)) > ceiling:
                yield f"{metric} is {value:,}, above the ceiling of {ceiling:,}"
        if evaluation and self.agreement_floor and evaluation.top_agreement < self.agreement_floor:
            yield f"top_agreement is {evaluation.top_agreement:.4g}, below the floor of {self.agreement_floor:g}"
