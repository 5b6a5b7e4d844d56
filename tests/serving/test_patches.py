from transformers import CONFIG_MAPPING, GPT2Config, LlamaConfig

from tessera.models.loading import load_config
from tessera.serving.vllm.patches import suspend_config_overrides


def test_config_class_that_vllm_registers_is_ignored_only_within_the_block(llama, monkeypatch):
    monkeypatch.setitem(CONFIG_MAPPING._extra_content, "llama", GPT2Config)
    with suspend_config_overrides():
        assert type(load_config(llama)) is LlamaConfig
    assert CONFIG_MAPPING["llama"] is GPT2Config
