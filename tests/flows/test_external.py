"""External checkpoints in `eval` and `--against`, with ones that llm-compressor wrote."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

import tessera
from support.hub_server import serve_hub
from support.local_server import serve_http
from support.promoting import run_promotion
from support.quantized_sources import quantize_model
from support.tasks import copy_llm_compressor_checkpoints
from support.tiny import edit_json, save_tiny_model
from tessera.checkpoint.external import open_any_checkpoint
from tessera.errors import InputError
from tessera.flows.formatting.reports import format_promotion
from tessera.flows.options.model_commands import PromoteOptions
from tessera.flows.pipelines.extend import resolve_request
from tessera.ledger import Ledger

pytest.importorskip("compressed_tensors")

TOKENS = torch.randint(256, (16, 16), generator=torch.Generator().manual_seed(0))


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    directory = copy_llm_compressor_checkpoints(tmp_path_factory.mktemp("external"))
    (directory / "text.jsonl").write_text("".join(json.dumps({"input_ids": row}) + "\n" for row in TOKENS.tolist()))
    return directory


def evaluate_checkpoint(models, checkpoint, **options):
    return tessera.eval(checkpoint, teacher=models / "source", eval_text=models / "text.jsonl", **options)


@torch.no_grad()
def compute_int4_kl(models):
    """Unpack the int4 weights without compressed-tensors, and compute the KL without Tessera."""
    model = AutoModelForCausalLM.from_pretrained(models / "source", dtype=torch.float32)
    log_p = model(TOKENS).logits.log_softmax(-1)
    tensors = load_file(models / "gptq" / "model.safetensors")
    for name, module in model.named_modules():
        if (words := tensors.get(f"{name}.weight_packed")) is not None:
            levels = (words[..., None] >> torch.arange(0, 32, 4) & 15).flatten(1) - 8
            module.weight.copy_(levels * tensors[f"{name}.weight_scale"].float().repeat_interleave(64, 1))
    return (log_p.exp() * (log_p - model(TOKENS).logits.log_softmax(-1))).sum(-1).mean().item()


def test_each_format_is_recorded_under_its_own_digest_and_attests_nothing(models, home, cli):
    reports = {name: evaluate_checkpoint(models, models / name) for name in ("source", "fp8", "gptq")}
    assert reports["source"]["kl_mean"] < 1e-6 < reports["fp8"]["kl_mean"] < reports["gptq"]["kl_mean"]
    assert reports["gptq"]["kl_mean"] == pytest.approx(compute_int4_kl(models), rel=1e-3)
    rows = Ledger().sql("SELECT name, format, checkpoint, file_bytes, kl_mean, model FROM baselines ORDER BY kl_mean")
    formats = ["BF16", "compressed-tensors float-quantized", "compressed-tensors pack-quantized"]
    assert [tuple(row.values()) for row in rows] == [
        (
            name,
            label,
            report["digest"],
            (models / name / "model.safetensors").stat().st_size,
            report["kl_mean"],
            "source",
        )
        for (name, report), label in zip(reports.items(), formats, strict=True)
    ]
    for view in ("builds", "standings", "checkpoints", "rungs", "evidence"):
        assert not Ledger().sql(f"FROM {view}")
    assert cli("release", models / "gptq", "--alias", "prod", "--why", "test")[0] == 2
    assert cli("promote", models / "source", "--checkpoint", models / "gptq")[0] == 2
    assert str(models) not in json.dumps(Ledger().sql("SELECT inputs, result FROM receipts WHERE kind <> 'run'"))


def test_digest_follows_the_weights_and_settings_but_not_the_directory(models, tmp_path):
    copy = shutil.copytree(models / "gptq", tmp_path / "copy")
    (copy / "notes.txt").write_text("private")
    opened = open_any_checkpoint(str(copy))
    assert opened.digest == open_any_checkpoint(str(models / "gptq")).digest
    edit_json(copy / "config.json", rms_norm_eps=1e-3)
    assert opened.is_modified
    assert open_any_checkpoint(str(copy)).digest != opened.digest


def test_hub_names_have_the_digests_of_their_directories_and_nothing_is_printed(models, encoded, tmp_path, capsys):
    directory = shutil.copytree(models / "gptq", tmp_path / "gptq")
    edit_json(directory / "quantize_config.json", bits=4)
    with serve_hub(tmp_path / "cache") as hub:
        hub.add_directory("owner/int4", directory)
        hub.add_directory("owner/trellis", encoded)
        digests = [open_any_checkpoint(name).digest for name in ("owner/int4", "owner/trellis")]
        hub.requests.clear()
        capsys.readouterr()
        report = evaluate_checkpoint(models, "owner/int4")
        assert (hub.requests, capsys.readouterr()) == ([], ("", ""))
    assert digests == [open_any_checkpoint(str(path)).digest for path in (directory, encoded)]
    assert (report["name"], report["digest"]) == ("owner/int4", digests[0])


def test_block_scaled_fp8_with_a_partial_block_has_the_kl_of_its_dequantized_weights(tmp_path):
    source = save_tiny_model("llama", tmp_path / "source", intermediate_size=200, num_hidden_layers=1)
    quantize_model(shutil.copytree(source, tmp_path / "fp8"), "fp8_block", tmp_path / "dequantized")
    reports = [tessera.eval(tmp_path / name, teacher=source, eval_tokens=128) for name in ("fp8", "dequantized")]
    assert reports[0]["format"] == "fp8"
    assert reports[0]["kl_mean"] == pytest.approx(reports[1]["kl_mean"], rel=0.02)


def test_endpoint_bounds_are_recorded_under_the_external_digest(models, home):
    def build_response(path):
        if path.endswith("models"):
            return 200, {}, {"data": [{"id": "int4"}]}
        position_count = next(position_counts)
        return 200, {}, {"choices": [{"logprobs": {"top_logprobs": [None, *[{"token_id:5": -1.0}] * position_count]}}]}

    position_counts = iter([1, *[TOKENS.shape[1]] * len(TOKENS)])  # the client first probes with one token
    with serve_http(build_response) as url:
        report = evaluate_checkpoint(models, models / "gptq", endpoint=url, top_k=1)
    rows = Ledger().sql("SELECT name, file_bytes, kl_lower FROM bounds JOIN external_checkpoints USING (checkpoint)")
    assert rows == [{"name": "gptq", "file_bytes": report["file_bytes"], "kl_lower": report["kl_lower"]}]
    assert not Ledger().sql("FROM evidence")


def test_against_an_external_checkpoint_is_limited_by_the_policy_and_shown_on_the_card(llama, home, tmp_path):
    directory = quantize_model(shutil.copytree(llama, tmp_path / "current"), "fp8_block")
    policy = tmp_path / "policy.toml"
    options = {"rung": "fp8@3", "policy": policy, "against": str(directory)}
    policy.write_text("against_ceiling = 1")
    report = run_promotion(llama, **options)
    assert (report["verdict"], "times that of current" in report["reason"]) == ("fail", True)
    assert "baseline current" in format_promotion(report)

    policy.write_text("against_ceiling = 1000")
    report = run_promotion(llama, **options)
    assert (report["verdict"], report["attested"]["checkpoints"]) == ("pass", [report["digest"]])
    assert report["arms"]["baseline"]["digest"] not in json.dumps(Ledger().build_attestations())
    tessera.release(report["checkpoint"], alias="prod", why="test", policy=policy, engine="torch")
    assert "| current (fp8)" in (home / "releases" / report["digest"] / "README.md").read_text()


@pytest.mark.slow
def test_against_llm_compressors_checkpoint_gives_the_ratio_on_the_same_text(models):
    options = {"eval_text": models / "text.jsonl", "eval_tokens": None, "against": str(models / "gptq")}
    report = run_promotion(models / "source", rung="fp8@4", **options)
    assert report["against_ratio"] == pytest.approx(report["kl_mean"] / compute_int4_kl(models), rel=1e-3)


def test_relative_against_directory_is_recorded_as_an_absolute_path(models, monkeypatch):
    monkeypatch.chdir(models)
    request = resolve_request(PromoteOptions.parse({"model": "source", "rung": "fp8@4", "against": "gptq"}))
    assert request.options.against == str(models / "gptq")


def swap_tokens(directory):
    tokenizer = json.loads((directory / "tokenizer.json").read_text())
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary.update(a=vocabulary["b"], b=vocabulary["a"])
    edit_json(directory / "tokenizer.json", **tokenizer)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: (path / "model.safetensors").write_bytes(b"version https://git-lfs"), "Download the file again"),
        (lambda path: (path / "model.safetensors").rename(path / "pytorch_model.bin"), "never pickles"),
        (lambda path: (path / "config.json").unlink(), "is not a checkpoint"),
        (lambda path: edit_json(path / "config.json", vocab_size=301), "another vocabulary"),
        (swap_tokens, "another vocabulary"),
        (lambda path: edit_json(path / "config.json", quantization_config={"quant_method": "new"}), "does not support"),
        (lambda path: edit_json(path / "config.json", quantization_config={"quant_method": "awq"}), "--engine vllm"),
        (lambda path: edit_json(path / "config.json", quantization_config=None), "no quantization"),
    ],
)
def test_unusable_checkpoint_is_refused_with_its_cause(models, tmp_path, damage, message):
    damage(copy := shutil.copytree(models / "fp8", tmp_path / "copy"))
    with pytest.raises(InputError, match=message):
        evaluate_checkpoint(models, copy)


def test_policy_limits_the_file_size_and_cannot_limit_the_memory(models, tmp_path):
    policy = tmp_path / "policy.toml"
    policy.write_text("file_bytes_ceiling = 70000")
    verdicts = [evaluate_checkpoint(models, models / name, policy=policy)["verdict"] for name in ("gptq", "fp8")]
    assert verdicts == ["pass", "fail"]
    policy.write_text("memory_bytes_ceiling = 70000")
    with pytest.raises(InputError, match="Use file_bytes_ceiling"):
        evaluate_checkpoint(models, models / "gptq", policy=policy)
