import torch
from hypothesis import given
from hypothesis import strategies as st

from tessera.gates.bounds import compute_kl_bounds
from tessera.gates.divergence import compute_token_kl


def make_logits(seed, spread, noise):
    teacher, error = torch.randn(2, 8, 200, generator=torch.Generator().manual_seed(seed)).double()
    return teacher * spread, (teacher * spread + error * noise).log_softmax(-1)


@given(st.integers(0, 999), st.floats(0.1, 6), st.floats(0, 3), st.integers(1, 200), st.integers(0, 3))
def test_bounds_bracket_the_exact_kl(seed, spread, noise, k, unknown):
    teacher, student = make_logits(seed, spread, noise)
    log_q, tokens = student.topk(k)
    tokens[:, :unknown] = -1
    lower, upper = compute_kl_bounds(teacher, tokens, log_q, student.min().exp().item())
    exact = compute_token_kl(teacher, student)
    assert (lower <= exact + 1e-9).all() and (exact <= upper + 1e-9).all()


def test_bounds_meet_when_every_token_is_listed():
    teacher, student = make_logits(0, 3, 0.5)
    log_q, tokens = student.topk(200)
    for bound in compute_kl_bounds(teacher, tokens, log_q, 1e-9):
        torch.testing.assert_close(bound, compute_token_kl(teacher, student))
