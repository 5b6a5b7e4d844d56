"""The default text: sampled from the model, or read from the packaged corpus."""

from collections import Counter
from dataclasses import fields

import pytest
import torch

import tessera
from support.model_texts import END_TOKEN, sample_text
from support.tiny import build_byte_tokenizer, build_tiny_model, save_model
from tessera.errors import InputError
from tessera.models.loading import load_config
from tessera.models.sampling.default_text import DOMAIN_SHARES, TextLayout, plan_layout, read_packaged_text
from tessera.models.sampling.scripts import Vocabulary
from tessera.models.text.tokens import compute_overlap


def test_domains_get_their_shares_and_chats_start_with_a_role(llama, vocabulary):
    text = sample_text(llama, vocabulary, TextLayout(100 * 32 + 128, 32, 128, 1))
    counts = Counter(text.domains)
    assert (counts.pop("long"), len(text.sequences[0])) == (1, 128)
    assert {domain: count / 100 for domain, count in counts.items()} == pytest.approx(DOMAIN_SHARES, abs=0.015)
    for domain, sequence in list(zip(text.domains, text.sequences, strict=True))[1:]:
        assert build_byte_tokenizer().decode(sequence).startswith("<user>") == (domain == "chat")


def test_sampling_omits_chats_without_a_template_and_is_unseeded_without_a_tokenizer(llama):
    tokenizer = build_byte_tokenizer()
    tokenizer.chat_template = None
    without_template, without_tokenizer = (
        sample_text(llama, Vocabulary(load_config(llama), variant), TextLayout(256, 16))
        for variant in (tokenizer, None)
    )
    assert set(without_template.domains) == DOMAIN_SHARES.keys() - {"chat"}
    assert (set(without_tokenizer.domains), without_tokenizer.token_count) == ({"unseeded"}, 256)


def save_model_with_fixed_prediction(directory, token):
    """Save a model that assigns `token` a probability near 1 at every position, and return `directory`."""
    model = build_tiny_model(tie_word_embeddings=False)
    with torch.no_grad():
        model.model.embed_tokens.weight[:, 0] = 10
        model.lm_head.weight[token, 0] = 3
    return save_model(model, directory)


def test_sampling_restarts_when_a_model_repeats_its_end_token(vocabulary, tmp_path):
    text = sample_text(save_model_with_fixed_prediction(tmp_path, END_TOKEN), vocabulary, TextLayout(2048, 128))
    assert 0 < (torch.cat(text.sequences) == END_TOKEN).float().mean() < 0.06


def test_degenerate_text_is_rejected(tmp_path):
    model = save_model_with_fixed_prediction(tmp_path / "model", 7)
    with pytest.raises(InputError, match=r"degenerate.*--calibration"):
        tessera.encode(model, rung="fp8@4", out=tmp_path / "out", calibration_tokens=4096)


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (("evaluation", 65536, 512, 8192, False), (8192, 3)),
        (("calibration", 524288, 512, 8192, False), (8192, 8)),
        (("evaluation", 8192, 256, 8192, False), (0, 0)),
        (("evaluation", 8192, 256, 4000, True), (4000, 1)),
        (("evaluation", 4096, 128, 4000, True), (2048, 1)),
        (("evaluation", 8192, 64, 64, True), (0, 0)),
    ],
)
def test_long_sequences_get_their_share_and_a_requested_length_gets_at_least_one(arguments, expected):
    layout = plan_layout(*arguments)
    assert (layout.long_length, layout.long_count) == expected


def test_layout_serializes_with_the_keys_that_receipts_store():
    serialized = TextLayout(4096, 128, 1024, 2).to_dict()
    assert serialized == {"token_count": 4096, "sample_length": 128, "long_length": 1024, "long_count": 2}
    assert list(serialized) == [field.name for field in fields(TextLayout)]  # so that no field escapes the cache key


def test_eval_reports_each_default_domain_and_the_requested_length(llama, encoded):
    result = tessera.eval(encoded, teacher=llama, eval_tokens=1024, context_length=128)
    assert {row["domain"] for row in result["domains"]} == {*DOMAIN_SHARES, "long"}
    assert (result["context_length"], result["tokens"]) == (128, 1024)


def test_packaged_corpus_covers_every_domain_with_separate_evaluation_records(vocabulary):
    calibration, evaluation = (
        read_packaged_text(vocabulary, TextLayout(2**15, 512), purpose) for purpose in ("calibration", "evaluation")
    )
    assert set(calibration.domains) == set(evaluation.domains) == DOMAIN_SHARES.keys()
    assert compute_overlap(evaluation.sequences, calibration.sequences) < 0.02
    assert 2**16 < read_packaged_text(vocabulary, TextLayout(2**20, 512), "evaluation").token_count < 2**20
