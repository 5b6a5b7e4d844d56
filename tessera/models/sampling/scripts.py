"""The forced tokens of a sampled sequence: each document's opening, and the chat template between turns."""

import json
import random
import re
from collections import deque
from collections.abc import Collection, Sequence
from dataclasses import astuple, dataclass
from functools import cache
from importlib.resources import files

from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from tessera.format.digests import digest_json
from tessera.models.text.chat import PLACEHOLDER, Chat, render_chat
from tessera.models.text.reader import get_start_tokens

CHAT = "chat"
MIN_DOCUMENT_TOKENS = 16  # sampled after an opening before the document may end
MIN_TURN_TOKENS = 4  # likewise for a turn of a chat
MAX_USER_TURN_FRACTION = 0.4  # of a sequence, so that each conversation has an answer
START_TOKEN_DROP_PROBABILITY = 0.25  # for prose, if the tokenizer adds a start token
WORD_TOKEN_PATTERN = re.compile("[Ġ▁]([A-Za-z]{4,})")  # a word with the leading space of BPE or SentencePiece
WORD_PLACEHOLDER_PATTERN = re.compile(r"\{([Ww])ord\}")  # in an opening: {word}, or {Word} for a capitalized one
FALLBACK_WORDS = ["time"]  # for a tokenizer without word tokens


@cache
def load_openings() -> dict[str, list[str]]:
    """Load the templates of the first words of a document, by domain."""
    openings: dict[str, list[str]] = json.loads(files(__package__).joinpath("openings.json").read_bytes())
    return openings


@dataclass(frozen=True)
class ChatFormat:
    """The tokens that a chat template puts before the first user turn, after a user turn and after an answer."""

    prefix: list[int]
    after_user: list[int]
    after_assistant: list[int]

    @classmethod
    def from_tokenizer(cls, tokenizer: PreTrainedTokenizerBase) -> "ChatFormat | None":
        """Extract the format from the template of `tokenizer`. Return None if none renders a plain conversation."""
        if tokenizer.chat_template is None:
            return None
        messages = [{"role": role, "content": PLACEHOLDER} for role in ("user", "assistant", "user")]
        try:
            rendered = render_chat(tokenizer, Chat(messages))
        except Exception:  # a template may raise any exception
            return None
        *separators, _ = rendered.split(PLACEHOLDER)
        if len(separators) != len(messages) or not all(separators):
            return None
        return cls(*(tokenizer.encode(separator, add_special_tokens=False) for separator in separators))


class Vocabulary:
    """What the default text takes from a model's config and tokenizer.

    Args:
        config: The model's config.
        tokenizer: Ignored if it has more tokens than the model. Without one, documents open with a random token.

    Attributes:
        size: The model's vocabulary size.
        chat_format: None if there is no usable chat template.
        start_tokens: The BOS token if the tokenizer adds one, else empty.
        words: The words that are single tokens, which fill the placeholders of the openings.
        end_tokens: The tokens that end a document or a turn.
    """

    def __init__(self, config: PreTrainedConfig, tokenizer: PreTrainedTokenizerBase | None) -> None:
        config = config.get_text_config()
        self.size: int = config.vocab_size
        self.tokenizer = tokenizer if tokenizer is not None and len(tokenizer) <= self.size else None
        self.chat_format: ChatFormat | None = None
        self.start_tokens: list[int] = []
        self.words: list[str] = []
        eos_token_id = getattr(config, "eos_token_id", None)
        end_tokens = set(eos_token_id if isinstance(eos_token_id, list) else [eos_token_id])
        if self.tokenizer is not None:
            self.chat_format = ChatFormat.from_tokenizer(self.tokenizer)
            self.start_tokens = get_start_tokens(self.tokenizer)
            matches = (WORD_TOKEN_PATTERN.fullmatch(token) for token in self.tokenizer.get_vocab())
            self.words = sorted(match[1] for match in matches if match)
            end_tokens |= {self.tokenizer.eos_token_id, self.tokenizer.bos_token_id}
            if self.chat_format:
                separators = self.chat_format.after_user[:2] + self.chat_format.after_assistant[:2]
                end_tokens |= set(separators) & self.tokenizer.added_tokens_decoder.keys()
            end_tokens.add(self.tokenizer.get_added_vocab().get("<|endoftext|>"))
        self.end_tokens = frozenset(token for token in end_tokens if type(token) is int and 0 <= token < self.size)

    def compute_digest(self) -> str:
        """Return a digest of the tokenizer's entries, the chat format and the special tokens."""
        entries = None if self.tokenizer is None else self.tokenizer.get_vocab()
        chat_tokens = self.chat_format and astuple(self.chat_format)
        return digest_json([entries, chat_tokens, self.start_tokens, sorted(self.end_tokens)])

    def encode(self, text: str) -> list[int]:
        """Tokenize `text` without special tokens. This requires a tokenizer."""
        assert self.tokenizer is not None
        tokens: list[int] = self.tokenizer.encode(text, add_special_tokens=False, verbose=False)
        return tokens

    def sample_opening(self, domain: str, generator: random.Random) -> list[int]:
        """Sample the first tokens of a document of `domain`, using `generator`."""
        if self.tokenizer is None:
            return [generator.randrange(self.size)]

        def sample_word(placeholder: re.Match[str]) -> str:
            word = generator.choice(self.words or FALLBACK_WORDS)
            return word.capitalize() if placeholder[1] == "W" else word

        template = generator.choice(load_openings()[domain])
        return self.encode(WORD_PLACEHOLDER_PATTERN.sub(sample_word, template))

    def sample_start_tokens(self, domain: str, generator: random.Random) -> list[int]:
        """Sample the tokens that precede the first opening in a sequence of `domain`, using `generator`."""
        if domain == CHAT and self.chat_format:
            return self.chat_format.prefix
        if domain == "prose" and generator.random() < START_TOKEN_DROP_PROBABILITY:
            return []
        return self.start_tokens


class DomainScript:
    """A SequenceScript that keeps one sequence in its domain.

    An end token starts another document, or the next turn of a conversation.

    Args:
        vocabulary: The model's special tokens and words.
        domain: The domain whose openings are used.
        length: The length of the sequence, which bounds that of a user turn.
        generator: Samples the openings.
    """

    def __init__(self, vocabulary: Vocabulary, domain: str, length: int, generator: random.Random) -> None:
        self.vocabulary = vocabulary
        self.domain = domain
        self.generator = generator
        self.max_user_token_count = int(MAX_USER_TURN_FRACTION * length)
        self.is_user_turn = domain == CHAT
        self.sampled_count = 0  # in the current document or turn
        self.forced_tokens = deque(vocabulary.sample_start_tokens(domain, generator))
        self.forced_tokens += vocabulary.sample_opening(domain, generator)

    def get_banned_tokens(self) -> Collection[int]:
        """Return the end tokens while the current document or turn is below its minimum length."""
        min_token_count = MIN_TURN_TOKENS if self.domain == CHAT else MIN_DOCUMENT_TOKENS
        return self.vocabulary.end_tokens if self.sampled_count < min_token_count else ()

    def _start_next_segment(self, end_token: int) -> Sequence[int]:
        """Start the next document or turn after `end_token`, and return the tokens to force."""
        if self.domain != CHAT or not (chat_format := self.vocabulary.chat_format):
            return [end_token, *self.vocabulary.sample_opening(self.domain, self.generator)]
        self.is_user_turn = not self.is_user_turn
        return chat_format.after_assistant if self.is_user_turn else chat_format.after_user

    def select_token(self, sampled_token: int) -> int:
        """Return the next forced token if there is one, else `sampled_token` or the separator that replaces it."""
        if not self.forced_tokens:
            self.sampled_count += 1
            is_too_long = self.is_user_turn and self.sampled_count > self.max_user_token_count
            if sampled_token not in self.vocabulary.end_tokens and not is_too_long:
                return sampled_token
            self.forced_tokens += self._start_next_segment(sampled_token)
            self.sampled_count = 0
        return self.forced_tokens.popleft()
