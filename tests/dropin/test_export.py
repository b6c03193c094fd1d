"""torch.export, and the registered operations that tracers record."""

import io

import pytest
import torch
from torch.export import Dim, ShapesCollection, export
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

import qlayers as ql
from qlayers import serving
from qlayers.export.constants import is_complex
from qlayers.runtime.programs import run
from qlayers.runtime.record import OPERATIONS, as_tuple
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
    with pytest.raises(ValueError, match="like those it was traced with"):
        program.module()(*wrong)


def arguments_of(name, train=True):
    record, operands, options = make(name, 3, 7, 6, 5)
    train = train and record.invariant is None
    return [x if x is None else x.requires_grad_(train and is_number(x)) for x in operands], options


class Recorder(TorchDispatchMode):
    """Keeps the arguments of each call of a plan's passes."""

    def __init__(self):
        super().__init__()
        self.calls = {}

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function.namespace == "qlayers":
            self.calls[function] = args
        return function(*args, **(kwargs or {}))


def recorded(name, train=True):
    operands, options = arguments_of(name, train)
    with Recorder() as recorder:
        output = as_tuple(run(OPERATIONS[name], *operands, *options))[0]
        if output.requires_grad:
            output.backward(torch.ones_like(output))
    return recorder.calls


@pytest.mark.parametrize("name", OPERATIONS)
def test_opcheck_of_each_pass(name):
    """The check of tracing is left out, since the buffers that a forward pass keeps need not be filled."""
    checks = "test_schema", "test_autograd_registration", "test_faketensor"
    for train in (True, False):
        for function, (plan, tensors) in recorded(name, train).items():
            tensors = [x.detach().requires_grad_(x.requires_grad and "forward" in str(function)) for x in tensors]
            torch.library.opcheck(function, (plan, tensors), test_utils=checks)


@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_the_reference_serves_an_operation_also_below_a_dispatch_mode(name, forgetful):
    operands, options = arguments_of(name)

    def results(backend):
        with FlopCounterMode(display=False), ql.use_backend(backend):
            output = joined(run(OPERATIONS[name], *operands, *options))
            leaves = [x for x in operands if x is not None and x.requires_grad]
            return output, torch.autograd.grad(
                output, leaves, output.detach().roll(1, -1).cos(), materialize_grads=True
            )

    assert_close(results("reference"), results("native"))


@pytest.mark.parametrize("name", OPERATIONS)
def test_a_traced_plan_refuses_operands_that_its_kernels_would_misread(name):
    ((function, (plan, tensors)),) = recorded(name, train=False).items()
    record = OPERATIONS[name]
    operands = [
        x for x, given in zip(record.operands.values(), arguments_of(name)[0], strict=True) if given is not None
    ]
    axes = " ".join(operand.axes for operand in operands).replace("*", " ").split()
    for position, (operand, tensor) in enumerate(zip(operands, tensors, strict=True)):
        wrong = [tensor.real.half() if tensor.is_complex() else tensor.short()]
        if operand.axes and axes.count(operand.axes.split()[-1]) != 1:  # any other size may be anything
            wrong.append(tensor[..., 1:])
        for replacement in wrong:
            with pytest.raises(ValueError, match="like those it was traced with"):
                function(plan, [*tensors[:position], replacement, *tensors[position + 1 :]])


def test_a_program_for_serving_is_real_but_for_its_eigensolver():
    class Net(torch.nn.Module):
        def forward(self, matrices):
            return ql.functional.entropy(ql.DensityMatrix.from_dense(matrices)), matrices / 2j

    first, second = [ql.Mixture()(*tokens(batch, 7)).to_dense() for batch in (3, 5)]
    program = serving.export(Net(), (first,), dynamic_shapes=[{0: Dim.DYNAMIC}])
    assert_close(program.module()(second), Net()(second))
    calls = [node for node in program.graph.nodes if node.op == "call_function" and is_complex(node)]
    assert {node.target.__name__ for node in calls} == {"view_as_complex.default", "_linalg_eigh.default", "getitem"}
