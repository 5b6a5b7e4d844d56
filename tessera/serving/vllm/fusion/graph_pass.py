"""An Inductor pass that replaces each chain of encoded layers, norms and gates with one `tessera::chain` op.

In a Llama layer, the chain runs from `o_proj` through the MLP to the next layer's `qkv_proj`.
"""

from dataclasses import dataclass, field
from operator import getitem
from typing import Any

import torch
from torch.fx import Graph, Node

import tessera.serving.vllm.fusion.ops  # noqa: F401 (registers the ops)

OPS = torch.ops.tessera
RESHAPE = torch.ops.aten.reshape.default


def _insert_call(graph: Graph, successor: Node, op: Any, *arguments: Any) -> tuple[Node, Node]:
    """Insert a call of `op`, which returns two tensors, before `successor`. Return the nodes of those tensors."""
    with graph.inserting_before(successor):
        call = graph.call_function(op, arguments)
        first, second = (graph.call_function(getitem, (call, index)) for index in range(2))
    fake_arguments = torch.fx.map_arg(arguments, lambda node: node.meta["val"])
    with fake_arguments[0].fake_mode:
        call.meta["val"] = op(*fake_arguments)
    first.meta["val"], second.meta["val"] = call.meta["val"]
    return first, second


def _describe_layout(value: Any) -> object:
    """Return what must be equal for one tensor to stand for another. Comparing symbolic sizes would add guards."""
    tensor = value.meta["val"] if isinstance(value, Node) else None
    return tensor is not None and (str(tensor.shape), str(tensor.stride()), tensor.dtype)


def _hoist_reshapes(graph: Graph) -> None:
    """Reshape each layer's input instead of its output, which cancels the flattening in vLLM's Transformers backend."""
    layer: Any
    for layer in graph.find_nodes(op="call_function", target=OPS.part.default):
        output = next(iter(layer.users))
        if len(layer.users) > 1 or output.target is not RESHAPE or max(output.all_input_nodes) is not layer:
            continue
        *leading_sizes, row_count = output.meta["val"].shape
        if str(row_count) != str(layer.args[2]):
            continue
        x = layer.args[0]
        reshaped_value = x.meta["val"].reshape(*leading_sizes, x.meta["val"].shape[-1])
        if x.target is RESHAPE and str(x.args[0].meta["val"].shape) == str(reshaped_value.shape):
            x = x.args[0]
        else:
            with graph.inserting_before(layer):
                x = graph.call_function(RESHAPE, (x, [*output.args[1][:-1], reshaped_value.shape[-1]]))
            x.meta["val"] = reshaped_value
        layer.update_arg(0, x)
        layer.meta["val"] = output.meta["val"]
        layer.meta.pop("eager_input_vals", None)  # from which Inductor would take the strides of the old input
        output.replace_all_uses_with(layer)
    graph.eliminate_dead_code()


def _fold_residual_additions(graph: Graph) -> None:
    """Replace each norm of a sum with `tessera::add_norm`, for models that add the residual themselves."""
    for norm in graph.find_nodes(op="call_function", target=OPS.norm.default):
        total, weight, epsilon = norm.args
        if total.target is not torch.ops.aten.add.Tensor or total.kwargs or weight > total:
            continue
        if all(_describe_layout(node) == _describe_layout(norm) for node in (total, *total.args)):
            residual, update = sorted(total.args)
            y, new_residual = _insert_call(graph, total, OPS.add_norm.default, update, residual, weight, epsilon)
            for old, new in (norm, y), (total, new_residual):
                old.replace_all_uses_with(new)
                graph.erase_node(old)


@dataclass
class _Chain:
    """Consecutive `tessera::part` nodes, and the `tessera::gate` or `tessera::add_norm` node between each two."""

    layers: list[Node]
    links: list[Node] = field(default_factory=list)

    @property
    def norms(self) -> list[Any]:
        return [link for link in self.links if link.target is OPS.add_norm.default]

    def find_new_residual(self) -> Node | None:
        """Return the sum that the last norm outputs, unless there is no norm or the sum is unused."""
        return next((user for norm in self.norms[-1:] for user in norm.users if user.args[1] == 1), None)

    def can_append(self, link: Any, layer: Any) -> bool:
        """Whether one op at the position of the first layer can also compute `link` and `layer`."""
        inputs = [layer.args[1]]
        if link.target is OPS.add_norm.default:
            _, residual, weight, _ = link.args
            if self.norms and (len(residual.users) > 1 or residual is not self.find_new_residual()):
                return False
            inputs += [weight] if self.norms else [weight, residual]
        return all(node < self.layers[0] for node in inputs)

    def replace_with_op(self, graph: Graph) -> None:
        """Move the chain's users to a new `tessera::chain` node, which leaves its own nodes unused."""
        norms = self.norms
        y, new_residual = _insert_call(
            graph,
            self.layers[0],
            OPS.chain.default,
            self.layers[0].args[0],
            norms[0].args[1] if norms else None,
            [layer.args[1] for layer in self.layers],
            [link in norms for link in self.links],
            [norm.args[2] for norm in norms],
            [norm.args[3] for norm in norms],
            self.layers[-1].args[2],
        )
        self.layers[-1].replace_all_uses_with(y)
        if old_residual := self.find_new_residual():
            old_residual.replace_all_uses_with(new_residual)


def _find_link(layer: Any) -> Any:
    """Return the gate or norm whose result only `layer` reads, if no other node reads its own input. Else None."""
    x = layer.args[0]
    is_normalized = x.target is getitem and x.args[1] == 0 and x.args[0].target is OPS.add_norm.default
    if not is_normalized and x.target is not OPS.gate.default:
        return None
    link = x.args[0] if is_normalized else x
    return link if len(x.users) == len(link.args[0].users) == 1 else None


def fuse_chains(graph: Graph) -> None:
    """Rewrite the functional ATen `graph` in place. A value that a node outside a chain reads ends that chain."""
    _hoist_reshapes(graph)
    _fold_residual_additions(graph)
    chains_by_last_layer: dict[Node, _Chain] = {}
    for layer in graph.find_nodes(op="call_function", target=OPS.part.default):
        link = _find_link(layer)
        if link and link.args[0] in chains_by_last_layer and chains_by_last_layer[link.args[0]].can_append(link, layer):
            chain = chains_by_last_layer.pop(link.args[0])
            chain.links.append(link)
            chain.layers.append(layer)
        else:
            chain = _Chain([layer])
        chains_by_last_layer[layer] = chain
    for chain in chains_by_last_layer.values():
        if chain.links:
            chain.replace_with_op(graph)
    graph.eliminate_dead_code()
