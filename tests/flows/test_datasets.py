"""The text options of the commands, end to end."""

import shutil

import pytest

import tessera
from support.model_texts import TOKENIZER, UNLIMITED_BUDGET, generate_chats, write_records
from support.promoting import disable_text_sampling, specify_evaluation
from support.tiny import BASE_CONFIG
from tessera.errors import InputError
from tessera.flows.stages.text import MAX_OVERLAP
from tessera.models.sampling.default_text import DOMAIN_SHARES
from tessera.models.text.reader import TextReader
from tessera.models.text.tokens import compute_overlap


@pytest.mark.parametrize("is_rendered", [False, True])
def test_shared_system_prompt_is_not_overlap_but_shared_turns_are(llama, tmp_path, is_rendered):
    reader = TextReader(llama, BASE_CONFIG["vocab_size"])

    def read_contexts(seeds, responses_only):
        records = generate_chats(seeds)
        if is_rendered:
            records = ({"text": TOKENIZER.apply_chat_template(chat["messages"], tokenize=False)} for chat in records)
        return reader.read(write_records(tmp_path / "a.jsonl", records), UNLIMITED_BUDGET, "a", responses_only).contexts

    calibration = read_contexts(range(100), False)
    assert compute_overlap(read_contexts(range(100, 120), True), calibration) < MAX_OVERLAP
    assert compute_overlap(read_contexts(range(90, 110), True), calibration) == pytest.approx(0.5, abs=0.1)


@pytest.mark.slow
def test_chats_with_one_system_prompt_calibrate_and_evaluate(llama, tmp_path):
    calibration = write_records(tmp_path / "train.jsonl", generate_chats(range(40)))
    write_records(tmp_path / "test" / "part.jsonl", generate_chats(range(40, 60)))
    options = {"calibration": calibration, "calibration_tokens": 1024, "eval_text": tmp_path / "test"}
    tessera.encode(llama, rung="fp8@4", out=tmp_path / "out", calibration=calibration, calibration_tokens=1024)
    report = tessera.eval(tmp_path / "out", teacher=llama, **options)
    assert [(row["domain"], row["tokens"]) for row in report["domains"]] == [("test", 20 * 21)]
    assert report["decode"]["tokens"] > 16 * 15
    assert all(row["error"] > 0 for row in tessera.screen(llama, rungs="fp8@4", layers="1", **options)["methods"])


@pytest.mark.slow
def test_default_token_count_bounds_the_cost_of_long_prompts(llama, tmp_path):
    chats = list(generate_chats(range(1000)))
    for chat in chats:
        chat["messages"][-1]["content"] = "Y"
    options = {"model": llama, "eval_text": write_records(tmp_path / "a.jsonl", chats), "device": "cpu"}
    assert len(specify_evaluation(**options).file_tokens.sequences) == 8 * 8192 // 128
    assert specify_evaluation(eval_tokens=1500, **options).file_tokens.token_count == 1500


def test_model_too_large_to_sample_uses_the_packaged_text_if_it_has_a_tokenizer(llama, home, tmp_path, monkeypatch):
    disable_text_sampling(monkeypatch)
    without_tokenizer = shutil.copytree(llama, tmp_path / "model", ignore=shutil.ignore_patterns("token*", "*.jinja"))
    with pytest.raises(InputError, match=r"too large to sample calibration text.*tokenizer.*--calibration"):
        tessera.encode(without_tokenizer, rung="fp8@4", out=tmp_path / "out")
    assert tessera.Ledger().runs() == []
    assert tessera.encode(llama, rung="bf16@5", out=tmp_path / "out")["calibration_tokens"] == 16384
    result = tessera.eval(tmp_path / "out", teacher=llama)
    assert {row["domain"] for row in result["domains"]} == DOMAIN_SHARES.keys()
    assert result["kl_mean"] < 0.01


def test_calibration_accepts_a_hub_dataset(llama, home, tmp_path, monkeypatch):
    cache_directory = tmp_path / "hub/datasets--owner--name"
    for name, content in {"refs/main": "0" * 40, f"snapshots/{'0' * 40}/data/a.txt": "some text " * 99}.items():
        (cache_directory / name).parent.mkdir(parents=True)
        (cache_directory / name).write_text(content)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    result = tessera.encode(
        llama, rung="fp8@4", out=tmp_path / "out", calibration="hf://datasets/owner/name/data/a.txt"
    )
    assert result["calibration_tokens"] == 989
