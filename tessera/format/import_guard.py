"""The entry of a checkpoint's config that stops Transformers unless Tessera's quantizer is registered.

For an unknown `quant_method` Transformers only warns, and gives the encoded modules random weights. It does raise
if `transformers_weights` names no safetensors file, and quotes the value. The quantizer removes the entry before
Transformers reads it.
"""

from collections.abc import Callable, Mapping
from typing import Any

GUARD_KEY = "transformers_weights"
# Checkpoints store this text, so changing it changes their digests.
GUARD_VALUE = "this is a Tessera checkpoint, so run `import tessera.transformers` before loading it"
# To load the decoder without its multimodal wrapper, Transformers replaces the config by one of these sub-configs.
DECODER_CONFIG_KEYS = ("text_config", "thinker_config")


def list_loadable_configs(config: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    """Return `config`, and each sub-config that Transformers may load a model from."""
    sub_configs = (config[key] for key in DECODER_CONFIG_KEYS if isinstance(config.get(key), dict))
    return [config, *(found for sub_config in sub_configs for found in list_loadable_configs(sub_config))]


def _map_decoder_configs(config: Mapping[str, Any], function: Callable[[Any], dict[str, Any]]) -> dict[str, Any]:
    return {
        key: function(value) if key in DECODER_CONFIG_KEYS and isinstance(value, dict) else value
        for key, value in config.items()
    }


def add_import_guard(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return a copy of `config` in which it and its decoder's sub-configs have the guard entry."""
    return _map_decoder_configs(config, add_import_guard) | {GUARD_KEY: GUARD_VALUE}


def remove_import_guard(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return a copy of `config` without the guard entries. Any other value of `GUARD_KEY` is preserved."""
    entries = _map_decoder_configs(config, remove_import_guard).items()
    return {key: value for key, value in entries if (key, value) != (GUARD_KEY, GUARD_VALUE)}
