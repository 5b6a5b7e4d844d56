"""Records, chats and sampled text for the tests of tessera.models."""

import json
import random

import torch

from support.tiny import build_byte_tokenizer, generate_prose
from tessera.models.loading import load_config, load_model
from tessera.models.sampling.default_text import sample_default_text
from tessera.models.sampling.scripts import Vocabulary
from tessera.models.text.windows import TokenBudget

CPU = torch.device("cpu")
END_TOKEN = 256
TOKENIZER = build_byte_tokenizer()
UNLIMITED_BUDGET = TokenBudget(10**6, 1024)
SYSTEM_PROMPT = generate_prose(999, 200)[:700]
MESSAGES = [
    {"role": "system", "content": "Be brief"},
    {"role": "user", "content": "Hi"},
    {"role": "assistant", "content": "Hi"},
    {"role": "user", "content": "Add\n\n1+1"},
    {"role": "assistant", "content": "2"},
]
TOOL_TEMPLATE = (
    "{{ tools | tojson }}{% for m in messages %}<{{ m.role }}>{{ m.content }}"
    "{% for call in m.tool_calls %}{{ call.function.name }}{{ call.function.arguments | tojson }}{% endfor %}"
    "</>{% endfor %}{% if add_generation_prompt %}<assistant>{% endif %}"
)


def format_json_lines(records):
    return "".join(json.dumps(record) + "\n" for record in records)


def write_records(path, records):
    """Write `records` as JSON Lines, and return `path`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(format_json_lines(records))
    return path


def decode_sequences(text):
    """Return the sequences of `text` as sorted strings."""
    return sorted(TOKENIZER.decode(sequence) for sequence in text.sequences)


def decode_targets(text):
    """Return, for each sequence of `text`, the string of the tokens whose predictions are scored."""
    pairs = zip(text.sequences, text.masks, strict=True)
    return [TOKENIZER.decode(sequence[1:][mask[:-1]]) for sequence, mask in pairs]


def generate_chats(seeds):
    """Yield one record per seed, with SYSTEM_PROMPT and a random question and answer of 20 letters each."""
    for seed in seeds:
        generator = random.Random(seed)
        question, answer = ("".join(generator.choices(letters, k=20)) for letters in ("klmnop", "UVWXYZ"))
        contents = {"system": SYSTEM_PROMPT, "user": question, "assistant": answer}
        yield {"messages": [{"role": role, "content": content} for role, content in contents.items()]}


def build_vocabulary(directory):
    """Build the Vocabulary of the model in `directory`, with the byte tokenizer."""
    return Vocabulary(load_config(directory), build_byte_tokenizer())


def sample_text(directory, vocabulary, layout, seed=1):
    """Sample the default text from the model in `directory`, on the CPU."""
    return sample_default_text(load_model(directory, CPU), vocabulary, layout, seed, lambda _: None)
