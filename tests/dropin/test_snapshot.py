"""A frozen net is a snapshot. Loading and casting change all of it, and no other write changes any of it."""

import contextlib
import copy
import ctypes
import gc
import io
import operator
import pickle
import weakref

import numpy as np
import pytest
import safetensors.torch
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import parametrize, prune
from torch.optim.swa_utils import AveragedModel

import qlayers as ql
from qlayers.serving import export
from tests.dropin.cases import D, G, V, assert_close, assert_equal, ids
from tests.dropin.test_freeze import only_pools

WORDS = torch.arange(12).view(3, 4)


def make():
    layers = ql.ComplexEmbeddingMixture(V, D), ql.Unitary(D), ql.Measurement(D, G, scaled=True)
    return nn.Sequential(*layers, nn.BatchNorm1d(G), nn.Dropout(), nn.Linear(G, 2)).eval()


def pair(make=make):
    """A net, and a snapshot of it that has made its tables."""
    net = make()
    frozen = ql.freeze(net)
    frozen(WORDS)
    return net, frozen


def assert_same(frozen, net):
    assert_equal(frozen.state_dict(), net.state_dict())
    assert_close(frozen(WORDS), net(WORDS))


def step(tensor, **options):
    tensor.grad = torch.ones_like(tensor)
    torch.optim.Adam([tensor], **options).step()


REFUSED = {
    "in place": lambda x: x.add_(1),
    "operator": lambda x: operator.imul(x, 2),
    "item": lambda x: operator.setitem(x, 0, 1),
    "view": lambda x: x.view(-1)[:1].fill_(1),
    "piece": lambda x: x.split(1)[0].fill_(1),
    "second result": lambda x: torch.broadcast_tensors(torch.ones(1), x)[1].fill_(1),
    "row": lambda x: next(iter(x)).fill_(1),
    "conversion that copies nothing": lambda x: x.float().cpu().contiguous().fill_(1),
    "detached": lambda x: x.detach().fill_(1),
    "data": lambda x: x.data.lerp_(torch.ones_like(x), 0.5),
    "new data": lambda x: setattr(x, "data", torch.ones_like(x)),
    "set": lambda x: x.set_(torch.ones_like(x)),
    "out": lambda x: torch.add(x, 1, out=x),
    "inplace": lambda x: nn.functional.hardtanh(x, 2, 3, inplace=True),
    "init": nn.init.normal_,
    "init by a method": nn.init.ones_,
    "foreach": lambda x: torch._foreach_add_([x], 1),
    "aten": lambda x: torch.ops.aten.fill_.Scalar(x, 1),
    "fused optimiser": lambda x: step(x, fused=True),
    "foreach optimiser": lambda x: step(x, foreach=True),
    "learning again": lambda x: x.requires_grad_(),
    "vector": lambda x: nn.utils.vector_to_parameters(torch.ones(x.numel()), [x]),
    "numpy": lambda x: x.detach().numpy().fill(1),
    "array": lambda x: np.asarray(x).fill(1),
}


@torch.library.custom_op("test_snapshot::overwrite", mutates_args=["x"])
def overwrite(x: torch.Tensor) -> None:
    x.fill_(1)


UNSEEN = {
    "custom operator": overwrite,
    "its packet": torch.ops.test_snapshot.overwrite,
    "address": lambda x: ctypes.memset(x.data_ptr(), 1, x.nbytes),
    "storage": lambda x: x.untyped_storage().fill_(1),
    "dlpack": lambda x: torch.from_dlpack(x).fill_(1),
    "alias": lambda x: torch.Tensor(x).fill_(1),
    "subclass": lambda x: x.as_subclass(torch.Tensor).fill_(1),
    "shared data": lambda x: (setattr(other := torch.empty(0), "data", x.data), other.fill_(1)),
}
HANDLES = {
    "parameters": lambda net: [*net.parameters(), net[3].running_var],
    "attributes": lambda net: [net[0].amplitude, net[1].offset, net[2].weight, net[3].running_mean, net[5].weight],
    "state dict": lambda net: [x for x in net.state_dict().values() if x.ndim],
}
handles = pytest.mark.parametrize("handles", HANDLES.values(), ids=HANDLES)


@handles
@pytest.mark.parametrize("write", REFUSED.values(), ids=REFUSED)
def test_a_write_raises_and_changes_nothing(write, handles):
    net, frozen = pair()
    for tensor in handles(frozen):
        with pytest.raises((RuntimeError, ValueError), match="read-only"), torch.no_grad():
            write(tensor)
    assert_same(frozen, net)


@handles
@pytest.mark.parametrize("write", UNSEEN.values(), ids=UNSEEN)
def test_a_write_that_cannot_be_seen_changes_nothing(write, handles):
    net, frozen = pair()
    for tensor in handles(frozen):
        write(tensor)
    assert_same(frozen, net)
    assert_same(copy.deepcopy(frozen).float(), net)
    stored = safetensors.torch.load(safetensors.torch.save(frozen.state_dict()))
    assert_equal([stored[key] for key in net.state_dict()], list(net.state_dict().values()))


def test_a_tensor_cannot_be_swapped():
    net, frozen = pair()
    with pytest.raises(RuntimeError):
        torch.utils.swap_tensors(frozen[0].amplitude, nn.Parameter(torch.randn(V, D)))
    assert_same(frozen, net)


def test_a_compiled_write_changes_nothing():
    net, frozen = pair()
    with contextlib.suppress(RuntimeError):
        torch.compile(lambda: [x.data[0].add_(1) for x in frozen.parameters()], backend="eager")()
    assert_same(frozen, net)


@pytest.mark.skipif(torch.__version__ < "2.13", reason="older collectives do not ask a tensor's class")
def test_a_collective_raises_and_a_parent_can_be_distributed():
    net, frozen = pair()
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        for write in (lambda x: dist.broadcast(x, 0), lambda x: dist.all_reduce(x.data)):
            with pytest.raises(RuntimeError, match="read-only"):
                write(frozen[5].weight)
        DistributedDataParallel(nn.Sequential(frozen, nn.Linear(2, 2)))(WORDS).sum().backward()
    finally:
        dist.destroy_process_group()
    assert_same(frozen, net)


def test_whole_nets_cannot_be_written_either():
    net, frozen = pair()
    average = AveragedModel(frozen)
    for write in (
        frozen.requires_grad_,
        frozen[0].reset_parameters,
        lambda: average.update_parameters(make()),
        lambda: parametrize.register_parametrization(frozen[2], "weight", nn.Tanh()),
    ):
        with pytest.raises(RuntimeError, match="read-only"):
            write()
    frozen[3].training = True
    with pytest.raises(RuntimeError, match="read-only"):
        frozen(WORDS)
    assert_same(frozen.eval().requires_grad_(False), net)


CHANGES = {
    "load": lambda net, other: net.load_state_dict(other.state_dict()),
    "assign": lambda net, other: net.load_state_dict(copy.deepcopy(other.state_dict()), assign=True),
    "load a snapshot": lambda net, other: net.load_state_dict(ql.freeze(other).state_dict()),
    "load one layer": lambda net, other: net[1].load_state_dict(other[1].state_dict()),
    "load one key": lambda net, other: net.load_state_dict({"0.phase": other[0].phase}, strict=False),
    "load a parent": lambda net, other: nn.Sequential(net).load_state_dict(nn.Sequential(other).state_dict()),
    "double": lambda net, other: net.double(),
    "round": lambda net, other: net.bfloat16().float(),
    "share": lambda net, other: net.share_memory(),
    "through meta": lambda net, other: net.to("meta").to_empty(device="cpu").load_state_dict(other.state_dict()),
}
COPIES = {"itself": lambda x: x, "deepcopy": copy.deepcopy, "pickle": lambda x: pickle.loads(pickle.dumps(x))}


@pytest.mark.parametrize("twin", COPIES.values(), ids=COPIES)
@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_loading_and_casting_give_a_new_snapshot(change, twin):
    (net, frozen), other = pair(), make()
    frozen = twin(frozen)
    frozen(WORDS)
    change(net, other)
    with torch.inference_mode():
        change(frozen, other)
    assert_same(frozen, net)
    assert "orthonormalize" not in {each.operation for each in ql.explain(frozen, WORDS)}
    for tensor in (*frozen.parameters(), *frozen.buffers()):
        with pytest.raises(RuntimeError, match="read-only"):
            tensor.zero_()


def test_it_shares_nothing_with_what_it_loaded():
    (net, frozen), other = pair(), make()
    net.load_state_dict(other.state_dict())
    frozen.load_state_dict(other.state_dict(), assign=True)
    for parameter in other.parameters():
        parameter.data.normal_()
    assert_same(frozen, net)


def test_a_load_in_a_forked_process_leaves_shared_memory_alone():
    (net, frozen), state = pair(), make().state_dict()
    child = torch.multiprocessing.get_context("fork").Process(
        target=frozen.share_memory().load_state_dict, args=[state]
    )
    child.start()
    child.join()
    assert child.exitcode == 0
    assert_same(frozen, net)


def test_a_cast_that_has_nothing_to_do_keeps_the_tables():
    frozen = pair(lambda: make()[:3:2])[1].to("cpu").float()
    assert only_pools(frozen, WORDS)


def test_it_stays_in_eval_mode_inside_a_net_that_learns():
    net, frozen = pair()
    parent = nn.Sequential(frozen, nn.Linear(2, 2)).train()
    optimiser = torch.optim.AdamW(parent.parameters())
    parent(WORDS).sum().backward()
    optimiser.step()
    parent.zero_grad()
    assert_same(frozen, net)


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.measurement = ql.ComplexEmbeddingMixture(V, D), ql.Measurement(D, D)
        self.lstm, self.decoder = nn.LSTM(D, D), nn.Linear(D, V)
        self.decoder.weight = self.table = self.words.amplitude

    def forward(self, words):
        hidden = self.lstm(self.measurement(self.words(words)))[0]
        return self.decoder(hidden) + hidden @ self.table.T


@pytest.mark.parametrize("key", ["table", "words.amplitude", "decoder.weight"])
@pytest.mark.parametrize("twin", COPIES.values(), ids=COPIES)
def test_tied_weights_stay_tied(twin, key):
    (net, frozen), new = pair(Tied), {key: torch.randn(V, D), "lstm.weight_ih_l0": torch.randn(4 * D, D)}
    frozen = twin(frozen)
    for each in (net, frozen):
        each.double().load_state_dict(new, strict=False)
    assert frozen.table is frozen.words.amplitude is frozen.decoder.weight
    assert_same(frozen, net)


class Listed(Tied):
    """Also reads a parameter from a list that torch knows nothing of."""

    def __init__(self):
        super().__init__()
        self.biases = [self.decoder.bias]

    def forward(self, words):
        return super().forward(words) * self.biases[0]


def test_a_parameter_in_a_plain_list_is_loaded_too():
    (_, frozen), other = pair(Listed), Listed().double()
    frozen.double().load_state_dict(other.state_dict())
    assert_same(frozen, other)


class Tasks(nn.Module):
    """Gives a layer one of several tensors in each call."""

    def __init__(self, layer, name, kind):
        super().__init__()
        self.net, self.layer, self.name = make(), layer, name
        choices = torch.randn(2, *getattr(self.net[layer], name).shape)
        self.choices = nn.Parameter(choices) if kind == "attribute" else nn.ParameterList(list(choices))
        if kind == "attribute":
            delattr(self.net[layer], name)

    def forward(self, task):
        setattr(self.net[self.layer], self.name, self.choices[task])
        return self.net(WORDS)


@pytest.mark.parametrize("kind", ["attribute", "parameter"])
@pytest.mark.parametrize("place", [(0, "amplitude"), (0, "phase"), (1, "offset"), (2, "weight")], ids=str)
def test_what_a_parent_assigns_is_read_in_every_call(place, kind):
    net = Tasks(*place, kind).eval()
    frozen = ql.freeze(net)
    assert_close([frozen(task) for task in (0, 1, 0)], [net(task) for task in (0, 1, 0)])


def test_assigned_pruned_and_passed_tensors_are_followed():
    (net, frozen), other = pair(), make()
    assert_close(torch.func.functional_call(frozen, other.state_dict(), WORDS), other(WORDS))
    assert_same(frozen, net)
    for each in (net, frozen):
        each[2].weight = other[2].weight
        prune.l1_unstructured(each[0], "amplitude", 0.3)
    assert_same(frozen, net)
    other[2].weight.data.normal_()
    assert_same(frozen, net)


def test_a_parametrised_net_is_frozen_and_loaded():
    def parametrised():
        net = make()
        parametrize.register_parametrization(net[2], "weight", nn.Tanh())
        nn.utils.parametrizations.weight_norm(net[5])
        return net

    (net, frozen), other = pair(parametrised), parametrised()
    assert_same(frozen, net)
    frozen.load_state_dict(other.state_dict())
    assert_same(twin := copy.deepcopy(frozen), other)
    with pytest.raises(RuntimeError, match="read-only"):
        twin[5].bias.zero_()


def test_a_saved_state_dict_holds_plain_tensors():
    (net, frozen), file = pair(), io.BytesIO()
    torch.save(frozen.state_dict(), file)
    file.seek(0)
    for state in (torch.load(file), copy.deepcopy(frozen.state_dict())):
        assert {type(x) for x in state.values()} == {torch.Tensor}
        assert_equal(state, net.state_dict())


def test_an_exported_program_stays_as_it_was_and_is_saved_without_qlayers():
    (net, frozen), file = pair(), io.BytesIO()
    program = export(frozen, (WORDS,))
    frozen.load_state_dict(make().state_dict())
    torch.export.save(program, file)
    assert b"read_only" not in file.getvalue()
    assert_close([x.module()(WORDS) for x in (program, torch.export.load(file))], [net(WORDS)] * 2)
    frozen.load_state_dict(net.state_dict())
    torch.export.export(frozen, (WORDS,)).module().half()
    assert_same(frozen, net)


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
def test_torchs_layers_in_it_are_traced_compiled_and_mapped():
    (net, frozen), other, words = pair(), make(), ids(6, 4).view(2, 3, 4)
    assert_close(torch.jit.trace(frozen, WORDS)(words[0]), net(words[0]))
    assert_close(torch.vmap(frozen)(words), torch.vmap(net)(words))
    torch.compiler.reset()
    fast = torch.compile(frozen, backend="aot_eager", fullgraph=True)
    assert_close(fast(WORDS), net(WORDS))
    frozen.load_state_dict(other.state_dict())
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_close(fast(WORDS), other(WORDS))


def test_it_is_freed_without_the_garbage_collector():
    frozen = pair()[1]
    parts = [weakref.ref(part) for part in frozen.modules()]
    gc.disable()
    try:
        del frozen
        assert not any(part() is not None for part in parts)
    finally:
        gc.enable()
