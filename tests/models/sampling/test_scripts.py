"""The forced tokens of sampled sequences."""

import random

from tokenizers.processors import TemplateProcessing

from support.model_texts import END_TOKEN, sample_text
from support.tiny import build_byte_tokenizer
from tessera.models.loading import load_config
from tessera.models.sampling.default_text import TextLayout
from tessera.models.sampling.scripts import DomainScript, Vocabulary


def test_some_prose_omits_the_start_token_that_the_tokenizer_adds(llama):
    tokenizer = build_byte_tokenizer()
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing("<s> $A", special_tokens=[("<s>", END_TOKEN)])
    text = sample_text(llama, Vocabulary(load_config(llama), tokenizer), TextLayout(100 * 8, 8))
    starts = {
        (domain, int(sequence[0]) == END_TOKEN) for domain, sequence in zip(text.domains, text.sequences, strict=True)
    }
    assert {("prose", True), ("prose", False), ("code", True)} <= starts
    assert ("code", False) not in starts


def test_end_token_starts_the_next_turn_of_a_chat(vocabulary):
    script = DomainScript(vocabulary, "chat", 1000, random.Random(0))
    filler_token = build_byte_tokenizer().encode("~")[0]
    tokens = [script.select_token(filler_token if script.get_banned_tokens() else END_TOKEN) for _ in range(120)]
    assert "~~~~\n<assistant>~~~~\n<user>~~~~\n<assistant>" in build_byte_tokenizer().decode(tokens)
