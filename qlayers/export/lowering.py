"""The pass that replaces each complex node of a program by real ones, and refuses what ONNX cannot express."""

import operator
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.export.graph_signature import (
    ExportGraphSignature,
    InputKind,
    InputSpec,
    OutputSpec,
    TensorArgument,
)
from torch.fx import GraphModule, Node
from torch.fx.node import map_aggregate, map_arg

from qlayers.export import constants, gaps
from qlayers.export.builder import Builder, Pair, aten, example
from qlayers.export.constants import is_complex, name_of
from qlayers.export.rules import RULES

# A test of whether torch can translate a node to ONNX by itself. It is None if the target is not ONNX.
Translates = Callable[[Node], bool] | None
_SOLVERS = "eig", "svd", "pinv"


def _refusal(node: Node) -> NotImplementedError:
    lacking = "complex form of it"
    if any([x in name_of(node) for x in _SOLVERS]):
        lacking = "eigensolver, which entropies, fidelities, distances and other functions of a spectrum need"
    call = "File " + node.meta["stack_trace"].rpartition("File ")[2] if node.meta.get("stack_trace") else ""
    return NotImplementedError(
        f"{node.target} cannot be exported where it depends on the input: ONNX has no {lacking}. "
        f"Export the net up to that step, or compile it with AOTInductor.\n{call}"
    )


class _Walk:
    """Rewrites one graph. Complex values enter and leave the subgraph of a loop or a branch as real `[..., 2]`."""

    def __init__(self, module: GraphModule, translates: Translates, known: Mapping[Node, Any] | None = None) -> None:
        self.module, self.translates, self.known, self.inner = module, translates, known or {}, known is None
        examples = [node.meta.get("val") for node in module.graph.nodes]
        self.build = Builder(translates is not None, next((x for x in examples if isinstance(x, Tensor)), None))
        self.values: dict[Node, Any] = {}
        self.tables: dict[str, Tensor] = {}
        self.stored: dict[Hashable, Node] = {}  # a table that is used twice, or by two layers, is stored once
        self.attributes: dict[str, Any] = {}

    def run(self) -> GraphModule:
        build, nodes = self.build, list(self.module.graph.nodes)
        for node in nodes:  # a graph lists all its inputs first
            if node.op == "placeholder":
                self.values[node] = build.graph.node_copy(node)
                self.values[node].name = node.name  # the copy renames a builtin's name, such as "input"
        for node in nodes:
            if self.known.get(node) is not None:
                self.values[node] = map_aggregate(self.known[node], lambda x, like=node: self.constant(x, like))  # type: ignore[misc]
        for node in nodes:
            build.target = node.target
            build.meta = {key: value for key, value in node.meta.items() if key != "tensor_meta"}
            if node not in self.known:
                self.values[node] = getattr(self, node.op)(node)
        lowered = GraphModule(self.attributes, build.graph)
        lowered.graph.eliminate_dead_code()
        lowered.recompile()
        return lowered

    def constant(self, value: Any, like: Node) -> Any:
        if not isinstance(value, Tensor):
            return value
        if value.is_complex():
            return Pair(self.constant(value.real, like), self.constant(value.imag, like) if value.imag.any() else None)
        value = value.resolve_neg().contiguous()
        if (key := constants.fingerprint(value)) in self.stored:
            return self.stored[key]
        self.stored[key] = node = self.build.graph.placeholder(f"qlayers_{len(self.tables)}")
        self.tables[node.name] = value
        model = like.meta["val"]
        node.meta["val"] = (model if isinstance(model, Tensor) else model[0]).new_empty(value.shape, dtype=value.dtype)
        return node

    def placeholder(self, node: Node) -> Any:
        copy = self.values[node]
        if not is_complex(node):
            return copy
        if not self.inner:
            return self.unpacked(copy)
        copy.meta["val"] = torch.view_as_real(example(copy).resolve_conj())
        return self.build.split(copy)

    def get_attr(self, node: Node) -> Node:
        found = operator.attrgetter(str(node.target))(self.module)
        self.attributes[str(node.target)] = (
            _Walk(found, self.translates).run() if isinstance(found, GraphModule) else found
        )
        return self.build.graph.node_copy(node)

    def output(self, node: Node) -> None:
        self.build.graph.output(self.packed(node.args[0], self.inner))

    def packed(self, arguments: Any, as_real: bool) -> Any:
        """Map old nodes to new ones, with each pair joined into one tensor."""

        def pack(value: Any) -> Any:
            if not isinstance(value, Pair):
                return value
            joined = self.build.join(value)
            return joined if as_real else self.build(aten.view_as_complex.default, joined)

        return map_arg(arguments, lambda node: pack(self.values[node]))

    def call_function(self, node: Node) -> Any:
        build = self.build
        result: Any = node.meta.get("val")
        call: Any = map_arg((node.args, node.kwargs), self.values.__getitem__)
        args, kwargs = call
        if node.target is operator.getitem:
            return self.item(node, *args)
        if any([x.op == "get_attr" for x in node.all_input_nodes]):  # a loop or a branch
            given = self.packed((node.args, node.kwargs), True)
            # torch cannot trace a loop that gets a constant directly as an operand.
            given = map_arg(given, lambda x: build(aten.clone.default, x) if x.name in self.tables else x)
            copy = self.copy(node, *given)
            copy.meta["val"] = [torch.view_as_real(x.resolve_conj()) if x.is_complex() else x for x in result]
            return copy
        if not any([is_complex(x) for x in (node, *node.all_input_nodes)]):
            found = gaps.fill(build, name_of(node), args, kwargs)
            if found is None and name_of(node).lstrip("_").startswith("linalg"):
                self.require(node)
            return self.copy(node, args, kwargs) if found is None else found
        first = result[0] if isinstance(result, (list, tuple)) else result
        dtype = first.dtype.to_real() if isinstance(first, Tensor) else None
        found = RULES.get(name_of(node), lambda *_, **__: NotImplemented)(build, dtype, node.target, *args, **kwargs)
        if found is not NotImplemented:
            return found.real if isinstance(found, Pair) and not is_complex(node) else found
        self.require(node)
        return self.unpacked(self.copy(node, *self.packed((node.args, node.kwargs), False)))

    def require(self, node: Node) -> None:
        if self.translates is not None and not self.translates(node):
            raise _refusal(node)

    def unpacked(self, node: Node) -> Any:
        if not (isinstance(example(node), Tensor) and is_complex(node)):
            return node
        plain = self.build(aten.clone.default, node) if example(node).is_conj() else node
        return self.build.split(self.build(aten.view_as_real.default, plain))

    def item(self, node: Node, several: Any, index: int) -> Any:
        if isinstance(several, (list, tuple)):
            return several[index]
        if isinstance(several, Pair):
            return Pair(*[x if x is None else self.build(operator.getitem, x, index) for x in vars(several).values()])
        found = self.build(operator.getitem, several, index)
        return self.build.split(found) if is_complex(node) and not is_complex(found) else self.unpacked(found)

    def copy(self, node: Node, args: Any, kwargs: Any) -> Node:
        args = self.build.exact(node.target, tuple(args), node.meta.get("val"))
        copy = self.build.graph.create_node(node.op, node.target, args, dict(kwargs), node.name)
        copy.meta = dict(node.meta)
        return copy


def lower(program: ExportedProgram, translates: Translates) -> ExportedProgram:
    """The same program on real tensors. Its inputs and outputs stay complex, as do operators that have no rule."""
    with torch.no_grad():
        walk = _Walk(program.graph_module, translates, constants.folded(program))
        module = walk.run()
    signature = program.graph_signature
    results: Any = module.graph.output_node().args[0]
    tables = [InputSpec(InputKind.CONSTANT_TENSOR, TensorArgument(name), name) for name in walk.tables]
    outputs = [
        OutputSpec(spec.kind, type(spec.arg)(node.name), spec.target) if isinstance(node, Node) else spec
        for spec, node in zip(signature.output_specs, results, strict=True)
    ]
    return ExportedProgram(
        module,
        module.graph,
        ExportGraphSignature([*signature.input_specs, *tables], outputs),
        program.state_dict,
        program.range_constraints,
        program.module_call_graph,
        program.example_inputs,
        program.constants | walk.tables,
        verifiers=program.verifiers,
    )
