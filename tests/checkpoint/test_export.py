"""What `tessera encode` writes: its size, its determinism, and the files that it copies."""

import shutil
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file

import tessera
from support.checkpoint_files import FAST_CALIBRATION, edit_tensors, read_config, read_directory
from support.tiny import build_tiny_model, generate_prose, save_model
from tessera.errors import FormatError
from tessera.format import accountant


def list_file_names(directory):
    return {path.name for path in directory.iterdir()}


def test_unaligned_shapes_are_written_at_priced_size(tmp_path):
    model = save_model(build_tiny_model(hidden_size=288, intermediate_size=172, vocab_size=1001), tmp_path / "model")
    plan = tmp_path / "plan.json"
    plan.write_text('{"default": "fp8@3.3", "units": {"*.k_proj": "fp8@5", "*.mlp.*": "bf16@9", "*.o_proj": "keep"}}')
    price = tessera.price(model, plan=plan)
    tessera.encode(model, plan=plan, out=tmp_path / "out", **FAST_CALIBRATION)
    stored = load_file(tmp_path / "out/model.safetensors")
    assert price["file_bytes"] == sum(path.stat().st_size for path in (tmp_path / "out").glob("*.safetensors"))
    assert price["encoded_bytes"] == sum(tensor.nbytes for name, tensor in stored.items() if name.endswith(".unit"))
    assert price["encoded_bytes"] + price["kept_bytes"] == sum(tensor.nbytes for tensor in stored.values())
    assert price.pop("source_file_bytes") == (model / "model.safetensors").stat().st_size
    assert price.items() <= tessera.inspect(tmp_path / "out").items()


def test_sharded_output_has_priced_size_and_same_kl(llama, encoded, tmp_path, monkeypatch):
    monkeypatch.setattr(accountant, "SHARD_BYTES", 100000)
    report = tessera.encode(llama, rung="fp8@4", out=tmp_path / "out", **FAST_CALIBRATION)
    assert len(list((tmp_path / "out").glob("model-*.safetensors"))) > 2
    assert report["file_bytes"] == sum(path.stat().st_size for path in (tmp_path / "out").glob("*.safetensors"))
    kl_means = [
        tessera.eval(directory, teacher=llama, eval_tokens=256)["kl_mean"] for directory in (tmp_path / "out", encoded)
    ]
    assert kl_means[0] == kl_means[1]


def test_export_fails_if_size_differs_from_price_by_one_byte(llama, tmp_path, monkeypatch):
    compute_actual_bytes = accountant.compute_unit_bytes
    monkeypatch.setattr(accountant, "compute_unit_bytes", lambda *arguments: compute_actual_bytes(*arguments) + 1)
    with pytest.raises(FormatError, match="was priced at"):
        tessera.encode(llama, rung="fp8@4", out=tmp_path / "out", **FAST_CALIBRATION)
    assert not (tmp_path / "out").exists()


def test_side_files_are_copied_but_other_weights_and_secrets_are_not(llama, tmp_path):
    model = shutil.copytree(llama, tmp_path / "my model")
    for name in (
        "README.md",
        "tokenizer.bin",
        "preprocessor_config.json",
        "processor_config.json",
        "Icon\r",
        "additional_chat_templates/tools.jinja",
        "pytorch_model.bin",
        ".env",
        "onnx/model.onnx",
    ):
        (model / name).parent.mkdir(exist_ok=True)
        (model / name).write_bytes(b"\xef\xbb\xbfas it is\r\n")
    (model / "private.txt").write_text(generate_prose(0), encoding="utf-8")
    tessera.encode(model, rung="fp8@4", out=tmp_path / "out", calibration=model / "private.txt", **FAST_CALIBRATION)
    source_files = read_directory(model)
    output_files = read_directory(tmp_path / "out")
    assert {"chat_template.jinja", "tokenizer.json", "generation_config.json"} < set(source_files)
    changed_names = {name for name in source_files if source_files[name] != output_files.get(name)}
    assert changed_names == {
        "config.json",
        "private.txt",
        "Icon\r",
        "model.safetensors",
        "pytorch_model.bin",
        ".env",
        "onnx/model.onnx",
    }
    config = read_config(tmp_path / "out")
    assert config.pop("quantization_config")["quant_method"] == "tessera"
    assert "import tessera.transformers" in config.pop("transformers_weights")
    assert config == read_config(model)


def test_only_loader_files_licence_and_model_card_are_copied(cli, llama, encoded, tmp_path):
    model = shutil.copytree(llama, tmp_path / "model")
    private_names = [
        "data/train.jsonl",
        "license_key.txt",
        "secrets.env",
        "token.json",
        "train.log",
        "train.py",
        "wandb/a",
    ]
    public_names = {"LICENSE", "NOTICE.txt", "README.md", "modeling_tiny.py"}
    for name in (*private_names, *public_names):
        (model / name).parent.mkdir(exist_ok=True)
        (model / name).touch(0o600)
    _, output, _ = cli("encode", model, "--rung", "fp8@4", "--calibration-tokens", 1024, "--out", tmp_path / "out")
    assert list_file_names(tmp_path / "out") == list_file_names(encoded) | public_names
    assert "data/, license_key.txt, secrets.env, token.json, train.log, train.py, wandb/" in output


def test_encoding_in_new_home_gives_same_bytes(llama, encoded, home, tmp_path):
    report = tessera.encode(llama, rung="fp8@4", out=tmp_path / "out", **FAST_CALIBRATION)
    assert not any(stage["reused"] for stage in report["stages"])
    assert read_directory(tmp_path / "out") == read_directory(encoded)


def test_source_dtype_and_sharding_do_not_change_units(tmp_path):
    outputs = []
    for dtype, shard_size in ((torch.bfloat16, "1GB"), (torch.float16, "1GB"), (torch.float32, "300KB")):
        rounded_model = build_tiny_model().half().bfloat16()  # exact in all three types
        model = save_model(rounded_model.to(dtype), tmp_path / str(dtype), max_shard_size=shard_size)
        tessera.encode(model, rung="fp8@4", out=model / "out", calibration_tokens=256)
        outputs.append(
            {name: tensor.float().tolist() for name, tensor in load_file(model / "out/model.safetensors").items()}
        )
    assert outputs[0] == outputs[1] == outputs[2]


def test_tied_embeddings_are_stored_once(tmp_path):
    model = save_model(build_tiny_model(tie_word_embeddings=True), tmp_path / "model")
    tied_price = tessera.price(model, rung="fp8@4")
    edit_tensors(
        model, lambda tensors: tensors.update({"lm_head.weight": tensors["model.embed_tokens.weight"].clone()})
    )
    report = tessera.encode(model, rung="fp8@4", out=tmp_path / "out", **FAST_CALIBRATION)
    assert report["file_bytes"] == tied_price["file_bytes"]
    assert "lm_head.weight" not in load_file(tmp_path / "out/model.safetensors")
    assert read_config(tmp_path / "out")["tie_word_embeddings"]
    assert tessera.eval(tmp_path / "out", teacher=model, eval_tokens=256)["kl_mean"] < 0.05


def test_head_that_differs_from_its_tied_embedding_is_untied(tmp_path):
    model = save_model(build_tiny_model(tie_word_embeddings=True), tmp_path / "model")
    edit_tensors(
        model, lambda tensors: tensors.update({"lm_head.weight": tensors["model.embed_tokens.weight"].flip(0)})
    )
    tessera.encode(model, rung="bf16@6", include=["head"], out=tmp_path / "out", **FAST_CALIBRATION)
    assert tessera.eval(tmp_path / "out", teacher=model, eval_tokens=256)["kl_mean"] < 0.003
    assert not read_config(tmp_path / "out")["tie_word_embeddings"]


def test_transformers_raises_unless_tessera_is_imported(encoded):
    script = "import sys, transformers; transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1])"
    result = subprocess.run([sys.executable, "-c", script, encoded], capture_output=True, text=True)
    assert (result.returncode, "import tessera.transformers" in result.stderr.splitlines()[-1]) == (1, True)
