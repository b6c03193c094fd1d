"""Run every layer and the spectral functions on a made-up device that refuses what Apple's MPS refuses.

A torch without MPS cannot differentiate tensors that claim to be there. So this takes torch's slot for devices that
are written in Python, which cannot be given back, and runs in a process of its own.
"""

import copy
import sys

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

import qlayers as ql
from qlayers import _torch
from qlayers import functional as F
from qlayers.runtime import mps, tensors
from tests.dropin import cases
from tests.dropin.inputs import kets

MISSING = ("linalg_qr", "_linalg_eigh", "_linalg_svd", "linalg_matrix_exp", "linalg_pinv")


class OnMac(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, held):
        layout = held.shape, held.stride(), held.storage_offset()
        tensor = torch.Tensor._make_wrapper_subclass(cls, *layout, dtype=held.dtype, device=MAC)
        torch._C._set_conj(tensor, held.is_conj())
        torch._C._set_neg(tensor, held.is_neg())
        tensor.held = held
        return tensor

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        given = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
        name, on_mac = operator.overloadpacket.__name__, any(isinstance(x, OnMac) for x in given)
        if on_mac and name not in ("copy_", "index", "index_put_"):
            assert all(isinstance(x, OnMac) or x.ndim == 0 for x in given), f"{name} is given tensors of two devices"
        if kwargs.get("device") is not None:
            on_mac, kwargs["device"] = kwargs["device"].type == MAC.type, torch.device("cpu")
        inner = tree_map_only(OnMac, lambda x: x.held, (args, kwargs))
        result = operator(*inner[0], **inner[1])
        if operator._schema.is_mutable and name.endswith("_"):
            return args[0]
        if not on_mac:
            return result
        if name in MISSING:
            raise NotImplementedError(f"{name} is not implemented for MPS")
        if any(getattr(x, "dtype", None) in (torch.float64, torch.complex128) for x in tree_leaves(result)):
            raise TypeError(f"{name}: the MPS framework doesn't support float64")
        return tree_map_only(torch.Tensor, OnMac, result)


class Mac(TorchDispatchMode):
    """Also catches the calls that make a tensor on the device."""

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        return OnMac.__torch_dispatch__(operator, types, args, kwargs)


def two_states(function):
    return lambda x, y: function(F.mix(x), ql.DensityMatrix.from_dense(F.mix(y).to_dense()))


FUNCTIONS = {
    "entropy": lambda x, y: F.entropy(F.mix(x)) + F.entropy(rho=F.mix(y), alpha=0.5),
    "entanglement_entropy": lambda x, y: F.entanglement_entropy(x, (2, 2)) * F.entanglement_entropy(y, (2, 2)),
    "eigenvalues": lambda x, y: F.eigenvalues(F.mix(x) + F.mix(y)),
    "mutual_information": lambda x, y: F.mutual_information(F.mix(x + y), (2, 2)),
    "negativity": lambda x, y: F.negativity(F.mix((x + y)[:, :1]), (2, 2)),
    "estimate_state": lambda x, y: F.measure(F.estimate_state(F.measure(F.mix(x), y[0]), y[0]), y[1]),
    "sites": lambda x, y: F.measure(F.tensor_product(*x.unbind(1)), F.tensor_product(*y.unbind(1)), log=True),
    "offsets": lambda x, y: F.measure(F.mix(x[0], offsets=torch.arange(0, 6, 3, device=x.device)), y[0]),
    "condition": lambda x, y: F.condition(F.mix(x), y[:, 0, :2], (2, 2), 0)[0].to_dense().abs(),
    **{
        function.__name__: two_states(function)
        for function in (F.fidelity, F.bures_distance, F.trace_distance, F.relative_entropy, F.cross_entropy, F.overlap)
    },
}


class Function(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.forward = function


def assert_same_on_mac(model, inputs):
    expected = cases.step(model, inputs)
    with Mac():
        moved = copy.deepcopy(model).to(MAC)
        found = cases.step(moved, torch.utils._pytree.tree_map(lambda x: x.to(MAC), inputs))
    assert all(x.device == MAC for x in found)
    cases.assert_close([x.held for x in found], expected)


def everything():
    with Mac(), pytest.raises(TypeError, match="float64"):
        torch.ones(2, device=MAC).double()
    for name in cases.CASES:
        print(name, flush=True)
        assert_same_on_mac(cases.Model(name), cases.make_inputs(name))
    for name, function in FUNCTIONS.items():
        print(name, flush=True)
        assert_same_on_mac(Function(function), (kets(3, 6, 4), kets(3, 6, 4)))


if __name__ == "__main__":
    torch.manual_seed(0)
    torch.utils.backend_registration._setup_privateuseone_for_python_backend("mac")
    MAC = torch.device("mac", 0)
    torch.__future__.set_overwrite_module_params_on_conversion(True)
    torch.autograd.set_multithreading_enabled(False)
    from_numbers = torch.tensor  # no dispatch mode sees where this puts its result
    torch.tensor = lambda data, device="cpu", **options: from_numbers(data, **options).to(device)
    mps.WITHOUT_DOUBLE = (MAC.type,)
    everything()  # as under any dispatch mode: by the formulas
    # On a real Mac no mode is active and the tensors are ordinary, so calls go to the executor.
    _torch.dispatch_modes = lambda: 0
    ordinary = tensors.ORDINARY
    for module in [module for name, module in sys.modules.items() if name.startswith("qlayers")]:
        if vars(module).get("ORDINARY") is ordinary:
            module.ORDINARY = ordinary | {OnMac}
    everything()
