"""The stage of `eval --endpoint`, which bounds the KL of a server that is already running."""

from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from tessera.errors import InputError
from tessera.flows.cache.keys import get_cache_identity
from tessera.flows.cache.stage import Stage, Workspace
from tessera.flows.stages.reference import Teacher
from tessera.flows.stages.text import load_tokens
from tessera.flows.type_aliases import JsonObject
from tessera.gates.bounds import compute_kl_bounds
from tessera.gates.results import BoundedEvaluation, DomainKlBounds
from tessera.serving.endpoint import Endpoint

CHUNK_LENGTH = 64  # positions whose bounds are computed at once


@get_cache_identity.register
def describe_endpoint(endpoint: Endpoint) -> JsonObject:
    """Return the URL of `endpoint` and its model's name. vLLM names a model by its path, which evidence must omit."""
    return {"endpoint": endpoint.url, "served_name": Path(endpoint.model).name}


def _average_bounds(chunks: list[Tensor]) -> JsonObject:
    """Each chunk is [2, position_count]: the lower and the upper bounds."""
    lower, upper = torch.cat(chunks, 1)
    return {"tokens": len(lower), "kl_lower": lower.mean().item(), "kl_upper": upper.mean().item()}


@dataclass(frozen=True)
class BoundEndpointKl(Stage[BoundedEvaluation]):
    """Nothing proves that the server runs the checkpoint, so this receipt never attests it.

    Attributes:
        top_k: The number of log-probabilities to request for each position.
        floor: The assumed minimum probability of any token.
        max_prompt_length: One less than the model's context length, because the server generates one token.
    """

    kind = "bound"
    output_type = BoundedEvaluation

    endpoint: Endpoint
    checkpoint_digest: str
    teacher: Teacher
    top_k: int
    floor: float
    max_prompt_length: int

    @property
    def is_reusable(self) -> bool:
        return False

    def describe_inputs(self) -> JsonObject:
        return describe_endpoint(self.endpoint) | {
            "checkpoint": self.checkpoint_digest,
            "teacher": self.teacher.model.source.digest,
            "text": self.teacher.text.output.text,
            "top_k": self.top_k,
            "floor": self.floor,
        }

    @torch.inference_mode()
    def execute(self, workspace: Workspace) -> BoundedEvaluation:
        model = self.teacher.model
        text = load_tokens(self.teacher.text)
        rows = ((batch, row) for batch in self.teacher.iterate_logits() for row in range(len(batch.tokens)))
        bounds_by_domain: dict[str, list[Tensor]] = {}
        context_length = 0
        for index, (batch, row) in enumerate(rows):
            prompt = text.sequences[index][: self.max_prompt_length].tolist()
            context_length = max(context_length, len(prompt))
            tokens, log_q = (part.to(model.device) for part in self.endpoint.fetch_top_logprobs(prompt, self.top_k))
            if tokens.max() >= model.vocabulary_size:
                raise InputError(f"{self.endpoint.model} has another vocabulary than the teacher. Give its own source.")
            positions = text.masks[index][: len(prompt)].nonzero()[:, 0].to(model.device)
            for chunk in filter(len, positions.split(CHUNK_LENGTH)):
                teacher_logits = batch[torch.full_like(chunk, row), chunk]
                bounds = compute_kl_bounds(teacher_logits, tokens[chunk], log_q[chunk], self.floor)
                bounds_by_domain.setdefault(text.domains[index], []).append(torch.stack(bounds))
            workspace.report_progress(1 / len(text.sequences))
        if not bounds_by_domain:
            raise InputError(
                f"The text scores no position below {self.max_prompt_length}. Give a shorter --context-length."
            )
        domains = [DomainKlBounds(domain=name, **_average_bounds(chunks)) for name, chunks in bounds_by_domain.items()]
        overall = _average_bounds([chunk for chunks in bounds_by_domain.values() for chunk in chunks])
        return BoundedEvaluation(
            **overall, top_k=self.top_k, floor=self.floor, context_length=context_length, domains=domains
        )
