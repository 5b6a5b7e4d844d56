"""Building a weightless model."""

from support.architectures import build_architecture_config
from tessera.models.placement import build_meta_model


def test_parameters_larger_than_memory_are_not_allocated(tmp_path):
    config = build_architecture_config("qwen3_moe", num_experts=2**10, moe_intermediate_size=2**22)
    config.save_pretrained(tmp_path)
    model = build_meta_model(tmp_path)
    assert max(parameter.nbytes for parameter in model.parameters()) > 2**40
    assert not any(buffer.is_meta for buffer in model.buffers())
