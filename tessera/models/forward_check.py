"""Compare layer-wise execution with the model's own forward pass, so that no architecture gets a wrong teacher."""

from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from tessera.models.experts import UnrolledExperts, is_stacked_experts
from tessera.models.layerwise import LayerwiseModel
from tessera.models.loading import compute_logits

# Both sides compute the same function in float32, so they differ only by the order of additions.
MAX_RELATIVE_ERROR = 1e-4


def _require_close(actual: Tensor, expected: Tensor, description: str) -> None:
    """Raise ValueError, with `description` and the relative error, if that exceeds MAX_RELATIVE_ERROR."""
    relative_error = (actual - expected).norm() / expected.norm()
    if relative_error > MAX_RELATIVE_ERROR:  # False for NaN, which calibration and evaluation report with its cause
        raise ValueError(f"{description} by {relative_error:.2%}")


def _check_unrolled_experts(module: nn.Module, args: Any, kwargs: Any, output: Tensor) -> None:
    """A forward hook for stacked experts. Compared here, a rounding error cannot change a later router's choice."""
    _require_close(UnrolledExperts(module)(*args, **kwargs), output, "its unrolled experts differ from its own")


def _compute_both_logits(model: LayerwiseModel, tokens: Tensor) -> tuple[Tensor, Tensor]:
    """Return the layer-wise logits of `tokens` and the model's own. Each layer is loaded once, when it is called."""
    state, calls = model.trace_layers(tokens)
    # As in the whole model, these layers share the objects that their constructors were given.
    memo: dict[int, Any] = {}
    reference_layers = {index: model.copy_meta_layer(index, memo) for index in range(len(calls))}
    del memo

    def run_layer(layer_index: int, /, *args: Any, **kwargs: Any) -> Any:
        reference_layer = reference_layers.pop(layer_index)
        model.load_layer_weights(layer_index, reference_layer)
        layer = model.copy_meta_layer(layer_index)
        layer.load_state_dict(reference_layer.state_dict(), assign=True)
        calls[layer_index](layer, state)  # calibration repeats calls, so they must have no side effect
        calls[layer_index].advance_state(layer, state)
        with ExitStack() as hooks:
            for module in filter(is_stacked_experts, reference_layer.modules()):
                hooks.enter_context(module.register_forward_hook(_check_unrolled_experts, with_kwargs=True))
            return reference_layer(*args, **kwargs)

    with model.replace_layer_forwards(run_layer):
        expected = compute_logits(model.model, tokens)
    # Evaluation applies the head to each position as a sequence of its own.
    hidden_states = model.pack_final_state(state).flatten(0, 1)[:, None]
    return model.compute_logits(tokens.view(-1, 1), hidden_states).view_as(expected), expected


@torch.no_grad()
def validate_layerwise_execution(model: LayerwiseModel) -> None:
    """Check on a few tokens that `model` gives the logits of its own forward pass. One layer is in memory at a time.

    Raises:
        InputError: The logits differ, a layer cannot run by itself, or the model is not causal.
    """
    with model.refuse_on_error():
        logits, expected = _compute_both_logits(model, model.create_probe_tokens())
        _require_close(logits, expected, "its layer-wise logits differ from its own")
        _require_close(expected[0, 0], expected[1, 0], "it is not causal, as later tokens change the first logits")
