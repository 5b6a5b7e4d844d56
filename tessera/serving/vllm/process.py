"""The subprocess of the `vllm` engine: an RPC server for `client.VllmEngine`.

Its one argument is the file descriptor of a socket. A request is a line of JSON, `[method, *arguments]`, that names a
method of `EngineServer`, and the response is a line with the result. Logits are returned in safetensors files.
"""

import json
import socket
import sys
from pathlib import Path
from typing import Any

from vllm import LLM, SamplingParams

from tessera.contracts.census import MemoryUsage, RouteCounts
from tessera.serving.task_requests import ContinuationScore, GenerationRequest, ScoringRequest
from tessera.serving.vllm import patches, tasks


def _build_greedy_params(token_count: int, **options: Any) -> Any:
    return SamplingParams(temperature=0, max_tokens=token_count, ignore_eos=True, detokenize=False, **options)


class EngineServer:
    """The methods that the client calls by name. Each list that describes ranks has one entry for each rank."""

    def load_model(self, scratch_directory: str, options: dict[str, Any]) -> list[tuple[str, MemoryUsage]]:
        """Start vLLM, and return each rank's checkpoint digest and memory usage.

        Args:
            scratch_directory: A private directory for the ranks' rendezvous file.
            options: Keyword arguments of `vllm.LLM`.
        """
        patches.patch_distributed_rendezvous(Path(scratch_directory, "rendezvous"))
        patches.patch_kv_cache_size()
        self.llm = LLM(
            **options,
            worker_extension_cls="tessera.serving.vllm.worker.WorkerExtension",
            generation_config="vllm",
            enable_prefix_caching=False,
            disable_log_stats=True,
        )
        return self._call_workers("describe_tessera_checkpoint")

    def _call_workers(self, method: str, *args: Any) -> list[Any]:
        """Call a `method` of `worker.WorkerExtension` on every rank, and return each rank's result."""
        return list(self.llm.collective_rpc(method, args=args))

    def _generate(self, prompts: list[list[int]], sampling_params: Any) -> Any:
        requests = [{"prompt_token_ids": prompt} for prompt in prompts]
        return self.llm.generate(requests, sampling_params, use_tqdm=False)

    def compute_logits(self, logits_path: str, tokens: list[int]) -> None:
        """Prefill the sequence `tokens`, and save the logits of every position to `logits_path`."""
        self._call_workers("start_tessera_recording", None)
        (output,) = self._generate([tokens], _build_greedy_params(1, prompt_logprobs=0))
        reported_logprobs = [
            logprobs[token].logprob for logprobs, token in zip(output.prompt_logprobs[1:], tokens[1:], strict=True)
        ]
        self._call_workers("save_tessera_prefill_logits", logits_path, tokens, reported_logprobs)

    def decode_teacher_forced(
        self, logits_path: str, sequences: list[list[int]], prefill_length: int
    ) -> list[RouteCounts]:
        """Prefill `prefill_length` tokens of the equally long `sequences`, then decode the rest in one batch.

        Returns:
            Each rank's route counts in the prefill. The decode steps' logits are saved to `logits_path`.
        """
        # The last step must sample a token too, although that token is never fed to the model.
        continuations = [[*sequence[prefill_length:], 0] for sequence in sequences]
        tokens_by_step = [list(step_tokens) for step_tokens in zip(*continuations, strict=True)]
        self._call_workers("start_tessera_recording", tokens_by_step)
        prompts = [sequence[:prefill_length] for sequence in sequences]
        outputs = self._generate(prompts, _build_greedy_params(len(tokens_by_step)))
        if [list(output.outputs[0].token_ids) for output in outputs] != continuations:
            raise RuntimeError(f"vLLM did not decode the {len(sequences)} sequences in one batch and in order.")
        return self._call_workers("save_tessera_decode_logits", logits_path)

    def generate_greedy(self, prompt: list[int], token_count: int) -> list[int]:
        """Return the `token_count` tokens that greedy decoding appends to `prompt`."""
        (output,) = self._generate([prompt], _build_greedy_params(token_count))
        return list(output.outputs[0].token_ids)

    def score_continuations(self, requests: list[list[Any]]) -> list[ContinuationScore]:
        """Score `requests`, each of which has the fields of a `ScoringRequest`."""
        return tasks.score_continuations(self.llm, [ScoringRequest(*fields) for fields in requests])

    def generate_until(self, requests: list[list[Any]], tokenizer_directory: str) -> list[list[int]]:
        """Generate for `requests`, each of which has the fields of a `GenerationRequest`."""
        return tasks.generate_until(self.llm, [GenerationRequest(*fields) for fields in requests], tokenizer_directory)

    def collect_route_counts(self) -> list[RouteCounts]:
        """Return each rank's route counts since the last collection, and reset them."""
        return self._call_workers("collect_tessera_route_counts")


def serve_requests(server: object) -> None:
    """Call the methods of `server` that the client requests, until the client closes the socket."""
    with socket.socket(fileno=int(sys.argv[1])) as connection:
        for request in connection.makefile():
            method, *arguments = json.loads(request)
            result = getattr(server, method)(*arguments)
            connection.sendall(json.dumps(result).encode() + b"\n")


if __name__ == "__main__":
    serve_requests(EngineServer())
