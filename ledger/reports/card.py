"""A release's model card: an evidence section, followed by the source model's own card."""

import re

from tessera.checkpoint.manifest import CARD_EVIDENCE
from tessera.ledger.reports.templates import render_template
from tessera.ledger.storage.receipts import Receipt

FRONT_MATTER_PATTERN = re.compile(r"\A\ufeff?(---\n.*?\n---\n)?", re.DOTALL)


def render_model_card(chain: list[Receipt], verdict_id: str, existing_card: str) -> str:
    """Return the Markdown of a model card with the evidence for one verdict.

    Args:
        chain: The verdict's receipt and its ancestors, and any `bench` receipts to show, earliest first.
        verdict_id: The id of the verdict's receipt.
        existing_card: The checkpoint's README.md, or "". An earlier evidence section is replaced. The YAML front
            matter stays first, because it declares the licence.
    """
    receipts_by_id = {receipt.id: receipt for receipt in chain}
    verdict = receipts_by_id[verdict_id]
    evidence_section = render_template(
        "card.md",
        verdict=verdict,
        builds={receipt.inputs["checkpoint"]: receipt.result for receipt in chain if receipt.kind == "verify"},
        arms=[receipts_by_id[receipt_id] for receipt_id in verdict.inputs["evaluations"]],
        externals={receipt.inputs["checkpoint"]: receipt.result for receipt in chain if receipt.kind == "external"},
        tasks=receipts_by_id.get(verdict.inputs.get("tasks", "")),
        chain=chain,
    )
    _, front_matter, body = FRONT_MATTER_PATTERN.split(CARD_EVIDENCE.sub("", existing_card), maxsplit=1)
    return f"{front_matter or ''}{evidence_section}\n{body}"
