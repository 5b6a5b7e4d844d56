"""The encoder's self-check, and its retries with wider scales and more damping."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from tessera.errors import CheckError
from tessera.format.unit import Unit

# Limits on the ratio of a unit's weighted error to its prediction. A few directions can dominate that error, so chance
# alone may exceed RETRY_RATIO. A clipped outlier gives about 100.
RETRY_RATIO = 2
FAILURE_RATIO = 8
SCALE_AND_DAMPING_FACTORS = (1, 1), (1.1, 4), (1.4, 16), (2, 64)  # for each attempt
REMEDY = 'Give it "keep" in a plan, or use other calibration text.'


@dataclass(frozen=True)
class EncodedUnit:
    """A unit, and the encoder's measurements of it.

    Attributes:
        predicted_kl: What the unit's rates predict, with the damping of the attempt that produced it.
        relative_error: |W - dequantized|^2 / |W|^2.
        weighted_error: tr(G E H E^T) / 2, for the error E from the target.
        predicted_weighted_error: The `predicted_kl` of the first completed attempt.
        attempts: The number of attempts at the unit's group.
    """

    unit: Unit
    predicted_kl: float
    relative_error: float
    weighted_error: float
    predicted_weighted_error: float
    attempts: int = 1

    @property
    def error_ratio(self) -> float:
        """The weighted error divided by its prediction, or infinity if that is NaN."""
        ratio = self.weighted_error / max(self.predicted_weighted_error, 1e-300)
        return math.inf if math.isnan(ratio) else ratio

    def to_dict(self) -> dict[str, float | int]:
        """Return the measurements as receipts store them. The keys must not change."""
        return {
            "predicted_kl": self.predicted_kl,
            "relative_error": self.relative_error,
            "weighted_error": self.weighted_error,
            "predicted_weighted_error": self.predicted_weighted_error,
            "attempts": self.attempts,
        }


class Attempt(NamedTuple):
    """The settings of one attempt at a group.

    Attributes:
        number: Counts from 1.
        scale_factor: Multiplies the scales. It is 1 until a factorization has succeeded.
        damping_factor: Multiplies the damping for the factorization.
        check_damping_factor: Multiplies the damping for the weighted error. It stays that of the first factorization
            that succeeded, so that attempts are comparable.
    """

    number: int
    scale_factor: float
    damping_factor: float
    check_damping_factor: float


FIRST_ATTEMPT = Attempt(number=1, scale_factor=1, damping_factor=1, check_damping_factor=1)


class EncodedGroup(NamedTuple):
    """The result of one attempt. `residual` is float32 [R, C]: the weights minus their dequantized values."""

    members: list[EncodedUnit]
    residual: Tensor

    @property
    def max_error_ratio(self) -> float:
        return max(member.error_ratio for member in self.members)


def batch_first_attempt[Item, Result](
    function: Callable[[Sequence[Item], Attempt], Sequence[Result]], batch: Sequence[Item]
) -> list[Callable[[Attempt], Result]]:
    """Run the first attempt on the whole `batch` at once, and return for each item a function from attempt to result.

    Later attempts call `function` with that item alone. So does the first, if a factorization in the batch failed.
    """
    first_results: Sequence[Result] = ()
    if len(batch) > 1:
        with suppress(torch.linalg.LinAlgError):  # type: ignore[attr-defined]
            first_results = function(batch, FIRST_ATTEMPT)

    def run_attempt(index: int, attempt: Attempt) -> Result:
        is_finished = first_results and attempt == FIRST_ATTEMPT
        return first_results[index] if is_finished else function([batch[index]], attempt)[0]

    return [partial(run_attempt, index) for index in range(len(batch))]


def iterate_attempts[Result](
    function: Callable[[Attempt], Result], names: Sequence[str]
) -> Iterator[tuple[Attempt, Result]]:
    """Yield each attempt with the result of `function`, skipping those in which a Cholesky factorization fails.

    Args:
        names: The names of the group's members, for error messages. May be empty.

    Raises:
        CheckError: The factorization failed in every attempt.
    """
    check_damping_factor = None
    for number, (scale_factor, damping_factor) in enumerate(SCALE_AND_DAMPING_FACTORS, 1):
        if check_damping_factor is None:
            attempt = Attempt(number, 1, damping_factor, damping_factor)
        else:
            attempt = Attempt(number, scale_factor, damping_factor, check_damping_factor)
        try:
            result = function(attempt)
        except torch.linalg.LinAlgError:  # type: ignore[attr-defined]
            continue
        check_damping_factor = attempt.check_damping_factor
        yield attempt, result
    if check_damping_factor is None:
        raise CheckError(
            f"Cannot encode {', '.join(names) or 'a unit'}: the Cholesky factorization of its Hessian failed, "
            f"even with {damping_factor} times the damping. {REMEDY}"
        )


def encode_with_check(encode: Callable[[Attempt], EncodedGroup], names: Sequence[str]) -> EncodedGroup:
    """Call `encode` until every member is within RETRY_RATIO of its first prediction, and return the best attempt.

    Args:
        names: The names of the group's members, for error messages. May be empty.

    Raises:
        CheckError: Even the best attempt has a member beyond FAILURE_RATIO.
    """
    best: EncodedGroup | None = None
    attempt_count = 0
    for attempt, group in iterate_attempts(encode, names):
        attempt_count = attempt.number
        if best is not None:
            pairs = zip(group.members, best.members, strict=True)
            members = [replace(new, predicted_weighted_error=old.predicted_weighted_error) for new, old in pairs]
            group = EncodedGroup(members, group.residual)
        if best is None or group.max_error_ratio < best.max_error_ratio:
            best = group
        if group.max_error_ratio <= RETRY_RATIO:
            break
    assert best is not None

    if best.max_error_ratio > FAILURE_RATIO:
        index, worst = max(enumerate(best.members), key=lambda item: item[1].error_ratio)
        name = names[index] if index < len(names) else "a unit"
        raise CheckError(
            f"Cannot encode {name}: its Hessian-weighted error is {worst.weighted_error:.3g} in the best of "
            f"{attempt_count} attempts, over {FAILURE_RATIO} times the predicted {worst.predicted_weighted_error:.3g}. "
            f"{REMEDY}"
        )
    return EncodedGroup([replace(member, attempts=attempt_count) for member in best.members], best.residual)
