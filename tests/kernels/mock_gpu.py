"""Send CPU tensors along the GPU's route through qlayers, and log what would be launched. Nothing is computed."""

import contextlib
import functools
import warnings
from types import SimpleNamespace
from unittest import mock

import torch
import triton
from torch.utils._pytree import tree_leaves, tree_map_only

import qlayers
from qlayers.backends import jacobi, native
from qlayers.backends import triton as backend
from qlayers.kernels.common import launch
from qlayers.runtime import dispatch, executor

PROCESSORS = 132  # of an H100
_ONLY_ON_THE_HOST = ("empty", "new_empty", "resize", "set_", "_unsafe_view", "lift", "detach", "sym_", "is_", "_has_")
_WAITING = {"tolist", "cpu", "lift_fresh", "_local_scalar_dense", "equal", "nonzero", "masked_select", "bincount"}
_WAITING |= {"repeat_interleave", "_linalg_check_errors", "_linalg_eigh", "_linalg_svd", "linalg_matrix_exp"}
_WAITING |= {
    "linalg_pinv",
    "linalg_eig",
    "linalg_lstsq",
    "_unique2",
    "unique_dim",
    "unique_consecutive",
    "index by a mask",
}
_KEYS = "CPU", "CompositeExplicitAutograd", "CompositeExplicitAutogradNonFunctional"


@functools.cache
def torch_kernels():
    """The overloads of torch's operators that launch something: those that are no view, allocation or composite."""
    found, has_kernel = [], torch._C._dispatch_has_kernel_for_dispatch_key
    for full_name in torch._C._dispatch_get_all_op_names():
        space, _, name = full_name.partition("::")
        if space != "aten" or name.startswith(_ONLY_ON_THE_HOST) or has_kernel(full_name, "CompositeImplicitAutograd"):
            continue
        name, _, overload = name.partition(".")
        if any(has_kernel(full_name, key) for key in _KEYS) and not name.startswith("__"):
            operator = getattr(getattr(torch.ops.aten, name), overload or "default")
            if not operator.is_view and torch.Tag.inplace_view not in operator.tags:
                found.append(operator)
    return found


def _layout(x):
    if isinstance(x, torch.Tensor):
        return x.shape, x.dtype
    return tuple(map(_layout, x)) if isinstance(x, list | tuple) else x


def _like(x, device="cpu"):
    return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=device)


def _stub(operator, log):
    """It only allocates its results. That takes the host about as long as torch takes for a launch."""
    name, schema, known = operator.overloadpacket.__name__, operator._schema, {}
    written = [(place, x.name) for place, x in enumerate(schema.arguments) if x.alias_info and x.alias_info.is_write]

    def on_meta(args, kwargs):
        args, kwargs = tree_map_only(torch.Tensor, lambda x: _like(x, "meta"), (args, kwargs))
        if name == "_local_scalar_dense":
            return {torch.bool: False}.get(args[0].dtype, 0.0 if args[0].is_floating_point() else 0)
        if any(x.name == "device" for x in schema.arguments):
            kwargs["device"] = torch.device("meta")
        return operator(*args, **kwargs) if schema.returns else None

    def stub(*args, **kwargs):
        by_mask = "index" in name and any(getattr(x, "dtype", None) is torch.bool for x in tree_leaves(args[1:2]))
        log.append("index by a mask" if by_mask else name)
        key = _layout((args, *kwargs.values()))
        if key not in known:
            count, known[key] = len(log), on_meta(args, kwargs)
            del log[count:]
        found = known[key]
        if not isinstance(found, torch.Tensor | tuple | list):
            return found
        several = not isinstance(found, torch.Tensor)
        results = found if several else [found]
        if written and schema.returns[0].alias_info:
            targets = [args[place] if place < len(args) else kwargs[name] for place, name in written]
            results = [x if x.shape == y.shape else x.resize_(y.shape) for x, y in zip(targets, results, strict=True)]
        else:
            results = [None if x is None else _like(x) for x in results]
        return results if several else results[0]

    return stub


@contextlib.contextmanager
def _torch_stubbed(log):
    with torch.library._scoped_library("aten", "IMPL") as library:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # of overriding a kernel
            for operator in torch_kernels():
                library.impl(operator, _stub(operator, log), "CPU")
        yield


def _uncompiled(log, function, programs, options, arguments):
    """In the place of `launch_slowly`. Compiling would take minutes."""
    name = function.fn.__name__

    def run(*_):
        log.append(name)

    if programs:
        run()
    return SimpleNamespace(run=run, function=0, packed_metadata=())


@contextlib.contextmanager
def launching_by(launch_slowly, stream_of=lambda device: 0):
    """Launch as on a GPU. The given function stands in for Triton's dispatch, and returns the "compiled" kernel."""
    driver = SimpleNamespace(active=SimpleNamespace(get_current_stream=stream_of))
    executor.forget()
    with (
        mock.patch.multiple(launch, INTERPRETED=False, launch_slowly=launch_slowly, _compiled={}),
        mock.patch.object(triton.runtime, "driver", driver),
        mock.patch.object(backend, "obstacle", lambda *_: None),
        qlayers.use_backend("triton"),
    ):
        try:
            yield
        finally:
            executor.forget()


@contextlib.contextmanager
def _transfers_logged(log):
    """Moves between the host and the device, which the CPU's own operators do not show."""

    def logging(name, function):
        return lambda *args, **kwargs: log.append(name) or function(*args, **kwargs)

    methods = {name: logging(name, getattr(torch.Tensor, name)) for name in ("tolist", "cpu")}
    with mock.patch.multiple(torch.Tensor, **methods), torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("lift_fresh", logging("lift_fresh", lambda x: x), "CPU")  # a tensor of Python's numbers
        yield


def waits_in(log):
    """The launches that wait for the device or copy from the host. No CUDA graph can hold them."""
    return _WAITING.intersection(log)


@contextlib.contextmanager
def as_on_a_gpu():
    """Yield the log of launches, in which the names of our kernels end in `_kernel` and torch's operators do not."""
    log = []
    with (
        launching_by(functools.partial(_uncompiled, log)),
        mock.patch.multiple(torch.Tensor, is_cpu=False, is_cuda=True, create=True),
        mock.patch.object(launch, "WITHOUT_GPU", launch.Limits(PROCESSORS, True)),
        mock.patch.object(native, "obstacle", lambda _, name=None: None if name in jacobi.OPERATIONS else "no GPUs"),
        mock.patch.multiple(jacobi, solve=lambda *_: log.append("jacobi_kernel"), _MAX_SIDE_ON_CPU=jacobi.MAX_SIDE),
        mock.patch.multiple(dispatch, _warn=lambda *_: None, target_of=lambda *_: "data-centre GPU"),
        mock.patch.object(executor.Bound, "_compiled", lambda *_: None),
        _torch_stubbed(log),
        _transfers_logged(log),
    ):
        launch.limits.cache_clear()
        try:
            yield log
        finally:
            launch.limits.cache_clear()
