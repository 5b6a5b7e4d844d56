"""Convert lm-eval's requests, which are text, to an engine's, which are tokens. This module imports lm-eval."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from lm_eval.api.model import TemplateLM
from lm_eval.models.utils import normalize_gen_kwargs
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window
from transformers import PreTrainedTokenizerBase

from tessera.errors import InputError
from tessera.serving.task_requests import GenerationRequest, ScoringRequest

MAX_WINDOW_LENGTH = 2048  # of a perplexity task's documents. A whole document's logits could take tens of gigabytes
GREEDY_SETTINGS = {"until", "max_gen_toks", "do_sample", "temperature", "top_p", "top_k", "min_p", "seed"}


class RequestEncoder(TemplateLM):  # type: ignore[misc]
    """An lm-eval model whose three methods return an engine's requests instead of responses.

    Args:
        tokenizer: The source model's tokenizer, which every checkpoint then shares.
        stop_token_ids: The tokens that end a generation.
        context_length: The model's limit on a sequence. Longer prompts lose their start, as in lm-eval.

    Attributes:
        truncated_count: The number of requests so far whose prompt was cut.
    """

    def __init__(self, tokenizer: PreTrainedTokenizerBase, stop_token_ids: list[int], context_length: int) -> None:
        super().__init__()
        self.tokenizer = tokenizer
        self.truncated_count = 0
        self._stop_token_ids = stop_token_ids
        self._context_length = context_length
        self._encode = lru_cache(maxsize=4)(tokenizer.encode)  # a question's choices repeat its prompt

    @property
    def eot_token_id(self) -> Any:
        return self.tokenizer.eos_token_id

    @property
    def prefix_token_id(self) -> Any:
        return self.eot_token_id if self.tokenizer.bos_token_id is None else self.tokenizer.bos_token_id

    def tok_encode(self, string: str, add_special_tokens: bool | None = None) -> list[int]:
        if add_special_tokens is None:
            add_special_tokens = not (self.tokenizer.bos_token and string.startswith(self.tokenizer.bos_token))
        return list(self._encode(string, add_special_tokens=add_special_tokens, verbose=False))

    def apply_chat_template(self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True) -> Any:
        return self.tokenizer.apply_chat_template(
            chat_history,
            tokenize=False,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=not add_generation_prompt,
        )

    def _truncate_prompt(self, prompt: list[int], following_length: int) -> list[int]:
        if (max_length := self._context_length - following_length) < 1:
            raise InputError(
                f"A task scores or generates {following_length:,} tokens, which leaves no room for a prompt in the "
                f"model's context of {self._context_length:,}. Shorten its answers, or lower its max_gen_toks."
            )
        self.truncated_count += len(prompt) > max_length
        return prompt[-max_length:] or [self.prefix_token_id]

    def _build_scoring_request(self, prompt: list[int], continuation: list[int]) -> ScoringRequest:
        if not continuation:
            raise ValueError("an answer has no token of its own: it is empty, or merges into the prompt's last token")
        return ScoringRequest(self._truncate_prompt(prompt, len(continuation)) + continuation, len(continuation))

    def _loglikelihood_tokens(self, requests: Sequence[Any], **_: object) -> list[list[ScoringRequest]]:
        return [[self._build_scoring_request(prompt, continuation)] for _, prompt, continuation in requests]

    def loglikelihood_rolling(self, requests: Sequence[Any]) -> list[list[ScoringRequest]]:
        window_length = min(self._context_length - 1, MAX_WINDOW_LENGTH)
        documents = (self.tok_encode(request.args[0]) for request in requests)
        windows = (get_rolling_token_windows(tokens, self.prefix_token_id, window_length, 1) for tokens in documents)
        return [[self._build_scoring_request(*make_disjoint_window(pair)) for pair in pairs] for pairs in windows]

    def _build_generation_request(self, prompt: str, task_settings: dict[str, Any]) -> GenerationRequest:
        settings = normalize_gen_kwargs(task_settings)
        if unsupported := ["do_sample"] if settings["do_sample"] else sorted(settings.keys() - GREEDY_SETTINGS):
            raise ValueError(f"its generation_kwargs set {unsupported[0]}, and a paired comparison decodes greedily")
        if (token_count := settings["max_gen_toks"]) < 1:
            raise ValueError(f"max_gen_toks is {token_count}")
        tokens = self._truncate_prompt(self.tok_encode(prompt), token_count)
        return GenerationRequest(tokens, token_count, self._stop_token_ids, list(filter(None, settings["until"])))

    def generate_until(self, requests: Sequence[Any]) -> list[list[GenerationRequest]]:
        return [[self._build_generation_request(*request.args)] for request in requests]
