"""The tracer finds a unit's rows through the operations that vLLM's weight loaders apply. It imports no vLLM."""

import pytest
import torch

from tessera.checkpoint.reader import Checkpoint
from tessera.errors import CheckError
from tessera.serving.vllm.tracing import LoadTracer

UNIT_NAME = "model.layers.0.mlp.up_proj"
SHAPE = (256, 128)


def trace_copy(directory, transform):
    """Copy `transform` of the unit's placeholder into a parameter, and return the slices that the tracer records."""
    with LoadTracer(Checkpoint(directory), torch.float32) as tracer:
        source = transform(dict(tracer.iter_source_tensors())[f"{UNIT_NAME}.weight"])
        parameter = torch.empty(source.shape, device="meta")
        parameter.copy_(source)
    return tracer.weight_slices[parameter.untyped_storage()]


@pytest.mark.parametrize(
    "transform",
    [
        lambda weight: weight[64:200, 32:96].to(torch.float64),
        lambda weight: weight.T.contiguous().T,
        lambda weight: weight.view(4, 32, 2, 128).transpose(1, 2).reshape(SHAPE)[128:],
        lambda weight: torch.cat([part.reshape(-1, 128) for part in weight.view(4, 64, 128).split([48, 16], 1)]),
        lambda weight: weight.view(4, 64, 128)[1:, 16:],
    ],
    ids=["shard", "transposed twice", "rotary permutation", "interleaved heads", "stack"],
)
def test_slices_select_the_elements_that_the_transform_does(encoded, transform):
    weight = torch.arange(256.0 * 128).view(SHAPE)
    expected = transform(weight).flatten(0, -2).float()
    actual = torch.zeros_like(expected)
    for parameter_row, unit_name, rows, columns in trace_copy(encoded, transform):
        assert unit_name == UNIT_NAME
        actual[parameter_row : parameter_row + len(rows)] = weight[rows][:, columns]
    assert torch.equal(actual, expected)


@pytest.mark.parametrize(
    "transform",
    [
        lambda weight: weight * 2,
        lambda weight: weight.T,
        lambda weight: weight.view(128, 256),
        lambda weight: weight.view(256, 2, 2, 32).transpose(1, 2).reshape(SHAPE),
    ],
    ids=["scaled", "transposed", "reshaped", "permuted columns"],
)
def test_other_transforms_are_rejected_by_name(encoded, transform):
    with pytest.raises(CheckError, match=f"rearranges {UNIT_NAME}"):
        trace_copy(encoded, transform)
