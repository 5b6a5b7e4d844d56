"""Detection of settings that evidence does not cover, on real `VllmConfig` objects."""

import json
import subprocess

import pytest

SETTINGS_SCRIPT = """
import json, sys
from vllm.engine.arg_utils import EngineArgs
from tessera.serving.vllm.settings import find_uncovered_settings
arguments = [EngineArgs(sys.argv[1], dtype="float32", **options) for options in json.loads(sys.argv[2])]
configs = [engine_arguments.create_engine_config() for engine_arguments in arguments]
print(json.dumps([find_uncovered_settings(config, "float32", False) for config in configs]))
"""


@pytest.mark.slow
def test_plugin_finds_the_settings_that_evidence_does_not_cover(encoded, vllm_python):
    cases = [
        ({"max_num_seqs": 4}, []),
        ({"hf_overrides": {"rms_norm_eps": 0.1}}, ["--hf-overrides"]),
        ({"enable_lora": True}, ["a LoRA"]),
        ({"speculative_config": {"method": "ngram", "num_speculative_tokens": 2}}, ["speculative decoding"]),
    ]
    options, expected = zip(*cases, strict=True)
    command = [vllm_python, "-P", "-c", SETTINGS_SCRIPT, encoded, json.dumps(options)]
    output = subprocess.check_output(command, text=True)
    assert json.loads(output.splitlines()[-1]) == list(expected)
