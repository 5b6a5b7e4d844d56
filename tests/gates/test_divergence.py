import weakref

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torch.nn.functional import cross_entropy

from tessera.errors import CheckError
from tessera.format.digests import digest_json
from tessera.gates.divergence import compute_kl_metrics, compute_token_kl
from tessera.gates.verdict import compare_domains
from tessera.models.text.tokens import Tokens, iterate_batches

CPU = torch.device("cpu")


def test_kl_runs_from_teacher_to_student_and_allows_masked_tokens():
    teacher, student = torch.tensor([[0.5, 0.5, 0.0]]).log(), torch.tensor([[0.8, 0.1, 0.1]]).log()
    assert compute_token_kl(teacher, student + 3).item() == pytest.approx(0.5 * np.log(0.5 / 0.8) + 0.5 * np.log(5))


def test_each_real_position_is_scored_once():
    teacher, student = torch.randn(2, 20, 21, generator=torch.Generator().manual_seed(0))
    sequences = [torch.arange(length) % 20 for length in (400, 300, 30, 1)]
    evaluation = compute_kl_metrics(
        ((teacher[ids], student[ids]) for ids, _ in iterate_batches(sequences, CPU)),
        Tokens.from_sequences(sequences),
        CPU,
        lambda _: None,
    )
    by_token = compute_token_kl(teacher, student)
    assert evaluation.tokens == 731
    assert evaluation.sequence_kl == pytest.approx([by_token[s].sum().item() for s in sequences], rel=1e-5)
    assert evaluation.kl_low < evaluation.kl_mean == pytest.approx(by_token[torch.cat(sequences)].mean().item())
    losses = [
        sum(cross_entropy(logits[s[:-1]], s[1:], reduction="sum") for s in sequences).item() / 727
        for logits in (teacher, student)
    ]
    assert evaluation.perplexity_ratio == pytest.approx(np.exp(losses[1] - losses[0]), rel=1e-4)
    agrees = teacher.argmax(1) == student.argmax(1)
    assert evaluation.top_agreement == pytest.approx(agrees[torch.cat(sequences)].float().mean().item())


def test_a_student_that_gives_nan_has_no_kl():
    logits = torch.zeros(1, 4, 4)
    with pytest.raises(CheckError, match="not finite"):
        compute_kl_metrics(
            [(logits, logits * torch.nan)], Tokens.from_sequences([torch.arange(4)]), CPU, lambda _: None
        )


def make_masked_text():
    sequences = [torch.arange(length) % 20 for length in (700, 90, 80, 70, 60, 50)]
    masks = [torch.arange(len(sequence)) % 7 < 3 for sequence in sequences]
    return Tokens(sequences, sequences[:2], masks, ["code", "chat", "code", "code", "chat", "code"])


def test_token_file_round_trips_masks_and_domains(tmp_path):
    text = make_masked_text()
    text.save(tmp_path / "tokens.safetensors")
    loaded = Tokens.load(tmp_path / "tokens.safetensors")
    assert (loaded.compute_digest(), loaded.domains, len(loaded.contexts)) == (text.compute_digest(), text.domains, 2)
    assert loaded.compute_digest() != Tokens.from_sequences(text.sequences).compute_digest()


def test_token_file_of_release_0_1_0_loads_with_its_digest(tmp_path):
    tensors = {"sequences": [1, 2, 3], "sequences_lengths": [2, 1], "contexts": [1, 2, 3], "contexts_lengths": [3]}
    save_file({name: torch.tensor(values) for name, values in tensors.items()}, tmp_path / "tokens.safetensors")
    loaded = Tokens.load(tmp_path / "tokens.safetensors")
    assert (loaded.compute_digest(), loaded.token_count) == (digest_json([[1, 2], [3]]), 3)
    assert loaded.contexts[0].tolist() == [1, 2, 3]


def test_only_masked_in_positions_are_scored_and_domains_need_not_be_adjacent():
    teacher, student = torch.randn(2, 20, 21, generator=torch.Generator().manual_seed(0))
    text = make_masked_text()

    def generate_logits():
        for ids, mask in iterate_batches(text.sequences, CPU, text.masks):
            yield teacher[ids], student[ids].masked_fill(~mask[..., None], torch.nan)

    evaluation = compute_kl_metrics(generate_logits(), text, CPU, lambda _: None)
    pairs = list(zip(text.sequences, text.masks, strict=True))
    sums = [compute_token_kl(teacher, student)[ids[mask]].sum().item() for ids, mask in pairs]
    assert evaluation.sequence_kl == pytest.approx(sums, rel=1e-5)
    assert (evaluation.tokens, evaluation.context_length) == (text.token_count, 700)
    losses = torch.cat([cross_entropy(student[ids[:-1]], ids[1:], reduction="none")[mask[:-1]] for ids, mask in pairs])
    assert evaluation.perplexity == pytest.approx(np.exp(losses.mean().item()), rel=1e-4)
    code, chat = compare_domains(evaluation, evaluation)
    assert (chat["text"], chat["tokens"], chat["kl_low"], chat["context_length"]) == ("chat", 66, None, 90)
    assert chat["kl_mean"] == pytest.approx((sums[1] + sums[4]) / 66)
    assert code["kl_low"] < code["kl_mean"] < code["kl_high"]


def test_a_batch_of_logits_is_freed_before_the_next_is_computed():
    references = []

    def compute_logits(_):
        assert all(reference() is None for reference in references)
        logits = torch.zeros(1, 600, 4)
        references.append(weakref.ref(logits))
        return logits, logits

    text = Tokens.from_sequences([torch.zeros(600, dtype=torch.long)] * 3)
    assert compute_kl_metrics(map(compute_logits, range(3)), text, CPU, lambda _: None).tokens == 1800
