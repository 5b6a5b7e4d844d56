"""Time `eval` of an external checkpoint, with and without tasks, beside lm-eval's own Transformers backend.

Prints a Markdown table of CPU seconds on one thread. Each run of Tessera has an empty home.
"""

import argparse
import json
import os
import random
import resource
import subprocess
import sys
import tempfile
from pathlib import Path

os.environ |= {"OMP_NUM_THREADS": "1", "HF_UPDATE_DOWNLOAD_COUNTS": "0", "TQDM_DISABLE": "1"}

import lm_eval
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager

import tessera
import tessera.flows.pipelines.evaluate  # imported here to exclude that from the function's time

PROMPT_WORD_COUNT = 12
PEER_BATCH_SIZE = 32
EVALUATION_TOKENS = 256
TASKS = {
    "choice": {"output_type": "multiple_choice", "doc_to_choice": "choices", "doc_to_target": "label"},
    "continuation": {
        "output_type": "generate_until",
        "doc_to_target": "{{choices[label]}}",
        "generation_kwargs": {"until": [".", ","], "max_gen_toks": 16},
    },
}


def write_tasks(text_path, document_count, directory):
    """Write TASKS, which ask for the next word after prompts from `text_path`: among four choices, and freely."""
    generator = random.Random(0)
    words = text_path.read_text().split()
    documents = []
    for start in generator.sample(range(len(words) - PROMPT_WORD_COUNT), document_count):
        *prompt, answer = words[start : start + PROMPT_WORD_COUNT + 1]
        documents.append({"prompt": " ".join(prompt), "choices": [answer, *generator.sample(words, 3)], "label": 0})
    data_path = directory / "documents.jsonl"
    data_path.write_text("".join(json.dumps(document) + "\n" for document in documents))
    dataset = {"data_files": {"test": str(data_path)}, "cache_dir": str(directory / "cache")}
    shared = {"dataset_path": "json", "dataset_kwargs": dataset, "test_split": "test", "doc_to_text": "{{prompt}}"}
    for name, settings in TASKS.items():
        (directory / f"{name}.yaml").write_text(json.dumps({"task": name} | shared | settings))


def measure_cpu_seconds(function):
    def get_total():
        return sum(sum(resource.getrusage(who)[:2]) for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))

    start = get_total()
    function()
    return get_total() - start


def measure_row(source, checkpoint, text_path, directory):
    """Return the CPU seconds of each column, for the tasks in `directory`."""
    options = {"teacher": source, "eval_text": text_path, "eval_tokens": EVALUATION_TOKENS, "engine": "torch"}
    task_options = {"tasks": ",".join(TASKS), "task_path": directory}

    def call_function(**more_options):
        tessera.eval(checkpoint, home=tempfile.mkdtemp(dir=directory), **options, **more_options)

    def run_command():
        flags = [f"--{name.replace('_', '-')}={value}" for name, value in (options | task_options).items()]
        environment = os.environ | {"TESSERA_HOME": tempfile.mkdtemp(dir=directory)}
        command = [sys.executable, "-m", "tessera", "eval", checkpoint, *flags]
        subprocess.run(command, env=environment, capture_output=True, check=True)

    def call_peer():
        manager = TaskManager(include_path=directory, include_defaults=False)
        for name in (source, checkpoint):
            model = HFLM(name, dtype="float32", device="cpu", batch_size=PEER_BATCH_SIZE)
            lm_eval.evaluate(model, manager.load(list(TASKS)), bootstrap_iters=0, log_samples=False)

    call_function(task_limit=1, **task_options)  # warms the lazy imports and the dataset's cache
    functions = (call_function, lambda: call_function(**task_options), run_command, call_peer)
    return list(map(measure_cpu_seconds, functions))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source")
    parser.add_argument("checkpoint", help="one that Transformers loads without Tessera")
    parser.add_argument("text", type=Path, help="plain text, for the KL and the tasks' documents")
    parser.add_argument("--documents", type=int, nargs="+", default=[50, 1000], help="in each of the two tasks")
    arguments = parser.parse_args()

    print("| Documents | Function, no tasks | Function | Command | lm-eval |\n|---|---|---|---|---|")
    for count in arguments.documents:
        with tempfile.TemporaryDirectory() as scratch:
            write_tasks(arguments.text, count, Path(scratch))
            seconds = measure_row(arguments.source, arguments.checkpoint, arguments.text, Path(scratch))
        print(f"| {count:,} | {' | '.join(f'{value:.1f}' for value in seconds)} |", flush=True)
