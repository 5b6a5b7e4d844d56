"""Which earlier verdicts a new one supersedes. `ledger/sql/decisions.sql` derives each standing from those links."""

from collections.abc import Sequence
from dataclasses import dataclass

from tessera.flows.stages.text import find_cached_text, load_tokens
from tessera.flows.type_aliases import JsonObject
from tessera.gates.verdict import Outcome
from tessera.ledger.ledger import Ledger
from tessera.ledger.sql.index import format_sql_literal


@dataclass(frozen=True)
class VerdictSubject:
    """What a verdict decides, and on which evidence."""

    checkpoint_digest: str
    rung: str | None
    scope: JsonObject
    policy_settings: JsonObject
    text_digest: str
    evaluation_id: str  # of the candidate's evaluation


@dataclass(frozen=True)
class RecordedVerdict(VerdictSubject):
    """A row of the `verdicts` view."""

    receipt_id: str
    run_id: str
    analysis_index: int
    outcome: str


def list_related_verdicts(ledger: Ledger, subject: VerdictSubject) -> list[RecordedVerdict]:
    """Return the verdicts in `ledger` on the checkpoint, the rung or the text of `subject`."""
    rows = ledger.sql(f"""
        SELECT checkpoint AS checkpoint_digest, rung, scope, policy_settings, text AS text_digest, evaluations,
            receipt AS receipt_id, run AS run_id, look AS analysis_index, verdict AS outcome
        FROM verdicts
        WHERE checkpoint = {format_sql_literal(subject.checkpoint_digest)}
            OR rung = {format_sql_literal(subject.rung or "")} OR text = {format_sql_literal(subject.text_digest)}
    """)
    return [RecordedVerdict(evaluation_id=row.pop("evaluations")[0], **row) for row in rows]


def _load_scored_sequences(ledger: Ledger, text_digest: str) -> set[tuple[bytes, bytes]] | None:
    """Return each sequence of a text with its mask, or None if this home lacks the tokens."""
    if (text := find_cached_text(ledger, text_digest)) is None:
        return None
    tokens = load_tokens(text)
    pairs = zip(tokens.sequences, tokens.masks, strict=True)
    return {(sequence.numpy().tobytes(), mask.numpy().tobytes()) for sequence, mask in pairs}


def _is_subset(ledger: Ledger, text_digest: str, superset_digest: str) -> bool:
    if text_digest == superset_digest:
        return True
    sequences = _load_scored_sequences(ledger, text_digest)
    return sequences is not None and sequences <= (_load_scored_sequences(ledger, superset_digest) or set())


def find_superseded(
    ledger: Ledger, subject: VerdictSubject, outcome: Outcome, related: Sequence[RecordedVerdict]
) -> list[str]:
    """Return the ids of the verdicts that a new one supersedes, among those with its subject, scope and policy.

    A fail supersedes passes. A pass on a new evaluation supersedes passes, and fails whose text it includes.

    Args:
        ledger: Provides the texts.
        subject: The new verdict's subject.
        outcome: Its outcome.
        related: The result of `list_related_verdicts`.
    """
    is_new_pass = outcome == Outcome.PASS and all(other.evaluation_id != subject.evaluation_id for other in related)

    def is_superseded(other: RecordedVerdict) -> bool:
        is_same_rung = subject.rung is not None and other.rung == subject.rung
        if other.checkpoint_digest != subject.checkpoint_digest and not is_same_rung:
            return False
        if other.scope != subject.scope or other.policy_settings != subject.policy_settings:
            return False
        if other.outcome == Outcome.FAIL:
            return is_new_pass and _is_subset(ledger, other.text_digest, subject.text_digest)
        return other.outcome == Outcome.PASS and (is_new_pass or outcome == Outcome.FAIL)

    return sorted(other.receipt_id for other in related if is_superseded(other))
