"""Constant folding. What depends on no input is computed while exporting, so it may use any operator of torch."""

import hashlib
from collections.abc import Hashable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.fx import Node
from torch.fx.node import map_arg

_LAYOUTS = {
    *("alias", "clone", "contiguous", "detach", "lift_fresh_copy", "_conj", "resolve_conj", "view_as_real"),
    *("view_as_complex", "view", "_unsafe_view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "expand"),
    *("permute", "transpose", "t", "mT", "mH", "pad", "constant_pad_nd"),
}


def name_of(node: Node) -> str:
    return getattr(getattr(node.target, "overloadpacket", node.target), "__name__", "")


def is_complex(node: Node) -> bool:
    value = node.meta.get("val")
    values = value if isinstance(value, (list, tuple)) else [value]
    return any([isinstance(x, Tensor) and x.is_complex() for x in values])


def fingerprint(value: Tensor) -> Hashable:
    """A key that is equal for tensors with the same dtype, device, shape and bits."""
    content = torch.empty(value.numel(), dtype=value.dtype, device="cpu").copy_(value.flatten()).view(torch.uint8)
    return value.dtype, value.device, value.shape, hashlib.sha256(content.numpy().data).digest()


def _is_repeatable(node: Node) -> bool:
    return node.op == "call_function" and torch.Tag.nondeterministic_seeded not in getattr(node.target, "tags", ())


def _results(ours: Mapping[Node, bool]) -> set[Node]:
    """The foldable nodes that the rest of the program reads."""
    return {node for node in ours if ours[node] and any([user not in ours for user in node.users])}


def _source(node: Node) -> Node:
    """Follow views and copies back to the node whose values this one only rearranges."""
    while name_of(node) in _LAYOUTS and len(node.all_input_nodes) == 1:
        node = node.all_input_nodes[0]
    return node


def _copies_of_shared_values(ours: Mapping[Node, bool], stored: Mapping[Node, Tensor]) -> set[Node]:
    """The nodes whose folding would store one value in several layouts.

    They are left in the program, which then stores the value once. A runtime folds them when it loads the program.
    """
    numbers: dict[Hashable, int] = {}
    number: dict[Node, int] = {}  # equal for nodes that apply the same operators to the same constants
    for node in ours:
        call = node.target, str(map_arg((node.args, node.kwargs), lambda x: f"%{number[x]}"))
        key = call if node not in stored else fingerprint(stored[node]) if ours[node] else node
        number[node] = numbers.setdefault(key, len(numbers))
    layouts: dict[int, set[int]] = {}
    for node in (results := _results(ours)):
        layouts.setdefault(number[_source(node)], set()).add(number[node])
    copies = set()
    for node in results:
        while len(layouts[number[_source(node)]]) > 1 and node is not _source(node) and ours[_source(node)]:
            copies.add(node)
            node = node.all_input_nodes[0]
    return copies


def folded(program: ExportedProgram) -> Mapping[Node, Any]:
    """The nodes to fold: those that depend on a complex value or a constant tensor, and on no input.

    Each maps to its value if the rest of the program reads it, and otherwise to None. What depends on real parameters
    alone is not folded, so that the model's other layers export as they usually do.
    """
    signature, stored = program.graph_signature, program.state_dict | program.constants
    tables, changing = signature.inputs_to_lifted_tensor_constants, set(signature.buffers_to_mutate.values())
    targets = {**signature.inputs_to_parameters, **signature.inputs_to_buffers, **tables}
    ours: dict[Node, bool] = {}
    for node in program.graph.nodes:
        if node.op == "placeholder":
            if node.name in targets and targets[node.name] not in changing:
                ours[node] = node.name in tables or is_complex(node)
        elif _is_repeatable(node) and all([x in ours for x in node.all_input_nodes]):
            ours[node] = is_complex(node) or any([ours[x] for x in node.all_input_nodes])
    tensors = {node: stored[targets[node.name]].detach() for node in ours if node.op == "placeholder"}
    copies = _copies_of_shared_values(ours, tensors)
    known = {node: is_ours for node, is_ours in ours.items() if node not in copies}
    results = _results(known)
    readers = dict.fromkeys(results, 1)
    for node in reversed(ours):
        if node in readers:
            readers |= {x: readers.get(x, 0) + 1 for x in node.all_input_nodes}
    values: dict[Node, Any] = {}
    for node in [node for node in ours if node in readers]:
        if node.op == "placeholder":
            values[node] = tensors[node]
            continue
        args, kwargs = map_arg((node.args, node.kwargs), values.__getitem__)
        values[node] = node.target(*args, **kwargs)  # type: ignore[operator]
        for source in node.all_input_nodes:
            readers[source] -= 1
            if not readers[source]:  # the intermediates of a large table would not fit in memory together
                del values[source]
    return {node: values.get(node) for node in known if known[node]}
