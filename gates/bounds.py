"""Bounds on KL divergence for a student that returns only its top-k log-probabilities."""

import torch
from torch import Tensor

MIN_TAIL_PROBABILITY = 1e-6  # the accuracy with which a server's float32 probabilities sum to 1


def compute_kl_bounds(teacher: Tensor, tokens: Tensor, log_q: Tensor, floor: float) -> tuple[Tensor, Tensor]:
    """Bound KL(teacher || student) at each position.

    The top-k tokens contribute exactly. The lower bound merges the tail into one outcome, which never raises KL. The
    upper bound gives each tail token the probability `floor`, or an equal share of the tail's mass if that is less.

    Args:
        teacher: Logits [position_count, vocabulary_size].
        tokens: The student's top-k token ids, int64 [position_count, k], padded with -1.
        log_q: Their log-probabilities, [position_count, k].
        floor: The assumed minimum probability of any token under the student.

    Returns:
        The lower and the upper bounds, float64 [position_count] each.
    """
    log_p = teacher.double().log_softmax(-1)
    p = log_p.exp()
    is_valid = tokens >= 0
    indices = tokens.clamp_min(0)
    is_tail = torch.zeros_like(p).scatter_add_(1, indices, is_valid.double()) == 0
    p_tail = p * is_tail
    p_top = p.gather(1, indices) * is_valid
    top_kl = (torch.xlogy(p_top, p_top) - torch.where(p_top > 0, p_top * log_q, 0)).sum(1)
    p_tail_mass = p_tail.sum(1)
    q_tail_mass = (1 - (log_q.double().exp() * is_valid).sum(1)).clamp_min(0) + MIN_TAIL_PROBABILITY
    lower = (top_kl + torch.xlogy(p_tail_mass, p_tail_mass / q_tail_mass)).clamp_min(0)
    floors = (q_tail_mass / is_tail.sum(1)).clamp_max(floor)
    upper = top_kl + (p_tail * (log_p - floors.log()[:, None]).clamp_min(0)).sum(1)
    return lower, upper.maximum(lower)
