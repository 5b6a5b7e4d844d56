"""Local lm-eval tasks with generated data, and the checkpoints that llm-compressor wrote."""

import json
import random
import shutil
from pathlib import Path

import yaml

from support.tiny import build_byte_tokenizer

LLM_COMPRESSOR_DIRECTORY = Path(__file__).parents[1] / "data" / "llm_compressor"
MEAN_METRIC = {"aggregation": "mean", "higher_is_better": True}
CHOICE_TASK = {
    "output_type": "multiple_choice",
    "doc_to_text": "Q: {{question}}\nA:",
    "doc_to_choice": "choices",
    "doc_to_target": "label",
    "metric_list": [{"metric": "acc", **MEAN_METRIC}, {"metric": "acc_norm", **MEAN_METRIC}],
}
TASKS = {
    "choice": CHOICE_TASK | {"num_fewshot": 1, "fewshot_split": "test"},
    "Letter": CHOICE_TASK | {"doc_to_choice": ["a", "b", "c"], "metric_list": [{"metric": "acc", **MEAN_METRIC}]},
    "generate": {
        "output_type": "generate_until",
        "doc_to_text": "{{question}}",
        "doc_to_target": "{{choices[0]}}",
        "generation_kwargs": {"until": list("0123456789abcdefghij"), "max_gen_toks": 10},
        "metric_list": [{"metric": "exact_match", **MEAN_METRIC}, {"metric": "chrf"}],
    },
    "perplexity": {"output_type": "loglikelihood_rolling", "doc_to_text": "", "doc_to_target": "{{question}}"},
}


def write_task(directory, name, settings, document_count=24):
    """Write the task `name` with `settings` into `directory`, with `document_count` random documents."""
    generator = random.Random(name)

    def generate_word(min_length, max_length):
        return "".join(generator.choices("abcdefgé", k=generator.randint(min_length, max_length)))

    documents = [
        {"question": generate_word(5, 20), "choices": [generate_word(2, 4) for _ in range(3)], "label": index % 3}
        for index in range(document_count)
    ]
    data_path = directory / f"{name}.jsonl"
    data_path.write_text("".join(json.dumps(document) + "\n" for document in documents))
    dataset = {"data_files": {"test": str(data_path)}, "cache_dir": str(directory / "cache")}
    config = {"task": name, "dataset_path": "json", "dataset_kwargs": dataset, "test_split": "test"} | settings
    (directory / f"{name}.yaml").write_text(yaml.safe_dump(config))


def write_tasks(directory):
    """Write TASKS, and the group `both` of the two multiple-choice tasks. Return `directory`."""
    for name, settings in TASKS.items():
        write_task(directory, name, settings, 36 if name == "Letter" else 24)
    group = {"group": "both", "task": ["choice", "Letter"], "aggregate_metric_list": [{"metric": "acc"}]}
    (directory / "both.yaml").write_text(yaml.safe_dump(group))
    return directory


def copy_llm_compressor_checkpoints(directory):
    """Copy the models `source`, `gptq` and `fp8` into `directory`, each with the byte tokenizer. Return `directory`."""
    for name in ("source", "gptq", "fp8"):
        build_byte_tokenizer().save_pretrained(shutil.copytree(LLM_COMPRESSOR_DIRECTORY / name, directory / name))
    return directory
