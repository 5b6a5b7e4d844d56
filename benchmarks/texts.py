"""The texts that quality is measured on, written as JSON Lines of token ids."""

import json
import sysconfig
from pathlib import Path

from transformers import AutoTokenizer

from tessera.models.source import locate_model

WINDOW = 1024


def write_texts(model, corpus: Path, output_directory: Path):
    """Write each text into `output_directory` with the tokenizer of `model`, and return the paths by name.

    `corpus` is a directory with wikitext2-test.txt and wikitext2-valid.txt.

    standard: the test split, tokenized whole, cut into windows of 1,024, indices 0, 10, ..., 230.
    code: the same windows of the Python standard library's top-level modules from n to z.
    tuning: 24 windows of the validation split that no calibration uses. Tune on this, never on `standard`.
    corpus: 128 other windows of that split. mixed: 96 of those, and 32 of the modules from a to m.
    """
    tokenizer = AutoTokenizer.from_pretrained(locate_model(model))

    def read_windows(files):
        ids = tokenizer.encode("".join(path.read_text() for path in files), add_special_tokens=False, verbose=False)
        return [ids[start : start + WINDOW] for start in range(0, len(ids) - WINDOW + 1, WINDOW)]

    stdlib_directory = Path(sysconfig.get_paths()["stdlib"])
    validation = read_windows([corpus / "wikitext2-valid.txt"])
    calibration_code = read_windows(sorted(stdlib_directory.glob("[a-m]*.py")))
    texts = {
        "standard": read_windows([corpus / "wikitext2-test.txt"])[:231:10],
        "code": read_windows(sorted(stdlib_directory.glob("[n-z]*.py")))[:231:10],
        "tuning": validation[1::2][::5][:24],
        "corpus": validation[::2][:128],
        "mixed": validation[::2][:96] + calibration_code[:: len(calibration_code) // 32][:32],
    }
    paths = {name: output_directory / f"{name}.jsonl" for name in texts}
    for name, sequences in texts.items():
        paths[name].write_text("".join(json.dumps({"input_ids": ids}) + "\n" for ids in sequences))
    return paths
