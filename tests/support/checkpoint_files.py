"""Helpers that write, read and edit checkpoint directories."""

import json

from safetensors.torch import load_file, save_file

import tessera

FAST_CALIBRATION = {"calibration_tokens": 1024}  # the same as the `encoded` fixture's


def read_directory(directory):
    """Return the bytes of each file under `directory`, by relative path."""
    return {str(path.relative_to(directory)): path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def read_config(directory):
    return json.loads((directory / "config.json").read_text())


def edit_tensors(directory, mutate):
    """Apply `mutate` to the dict of tensors in the model.safetensors of `directory`, and save the result."""
    path = directory / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    mutate(tensors)
    save_file(tensors, path, {"format": "pt"})


def decode_to_tensors(checkpoint, output_directory, **options):
    """Decode `checkpoint` to float32 in `output_directory`, and return its tensors."""
    tessera.decode(checkpoint, out=output_directory, dtype="float32", **options)
    return load_file(output_directory / "model.safetensors")


def encode_with_plan(model, plan, directory, **options):
    """Encode `model` under the dict `plan`, and return the checkpoint's path, which is inside `directory`."""
    (directory / "plan.json").write_text(json.dumps(plan))
    tessera.encode(model, plan=directory / "plan.json", out=directory / "out", **FAST_CALIBRATION, **options)
    return directory / "out"
