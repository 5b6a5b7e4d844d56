"""The two kinds of request that benchmark tasks make of an engine. They are tuples, so JSON carries them to vLLM."""

from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

STOP_MARGIN_TOKENS = 2  # a tokenizer may drop the leading space of the first token that it decodes


class ScoringRequest(NamedTuple):
    """Asks for the likelihood of the last `continuation_length` of `tokens`, given the earlier ones."""

    tokens: list[int]
    continuation_length: int


class ContinuationScore(NamedTuple):
    """`is_greedy` says whether each token of the continuation was the most probable one."""

    log_likelihood: float
    is_greedy: bool


class GenerationRequest(NamedTuple):
    """Asks for greedy decoding up to a stop token or a stop string, or else for `max_token_count` tokens."""

    prompt: list[int]
    max_token_count: int
    stop_token_ids: list[int]
    stop_strings: list[str]

    def has_stopped(self, generated: list[int], tokenizer: "PreTrainedTokenizerBase") -> bool:
        """Whether the last token of `generated` is a stop token, or completes a stop string."""
        if generated[-1] in self.stop_token_ids:
            return True
        if not self.stop_strings:
            return False
        tail_length = max(len(text.encode()) for text in self.stop_strings) + STOP_MARGIN_TOKENS
        tail = tokenizer.decode(generated[-tail_length:])
        return any(text in tail for text in self.stop_strings)
