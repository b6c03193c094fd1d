"""What people do to any `nn.Module`: cast it, copy it, save it, and train it in mixed precision or in threads."""

import copy
import inspect
import io
import pickle
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import safetensors.torch
import torch
from torch import nn
from torch.utils import _pytree as pytree
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts
from torch.utils.data import DataLoader
from torch.utils.flop_counter import FlopCounterMode

import qlayers as ql
from qlayers import functional as F
from tests.dropin.cases import (
    CASES,
    LEARNED,
    Everything,
    Model,
    assert_close,
    assert_equal,
    ids,
    kets,
    loss_of,
    make_inputs,
    make_layer,
    step,
    widened,
)

learned = pytest.mark.parametrize("name", LEARNED)


def test_the_table_has_every_layer():
    exported = [getattr(ql, name) for name in ql.__all__]
    layers = {x for x in exported if isinstance(x, type) and issubclass(x, nn.Module)}
    assert layers == {layer_type for layer_type, _, _ in CASES.values()}


def test_parameters_and_buffers_are_real_and_of_one_dtype(model):
    assert {x.dtype for x in (*model.parameters(), *model.buffers())} == {torch.float32}


def test_double(model, inputs, eager):
    found = step(model.double(), widened(inputs))
    assert found[0].dtype == torch.float64
    assert_close(eager[0], found)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_parameters(model, inputs, eager, kernels, dtype):
    found, passes = step(model.to(dtype), inputs), kernels.taken()
    assert passes == eager[1]
    assert {x.dtype for x in found[: 1 + len(list(model.parameters()))]} == {dtype}
    assert_close(found, step(copy.deepcopy(model).float(), inputs), 4 * torch.finfo(dtype).eps)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_autocast(model, inputs, eager, kernels, dtype):
    found = step(model, inputs, torch.autocast("cpu", dtype)(model.forward))
    assert kernels.taken() == eager[1]
    assert_close(found, eager[0], 8 * torch.finfo(dtype).eps)


def test_grad_scaler_unscales_and_skips_a_step_that_overflows(model, inputs, eager):
    before = copy.deepcopy(list(model.parameters()))
    after = [x.detach() - x.grad for x in model.parameters()]
    for scale, expected in [(torch.inf, before), (2.0**16, after)]:
        optimiser, scaler = torch.optim.SGD(model.parameters(), lr=1), torch.amp.GradScaler("cpu", init_scale=scale)
        optimiser.zero_grad()
        scaler.scale(loss_of(model(*inputs))).backward()
        scaler.step(optimiser)
        assert_close(list(model.parameters()), expected)


@pytest.mark.parametrize("option", ["fused", "foreach"])
@pytest.mark.parametrize("optimiser_type", [torch.optim.AdamW, partial(torch.optim.SGD, momentum=0.9)])
def test_fast_optimisers(optimiser_type, option):
    model, words = Everything(), ids(4, 7)
    twin = copy.deepcopy(model)
    optimisers = optimiser_type(model.parameters(), **{option: True}), optimiser_type(twin.parameters())
    for _ in range(2):
        step(model, [words])
        for ours, theirs in zip(model.parameters(), twin.parameters(), strict=True):
            theirs.grad = ours.grad.clone()
        for optimiser in optimisers:
            optimiser.step()
    assert_close(model.state_dict(), twin.state_dict())


@learned
def test_construction_on_the_meta_device(name):
    torch.manual_seed(1)
    expected = make_layer(name, dtype=torch.float64).state_dict()
    with torch.device("meta"):
        in_context = make_layer(name, dtype=torch.float64)
    for layer in (in_context, make_layer(name, device="meta", dtype=torch.float64)):
        assert all(x.is_meta for x in layer.parameters())
        layer.to_empty(device="cpu")
        torch.manual_seed(1)
        layer.reset_parameters()
        assert_equal(layer.state_dict(), expected)


def test_shapes_on_the_meta_device(model, inputs, eager):
    found = step(model.to("meta"), pytree.tree_map(lambda x: x.to("meta"), inputs))
    assert [(x.shape, x.dtype) for x in found] == [(x.shape, x.dtype) for x in eager[0]]


def by_assignment(loaded, state):
    for key, x in state.items():
        owner, _, name = key.rpartition(".")
        setattr(loaded.get_submodule(owner), name, nn.Parameter(x))


def through_data(loaded, state):
    for key, x in loaded.to_empty(device="cpu").named_parameters():
        x.data.copy_(state[key])


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize("load", [partial(nn.Module.load_state_dict, assign=True), by_assignment, through_data])
def test_a_net_that_was_built_on_meta_keeps_what_it_loaded(load):
    state = Everything().state_dict()
    with torch.device("meta"):
        loaded = Everything()
    load(loaded, safetensors.torch.load(safetensors.torch.save(state)))
    torch.jit.trace(loaded, ids(3, 7), check_trace=False)
    for module in loaded.modules():
        inspect.getmembers(module)
        module._is_hf_initialized = True  # as when it becomes part of a transformers model
    assert_equal(loaded.state_dict(), state)


@learned
def test_no_module_can_hide_behind_a_property(name):
    layer = make_layer(name)
    for key, _ in inspect.getmembers(type(layer), lambda member: isinstance(member, property)):
        with pytest.raises(AttributeError, match="register_parametrization"):
            setattr(layer, key, nn.Identity())


def test_the_default_dtype_changes_nothing(model, inputs, eager):
    torch.set_default_dtype(torch.float64)
    try:
        found = step(model, inputs)
        with ql.use_backend("reference"):
            assert step(model, inputs)[0].dtype == torch.float32
    finally:
        torch.set_default_dtype(torch.float32)
    assert_equal(found, eager[0])


def through_torch_save(value, **options):
    file = io.BytesIO()
    torch.save(value, file)
    file.seek(0)
    return torch.load(file, **options)


def test_copies(model, inputs, eager):
    copies = copy.deepcopy(model), pickle.loads(pickle.dumps(model)), through_torch_save(model, weights_only=False)
    for twin in copies:
        assert repr(twin) == repr(model)
        assert_equal(step(twin, through_torch_save(inputs)), eager[0])


@pytest.mark.parametrize("assign", [False, True])
def test_safetensors(name, model, inputs, eager, tmp_path, assign):
    # A lone byte goes last in the file, and an odd number of floats first, which shifts the parameters.
    padding = {"a": torch.zeros(1), "z": torch.zeros(1, dtype=torch.uint8)}
    safetensors.torch.save_file(model.state_dict() | padding, tmp_path / "model.safetensors")
    with torch.device("meta" if assign else "cpu"):
        twin = Model(name)
    keys = twin.load_state_dict(safetensors.torch.load_file(tmp_path / "model.safetensors"), False, assign)
    assert not keys.missing_keys
    assert_close(step(twin, inputs), eager[0])


def test_parameters_that_are_views_at_odd_offsets(model, inputs, eager, kernels):
    flat = torch.cat([torch.zeros(1), nn.utils.parameters_to_vector(model.parameters()).detach()])
    nn.utils.vector_to_parameters(flat[1:], model.parameters())
    assert next(model.parameters()).storage_offset() % 2  # and the rest, up to one of an odd size
    assert_close(step(model, inputs), eager[0])
    assert kernels.taken() == eager[1]


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_inference_and_then_training(name, inputs, kernels, mode):
    model = Model(name)
    kernels.taken()
    with mode():
        found, forward_passes = model(*inputs), kernels.taken()[0]
    assert not found.requires_grad
    assert_close(found, step(model, inputs)[0])
    assert forward_passes == kernels.taken()[0] > 0


def keep_fused_results():
    def policy(context, operation, *args, **kwargs):
        return CheckpointPolicy.MUST_SAVE if operation.namespace == "qlayers" else CheckpointPolicy.PREFER_RECOMPUTE

    return create_selective_checkpoint_contexts(policy)


@pytest.mark.parametrize("kind", ["reentrant", "plain", "selective"])
def test_activation_checkpointing(model, inputs, eager, kernels, kind):
    options = {"context_fn": keep_fused_results} if kind == "selective" else {}

    def checkpointed(*inputs):
        # The reentrant kind sees only bare tensors, and wants one of them to need a gradient.
        leaves, structure = pytree.tree_flatten(inputs)
        anchor = torch.zeros((), requires_grad=True)

        def run(_, *leaves):
            return model(*pytree.tree_unflatten(leaves, structure))

        return checkpoint(run, anchor, *leaves, use_reentrant=kind == "reentrant", **options)

    assert_close(step(model, inputs, checkpointed), eager[0])
    forward_passes, backward_passes = kernels.taken()
    assert backward_passes == eager[1][1]
    assert (forward_passes == eager[1][0]) == (kind == "selective")


def test_a_state_crosses_a_checkpoint(model, inputs, eager):
    def checkpointed(*inputs):
        return checkpoint(model.head, checkpoint(model.layer, *inputs, use_reentrant=False), use_reentrant=False)

    assert_close(step(model, inputs, checkpointed), eager[0])


def test_a_checkpoint_is_recomputed_on_the_forced_back_end(kernels):
    model, inputs = Model("measurement"), make_inputs("measurement")
    expected, _ = step(model, inputs), kernels.taken()
    with ql.use_backend("reference"):
        assert not torch.autograd.is_multithreading_enabled()  # or a GPU's own thread would not see the choice
        assert_close(step(model, inputs, partial(checkpoint, model, use_reentrant=False)), expected)
    assert kernels.taken() == (0, 0)
    assert torch.autograd.is_multithreading_enabled()


def test_saved_tensors_may_come_back_in_another_layout(model, inputs, eager):
    with torch.autograd.graph.saved_tensors_hooks(lambda x: torch.stack([x, x], -1), lambda x: x[..., 0]):
        assert_close(step(model, inputs), eager[0])


def test_under_a_dispatch_mode(model, inputs, eager, kernels):
    with FlopCounterMode(display=False):
        assert_close(step(model, inputs), eager[0])
    assert kernels.taken() == eager[1]


def test_a_tensor_subclass(model, inputs, eager, kernels):
    class Tagged(torch.Tensor):
        pass

    def tagged(*inputs):
        return model(*pytree.tree_map(lambda x: x.as_subclass(Tagged), inputs)).as_subclass(torch.Tensor)

    assert_close(step(model, inputs, tagged), eager[0])
    assert kernels.taken()[0] == eager[1][0]  # a gradient that is of the subclass is left to the formulas


def test_the_output_may_be_changed_in_place(model, inputs):
    expected = step(model, inputs, lambda *xs: (model(*xs) - 0.1).relu())
    assert_close(step(model, inputs, lambda *xs: model(*xs).sub_(0.1).relu_()), expected)


@pytest.fixture
def two_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


def large_chain():
    """Large enough for the kernels to start threads and to be running when another Python thread calls them."""
    return nn.Sequential(ql.ComplexEmbedding(23, 64), ql.Mixture(), ql.Measurement(64, 96))


@pytest.mark.parametrize("make", [Everything, large_chain])
def test_threads_share_a_model(make, two_threads):
    model, batches = make(), [ids(32, 9 + length) for length in range(8)]

    def gradients(words):
        torch.set_num_threads(2)
        return torch.autograd.grad(loss_of(model(words)), list(model.parameters()))

    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(gradients, batches))
    assert_equal(found, [gradients(words) for words in batches])


@pytest.mark.parametrize("make", [Everything, large_chain])
def test_forked_workers_after_the_parent_has_used_threads(make, two_threads):
    model, rows = make().requires_grad_(False), list(ids(64, 20))
    expected = model(torch.stack(rows))

    def collate(rows):
        return model(torch.stack(rows)), F.mix(kets(2, 3)), ql.active_backend()

    loader = DataLoader(rows, 32, collate_fn=collate, num_workers=2, multiprocessing_context="fork", timeout=120)
    outputs, states, backends = zip(*loader, strict=True)
    assert_close(torch.cat(outputs), expected)
    assert states[0].shape == (3, 3)
    assert backends == ("native", "native")


def test_a_default_device_changes_nothing_and_stays_set(model, inputs):
    expected = model.eval()(*inputs)
    with torch.device("meta"):
        found = model(*inputs)
        with pytest.raises(TypeError):
            F.measure("no state")
        assert torch.empty(1).is_meta
    assert_equal([found], [expected])


def test_a_parametrisation_sees_the_default_device():
    class Recording(nn.Module):
        def forward(self, weight):
            self.device = torch.empty(1).device
            return weight

    layer, recording, state = ql.Measurement(4, 3), Recording(), kets(2, 4)
    nn.utils.parametrize.register_parametrization(layer, "weight", recording)
    with torch.device("meta"):
        layer(state)
    assert recording.device.type == "meta"


def test_a_hook_on_saved_tensors_sees_the_default_device():
    x, seen = kets(2, 4).requires_grad_(), set()

    def pack(tensor):
        seen.add(torch.empty(0).device.type)
        return tensor

    with torch.device("meta"), torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        F.unit(x)
    assert seen == {"meta"}


@pytest.mark.parametrize("backend", ["native", "reference"])
@pytest.mark.parametrize("table", [ql.ComplexEmbedding, ql.ComplexEmbeddingBag, ql.ComplexOrderEmbedding])
def test_a_large_half_precision_table_sums_its_gradient_in_float32(table, backend):
    layer = table(1300, 4).bfloat16()
    words = torch.tensor([[0, 511, 512, 1030]]).repeat(2000, 1)

    def gradients(layer):
        return torch.autograd.grad(layer(words).real.sum(), list(layer.parameters()))

    with ql.use_backend(backend):
        found = gradients(layer)
    assert_close(found, gradients(layer.double()), torch.finfo(torch.bfloat16).eps)
