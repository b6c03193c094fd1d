"""The part of a program that reads no input. It is computed while exporting, so it may use any operator of torch."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.fx import Node
from torch.fx.node import map_arg


def is_complex(node: Node) -> bool:
    value = node.meta.get("val")
    values = value if isinstance(value, (list, tuple)) else [value]
    return any([isinstance(x, Tensor) and x.is_complex() for x in values])


def _is_repeatable(node: Node) -> bool:
    return node.op == "call_function" and torch.Tag.nondeterministic_seeded not in getattr(node.target, "tags", ())


def folded(program: ExportedProgram) -> Mapping[Node, Any]:
    """The nodes that follow from a complex value or a table and from no input; with a value, if other nodes read it.

    What follows from real parameters alone is left as it is, so that the net's other layers export as they always do.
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
    results = {node for node in ours if ours[node] and any([user not in ours for user in node.users])}
    readers = dict.fromkeys(results, 1)
    for node in reversed(ours):
        if node in readers:
            readers |= {x: readers.get(x, 0) + 1 for x in node.all_input_nodes}
    values: dict[Node, Any] = {}
    for node in [node for node in ours if node in readers]:
        if node.op == "placeholder":
            values[node] = stored[targets[node.name]].detach()
            continue
        args, kwargs = map_arg((node.args, node.kwargs), values.__getitem__)
        values[node] = node.target(*args, **kwargs)  # type: ignore[operator]
        for source in node.all_input_nodes:
            readers[source] -= 1
            if not readers[source]:  # the steps of a large table would not fit in memory together
                del values[source]
    return {node: values.get(node) for node in ours if ours[node]}
