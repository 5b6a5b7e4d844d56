"""The default calibration and evaluation text: a mix of domains that resembles real use."""

import gzip
import json
import random
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from importlib.resources import files
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedModel

from tessera.errors import InputError
from tessera.models.sampling.sampler import sample_sequences
from tessera.models.sampling.scripts import CHAT, DomainScript, Vocabulary
from tessera.models.text.tokens import Tokens

DOMAIN_SHARES = {"prose": 0.35, "code": 0.2, CHAT: 0.25, "mathematics": 0.08, "languages": 0.12}
UNSEEDED_DOMAIN = "unseeded"  # the only domain of a model without a tokenizer
LONG_DOMAIN = "long"  # sequences that concatenate samples of the other domains
LONG_TOKEN_SHARES = {"calibration": 1 / 8, "evaluation": 3 / 8}  # the fraction of the tokens in long sequences
MIN_DISTINCT_NGRAM_SHARE = 0.25
NGRAM_LENGTH = 4
MIN_DIVERSITY_CHECK_LENGTH = 4 * NGRAM_LENGTH
CORPUS_FILE = "corpus.jsonl.gz"


class Sample(NamedTuple):
    """One sampled sequence: int64 [length] `tokens` of `domain`."""

    domain: str
    tokens: Tensor


@dataclass(frozen=True)
class TextLayout:
    """`token_count` tokens: `long_count` sequences of `long_length`, and the rest in sequences of `sample_length`."""

    token_count: int
    sample_length: int
    long_length: int = 0
    long_count: int = 0

    @property
    def samples_per_long_sequence(self) -> int:
        """The number of samples that are concatenated into one long sequence."""
        return -(-self.long_length // self.sample_length)

    @property
    def sample_count(self) -> int:
        """The number of samples of `sample_length` tokens that the whole text requires."""
        short_token_count = self.token_count - self.long_count * self.long_length
        return -(-short_token_count // self.sample_length) + self.long_count * self.samples_per_long_sequence

    def to_dict(self) -> dict[str, int]:
        """Serialize the layout for a receipt. The keys are part of the stored format."""
        return {
            "token_count": self.token_count,
            "sample_length": self.sample_length,
            "long_length": self.long_length,
            "long_count": self.long_count,
        }


def plan_layout(purpose: str, token_count: int, sample_length: int, long_length: int, is_required: bool) -> TextLayout:
    """Divide a text between long and short sequences, according to LONG_TOKEN_SHARES.

    Args:
        purpose: "calibration" or "evaluation".
        token_count: The total number of tokens.
        sample_length: The length of a short sequence.
        long_length: The length of a long sequence. There are none unless it exceeds `sample_length`.
        is_required: The user chose `long_length`, so there is one long sequence even if it exceeds its share. That
            sequence is truncated to half of `token_count`.
    """
    long_count = int(LONG_TOKEN_SHARES[purpose] * token_count) // long_length
    if is_required and not long_count:
        long_length = min(long_length, token_count // 2)
        long_count = 1
    if long_length <= sample_length or not long_count:
        return TextLayout(token_count, sample_length)
    return TextLayout(token_count, sample_length, long_length, long_count)


def assign_domains(vocabulary: Vocabulary, sequence_count: int) -> list[str]:
    """Return the domain of each of `sequence_count` sequences, among the domains that `vocabulary` supports.

    Every prefix of the result follows DOMAIN_SHARES as closely as possible. The first few entries cover all domains.
    """
    if vocabulary.tokenizer is None:
        return [UNSEEDED_DOMAIN] * sequence_count
    shares = {domain: share for domain, share in DOMAIN_SHARES.items() if domain != CHAT or vocabulary.chat_format}
    counts: Counter[str] = Counter()
    domains = []
    for _ in range(sequence_count):
        next_domain = min(shares, key=lambda domain: counts[domain] / shares[domain])
        domains.append(next_domain)
        counts[next_domain] += 1
    return domains


def _arrange_samples(samples: Sequence[Sample], layout: TextLayout) -> Tokens:
    """Concatenate the last `samples` into long sequences, which come first, and truncate the rest to `token_count`."""
    short_samples = list(samples)
    long_samples = []
    for _ in range(layout.long_count):
        parts = [short_samples.pop() for _ in range(layout.samples_per_long_sequence)]
        parts.sort(key=lambda part: part.domain)  # related text is adjacent, as in a real document
        long_samples.append(Sample(LONG_DOMAIN, torch.cat([part.tokens for part in parts])[: layout.long_length]))
    total_count = len(short_samples) * layout.sample_length + layout.long_count * layout.long_length
    if excess_count := total_count - layout.token_count:
        last_sample = short_samples[-1]
        short_samples[-1] = Sample(last_sample.domain, last_sample.tokens[:-excess_count])
    domains, sequences = zip(*long_samples, *short_samples, strict=True)
    return replace(Tokens.from_sequences(sequences), domains=list(domains))


def _validate_diversity(sequences: Tensor) -> None:
    """Raise InputError if too few n-grams are distinct within each of the [sequence_count, length] `sequences`."""
    if sequences.shape[1] < MIN_DIVERSITY_CHECK_LENGTH:
        return
    ngrams = sequences.unfold(1, NGRAM_LENGTH, 1).tolist()
    share = sum(len(set(map(tuple, row))) for row in ngrams) / sum(map(len, ngrams))
    if share < MIN_DISTINCT_NGRAM_SHARE:
        raise InputError(
            f"The text sampled from the model is degenerate: only {share:.0%} of each sequence's {NGRAM_LENGTH}-grams "
            f"are distinct, and {MIN_DISTINCT_NGRAM_SHARE:.0%} are required. Give --calibration and --eval-text files."
        )


def sample_default_text(
    model: PreTrainedModel,
    vocabulary: Vocabulary,
    layout: TextLayout,
    seed: int,
    report_progress: Callable[[float], None],
) -> Tokens:
    """Sample a text from `model`. Each sequence starts with a random opening of its domain.

    Args:
        model: A model from `load_model`.
        vocabulary: The model's special tokens and words.
        layout: The number and the lengths of the sequences.
        seed: Seeds the openings and the sampling.
        report_progress: Called in each step with that step's fraction of the total work.

    Raises:
        InputError: The model repeats itself, so KL on its text would be far below KL on real text.
    """
    generator = random.Random(seed)
    domains = assign_domains(vocabulary, layout.sample_count)
    scripts = [DomainScript(vocabulary, domain, layout.sample_length, generator) for domain in domains]
    sequences = sample_sequences(model, scripts, layout.sample_length, seed, report_progress)
    _validate_diversity(sequences)
    return _arrange_samples(list(map(Sample, domains, sequences)), layout)


def _tokenize_record(record: dict[str, Any], vocabulary: Vocabulary) -> list[int]:
    if "text" in record:
        return vocabulary.encode(record["text"] + "\n\n")
    assert vocabulary.chat_format is not None
    question = vocabulary.encode(record["user"]) + vocabulary.chat_format.after_user
    return question + vocabulary.encode(record["assistant"]) + vocabulary.chat_format.after_assistant


def read_packaged_text(vocabulary: Vocabulary, layout: TextLayout, purpose: str) -> Tokens:
    """Tokenize the packaged corpus, which another model generated, for a model that is too large to sample from.

    Args:
        vocabulary: The model's special tokens and tokenizer, which is required.
        layout: The number and the lengths of the sequences.
        purpose: "calibration" or "evaluation", which have separate records.

    Returns:
        The text, which has fewer than `layout.token_count` tokens if the corpus is exhausted.
    """
    lines = gzip.decompress(files(__package__).joinpath(CORPUS_FILE).read_bytes()).splitlines()
    records = [record for record in map(json.loads, lines) if record.get("purpose") == purpose]
    generator = random.Random(0)

    def iterate_samples(domain: str) -> Iterator[Sample]:
        tokens: list[int] = []
        for record in (record for record in records if record["domain"] == domain):
            if not tokens:
                tokens = vocabulary.sample_start_tokens(domain, generator)
            tokens = tokens + _tokenize_record(record, vocabulary)  # not in place: `vocabulary` owns the start tokens
            while len(tokens) >= layout.sample_length:
                yield Sample(domain, torch.tensor(tokens[: layout.sample_length]))
                # The rest of a document starts the next sample, but a chat must not start within a turn.
                tokens = [] if domain == CHAT else tokens[layout.sample_length :]
                if tokens:
                    tokens = vocabulary.sample_start_tokens(domain, generator) + tokens

    domains = assign_domains(vocabulary, layout.sample_count)
    iterators = {domain: iterate_samples(domain) for domain in domains}
    samples = [sample for domain in domains if (sample := next(iterators[domain], None)) is not None]
    if len(samples) < len(domains):
        token_count = len(samples) * layout.sample_length
        long_count = layout.long_count * token_count // layout.token_count
        layout = TextLayout(token_count, layout.sample_length, layout.long_length, long_count)
    return _arrange_samples(samples, layout)
