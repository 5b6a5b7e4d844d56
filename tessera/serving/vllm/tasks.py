"""Scoring and generation for benchmark tasks, in vLLM's process."""

from collections.abc import Sequence
from functools import cache
from typing import Any

from transformers import AutoTokenizer, PreTrainedTokenizerBase
from vllm import SamplingParams

from tessera.serving.task_requests import ContinuationScore, GenerationRequest, ScoringRequest


@cache
def _load_tokenizer(directory: str) -> PreTrainedTokenizerBase:
    tokenizer: PreTrainedTokenizerBase = AutoTokenizer.from_pretrained(directory, trust_remote_code=False)
    return tokenizer


def score_continuations(llm: Any, requests: Sequence[ScoringRequest]) -> list[ContinuationScore]:
    """Score `requests` from the log-probabilities that `llm`, a `vllm.LLM`, reports for each prompt."""
    prompts = [{"prompt_token_ids": request.tokens} for request in requests]
    params = SamplingParams(temperature=0, max_tokens=1, prompt_logprobs=0, detokenize=False)
    scores = []
    for (tokens, length), output in zip(requests, llm.generate(prompts, params, use_tqdm=False), strict=True):
        entries = [output.prompt_logprobs[position][tokens[position]] for position in range(-length, 0)]
        is_greedy = all(entry.rank == 1 for entry in entries)
        scores.append(ContinuationScore(sum(entry.logprob for entry in entries), is_greedy))
    return scores


def generate_until(llm: Any, requests: Sequence[GenerationRequest], tokenizer_directory: str) -> list[list[int]]:
    """Return the tokens that `llm`, a `vllm.LLM`, generates for each of `requests`.

    vLLM may run without a tokenizer, so this steps its engine, and detects stop strings with the one in
    `tokenizer_directory`.
    """
    tokenizer = _load_tokenizer(tokenizer_directory)
    engine = llm.llm_engine
    for index, request in enumerate(requests):
        params = SamplingParams(temperature=0, max_tokens=request.max_token_count, ignore_eos=True, detokenize=False)
        engine.add_request(str(index), {"prompt_token_ids": request.prompt}, params)
    generations: list[list[int]] = [[] for _ in requests]
    while engine.has_unfinished_requests():
        for output in engine.step():
            index = int(output.request_id)
            generation = generations[index]
            for token in output.outputs[0].token_ids[len(generation) :]:
                generation.append(token)
                if requests[index].has_stopped(generation, tokenizer):
                    engine.abort_request([output.request_id])
                    break
    return generations
