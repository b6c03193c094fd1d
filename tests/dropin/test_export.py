"""torch.export, and the registered operations that tracers record."""

import io

import pytest
import torch
from torch.export import Dim, ShapesCollection, export
from torch.utils import _pytree as pytree
from torch.utils.flop_counter import FlopCounterMode

import qlayers as ql
from qlayers import serving
from qlayers.export.constants import is_complex
from qlayers.runtime.library import ALGEBRAS, OPERATIONS
from tests.dropin.cases import Model, assert_close, is_number, make_inputs, step, tokens
from tests.records import DIFFERENTIABLE, joined, make


def exported(model, inputs):
    """Export with any batch size and length, which must fail rather than narrow either, then save and load."""
    shapes, batch, length = ShapesCollection(), Dim("batch"), Dim("length")
    for tensor in pytree.tree_leaves(inputs):
        shapes[tensor] = {0: batch, 1: length} if tensor.shape[1] == 7 else {0: batch}
    file = io.BytesIO()
    torch.export.save(export(model, inputs, dynamic_shapes=shapes), file)
    file.seek(0)
    return torch.export.load(file)


def named_step(model, inputs):
    """A loaded program lists its parameters in its own order."""
    results, names = step(model, inputs), [name for name, _ in model.named_parameters()]
    return results[0], [results[1 + names.index(name)] for name in sorted(names)], results[1 + len(names) :]


def test_a_saved_program_runs_and_trains_at_other_sizes(name, model, inputs, kernels):
    loaded = exported(model, inputs).module()
    for sizes in [(5, 12), (1, 1)]:
        other = make_inputs(name, *sizes)
        kernels.taken()
        found = named_step(loaded, other)
        assert min(kernels.taken()) > 0
        assert_close(found[:2], named_step(model, other)[:2])


def test_a_state_as_the_output():
    program = exported(ql.Mixture(), tokens(3, 7)).module()
    inputs = tokens(2, 4)
    assert_close(program(*inputs).to_dense(), ql.Mixture()(*inputs).to_dense())


@pytest.fixture(scope="module")
def chain():
    torch.manual_seed(0)
    model, inputs = Model("bag"), make_inputs("bag")
    with torch.no_grad():
        return model, inputs, export(model, inputs)


def test_a_program_lowered_for_inference_still_trains(chain):
    model, inputs, program = chain
    with torch.no_grad():
        lowered = program.run_decompositions()
    assert_close(named_step(lowered.module(), inputs), named_step(model, inputs))


def test_a_program_runs_where_the_extension_is_missing(chain, kernels, lose_extension):
    model, inputs, program = chain
    expected = named_step(model, inputs)
    kernels.taken()
    lose_extension()
    with pytest.warns(RuntimeWarning, match="not built"):
        assert_close(named_step(program.module(), inputs), expected)
    assert kernels.taken() == (0, 0)


def test_the_reference_exports_as_torch_operators_alone(chain):
    model, inputs, _ = chain
    with ql.use_backend("reference"):
        program = export(model, inputs)
    assert "qlayers" not in {getattr(node.target, "namespace", None) for node in program.graph.nodes}
    assert_close(program.module()(*inputs), model(*inputs))


def test_torch_func_works_on_a_program(chain):
    model, (words, weights, mask), program = chain

    def jacobians(function):
        return torch.vmap(torch.func.jacrev(lambda x: function(words, x, mask)))(torch.stack([weights, 2 - weights]))

    assert_close(jacobians(program.module()), jacobians(model))


@pytest.mark.parametrize("position", [1, 2])
def test_a_program_refuses_inputs_of_another_dtype(chain, position):
    _, inputs, program = chain
    wrong = [x.to(torch.float16 if i == 1 else torch.int64) if i == position else x for i, x in enumerate(inputs)]
    with pytest.raises(ValueError, match=rf"needs {['weights', 'mask'][position - 1]} as torch"):
        program.module()(*wrong)


def arguments_of(name, train=True):
    record, operands, options = make(ALGEBRAS[name].operations[0].name if name in ALGEBRAS else name, 3, 7, 6, 5)
    train = train and record.invariant is None
    return [x if x is None else x.requires_grad_(train and is_number(x)) for x in operands], options


@pytest.mark.parametrize("name", [*OPERATIONS, *ALGEBRAS])
def test_opcheck(name):
    operands, options = arguments_of(name)
    torch.library.opcheck(getattr(torch.ops.qlayers, name), (*operands, *options, None, None))


@pytest.mark.parametrize("name", [name for name in DIFFERENTIABLE if OPERATIONS[name].backward is None])
def test_opcheck_of_each_pass(name):
    """The check of tracing is left out of the forward pass, whose buffers need not be filled; `test_opcheck` has it."""
    forward, backward = (getattr(torch.ops.qlayers, f"{name}_{direction}") for direction in ("forward", "backward"))
    checks = "test_schema", "test_autograd_registration", "test_faketensor"
    operands, options = arguments_of(name)
    for train in (True, False):
        torch.library.opcheck(forward, (*operands, *options, None, None, train), test_utils=checks)
    operands, record = arguments_of(name, train=False)[0], OPERATIONS[name]
    buffers = dict(zip((*record.results, *record.kept), forward(*operands, *options, None, None, True), strict=True))
    saved, upstream = [buffers[key] for key in record.saved], [torch.randn_like(buffers[key]) for key in record.results]
    needed = [x is not None and is_number(x) for x in operands]
    torch.library.opcheck(backward, (*operands, *options, None, None, saved, upstream, needed))


@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_the_reference_serves_an_operation_also_below_a_dispatch_mode(name, forgetful):
    operands, options = arguments_of(name)

    def results(backend):
        with FlopCounterMode(display=False):
            output = joined(getattr(torch.ops.qlayers, name)(*operands, *options, None, backend))
            leaves = [x for x in operands if x is not None and x.requires_grad]
            return output, torch.autograd.grad(output, leaves, output.detach().roll(1, -1), materialize_grads=True)

    assert_close(results("reference"), results("native"))


@pytest.mark.parametrize("name", OPERATIONS)
def test_an_operation_refuses_operands_that_its_kernel_would_misread(name):
    (operands, options), record = arguments_of(name, train=False), OPERATIONS[name]
    axes = " ".join(operand.axes for operand in record.operands.values()).replace("*", " ").split()
    for position, (operand, tensor) in enumerate(zip(record.operands.values(), operands, strict=True)):
        wrong = [tensor.real.half() if tensor.is_complex() else tensor.short()]
        if axes.count(operand.axes.split()[-1]) != 1:  # a size that no other axis must match may be anything
            wrong.append(tensor[..., 1:])
        for replacement in wrong:
            arguments = *operands[:position], replacement, *operands[position + 1 :], *options, None, None
            with pytest.raises(ValueError, match=f"qlayers::{name} needs"):
                getattr(torch.ops.qlayers, name)(*arguments)


def test_a_program_for_serving_is_real_but_for_its_eigensolver():
    class Net(torch.nn.Module):
        def forward(self, matrices):
            return ql.functional.entropy(ql.DensityMatrix.from_dense(matrices)), matrices / 2j

    first, second = [ql.Mixture()(*tokens(batch, 7)).to_dense() for batch in (3, 5)]
    program = serving.export(Net(), (first,), dynamic_shapes=[{0: Dim.DYNAMIC}])
    assert_close(program.module()(second), Net()(second))
    calls = [node for node in program.graph.nodes if node.op == "call_function" and is_complex(node)]
    assert {node.target.__name__ for node in calls} == {"view_as_complex.default", "_linalg_eigh.default", "getitem"}
