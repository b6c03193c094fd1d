"""Nets for inference."""

import contextlib
import copy
import weakref
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from qlayers.backends import graphs
from qlayers.layers.learned import Learned
from qlayers.layers.memo import Budget, has_same_layout
from qlayers.layers.read_only import ReadOnly, read_only_copy, snapshot
from qlayers.runtime import checks

Module = TypeVar("Module", bound=nn.Module)


def _stored(module: nn.Module) -> list[tuple[dict[str, Any], str, Tensor]]:
    """The module's own tensors that its state dict holds, each with the dictionary and the name that it is under."""
    holders: list[dict[str, Any]] = [module._parameters, module._buffers]
    skipped = module._non_persistent_buffers_set
    return [(held, name, x) for held in holders for name, x in held.items() if x is not None and name not in skipped]


def _is_plain(tensor: Tensor) -> bool:
    """Sharded, quantised, sparse and lazy tensors are left as they are."""
    plain = type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided
    return plain and not (tensor.is_nested or tensor.is_quantized)


class Frozen(nn.Module):
    """What each module of a frozen net is, besides its own class. Its read-only tensors are replaced, not written.

    The exception is memory that a CUDA graph reads. The graph holds its address, so new values are written there.
    """

    _unfrozen_class: type[nn.Module]
    _budget: Budget
    _ties: dict[str, list[tuple["Frozen", str]]] = {}  # noqa: RUF012 (by name, every place that holds a tied tensor)

    def train(self, mode: bool = True) -> Any:
        """Stay in eval mode, also inside a net that trains."""
        return super().train(False)

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        with self._writable(Tensor.detach):
            return super()._apply(*args, **kwargs)

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        with self._writable(Tensor.clone):
            super()._load_from_state_dict(*args, **kwargs)

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        for _, name, tensor in [] if keep_vars else _stored(self):
            if type(tensor) is ReadOnly and prefix + name in destination:
                destination[prefix + name] = read_only_copy(tensor)

    @contextlib.contextmanager
    def _writable(self, plain: Callable[[Tensor], Tensor]) -> Iterator[None]:
        """Let torch work on plain tensors, and then take a new snapshot of each one that it has replaced."""
        slots = [(held, name, x) for held, name, x in _stored(self) if type(x) is ReadOnly]
        copies = {id(old): plain(old._value) for _, _, old in slots}  # one for a tensor that has two names
        for held, name, old in slots:
            held[name] = nn.Parameter(copies[id(old)], False) if held is self._parameters else copies[id(old)]
        try:
            yield
        finally:
            results = [held[name] for held, name, _ in slots]
            for held, name, old in slots:
                held[name] = old
            changed: dict[int, Frozen] = {}
            for (_, name, old), result in zip(slots, results, strict=True):
                if not _is_same(result, old._value):
                    new = _successor(old, result)
                    for module, key in [(self, name), *self._ties.get(name, [])]:
                        module._replace(key, new)
                        changed[id(module)] = module
            for module in changed.values():
                if isinstance(module, Learned) and module._memo is not None:
                    module._memo.refresh_for_graphs()

    def _replace(self, name: str, tensor: ReadOnly) -> None:
        held: dict[str, Any] = self._parameters if name in self._parameters else self._buffers
        if type(held.get(name)) is ReadOnly:
            held[name] = tensor
            if isinstance(self, Learned):
                self._start_memo(self._budget)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """pickle finds a class by its name, and this one has the name of its base."""
        recipe: Any = super().__reduce_ex__(protocol)
        rebuild, arguments, *state = recipe
        call = [self._unfrozen_class if x is type(self) else x for x in (rebuild, *arguments)]
        return _rebuild_frozen, tuple(call), *state

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._take_snapshots()

    def _take_snapshots(self) -> "Frozen":
        """For a new copy of a module, whose tensors are plain. A tied one carries its snapshot to its other holders."""
        for held, name, x in _stored(self):
            if _is_plain(x):
                if not hasattr(x, "_snapshot"):
                    vars(x)["_snapshot"] = snapshot(x, isinstance(x, nn.Parameter), weakref.ref(x))
                held[name] = vars(x)["_snapshot"]
        if isinstance(self, Learned):
            self._start_memo(self._budget)
        return self


def _successor(old: ReadOnly, values: Tensor) -> ReadOnly:
    """A module may still read the tensor that was first copied, from a list of its own, so that gets the values too."""
    stays = graphs.is_read_by_a_graph(old._value) and has_same_layout(old._value, values)
    new = snapshot(values, isinstance(old, nn.Parameter), old._source, old._value if stays else None)
    if (source := old._source()) is not None and not (source.is_meta or new.is_meta):
        with torch.inference_mode(False):
            source.data = new.clone()
    return new


def _is_same(new: Tensor, old: Tensor) -> bool:
    """As after a `.to()` that had nothing to do."""
    return new.untyped_storage() is old.untyped_storage() and (new.dtype, new.stride()) == (old.dtype, old.stride())


_frozen_classes: weakref.WeakValueDictionary[type, type] = weakref.WeakValueDictionary()


def _make_frozen(module: Any) -> Frozen:
    """Give a module a subclass of its class, as `torch.nn.utils.parametrize` does."""
    if not isinstance(module, Frozen):
        cls: Any = type(module)
        if (frozen := _frozen_classes.get(cls)) is None:
            members: dict[str, Any] = {
                "__module__": cls.__module__,
                "__qualname__": cls.__qualname__,
                "_unfrozen_class": cls,
            }
            if hasattr(cls, "__deepcopy__"):  # as a parametrised module has, which skips `__setstate__`
                members["__deepcopy__"] = lambda self, memo: _make_frozen(
                    cls.__deepcopy__(self, memo)
                )._take_snapshots()
            bases = (Frozen,) if cls is nn.Module else (Frozen, cls)
            frozen = _frozen_classes[cls] = type(cls.__name__, bases, members)
        object.__setattr__(module, "__class__", frozen)
    return module


def _rebuild_frozen(rebuild: Callable[..., nn.Module], *arguments: Any) -> Frozen:
    return _make_frozen(rebuild(*arguments))


class _CopyingResults(torch.overrides.TorchFunctionMode):
    """Lets `deepcopy` take the results that a module holds, such as a pruned weight, which torch refuses."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is torch.Tensor.__deepcopy__ and not args[0].is_leaf:
            return args[0].detach().clone()
        return function(*args, **(kwargs or {}))


def freeze(module: Module, *, max_bytes: int = 2**30) -> Module:
    """Take a read-only snapshot of any module for inference. It gives the outputs of `module.eval()`.

    Its layers compute once what depends only on their parameters: kets, unitaries, channels and effects. Where words
    are mixed and then measured, each word's outcomes become one row of a table `[V, G]`, which a call only pools. All
    of this is made on first use. `torch.export` and `torch.onnx.export` store these tables in the program, whereas
    `torch.compile` reads the parameters.

    Its outputs are always those of its state dict, and `load_state_dict` and `.to()` change both. `parameters()`,
    `buffers()` and `state_dict()` give read-only tensors, for torch's own layers too: writing one raises
    `RuntimeError`, and so does `requires_grad_(True)`. A write through a raw address changes nothing, because the
    snapshot computes with a private second copy of each tensor. `.train()` leaves it in eval mode. Gradients still
    reach its inputs. A tensor that is assigned to a layer, or passed to `functional_call`, is read in every call.
    A CUDA graph that was captured from it follows `load_state_dict`.

    Args:
        module: it is left as it is. To update the snapshot, train this one and load its state dict.
        max_bytes: the most that the tables of outcomes may take together. Words whose table does not fit are measured.

    Example:
        >>> import qlayers as ql
        >>> net = nn.Sequential(ql.ComplexEmbeddingMixture(100, 8), ql.Measurement(8, 20))
        >>> ids = torch.randint(100, (4, 10))
        >>> torch.allclose(freeze(net)(ids), net(ids))
        True
    """
    if not isinstance(module, nn.Module):
        raise TypeError(f"module must be a torch.nn.Module, got {type(module).__name__}")
    budget = Budget(checks.size("max_bytes", max_bytes))
    with torch.inference_mode(False), torch.no_grad(), _CopyingResults():
        frozen = copy.deepcopy(module).eval().requires_grad_(False)
    compiled = torch.jit.ScriptModule, torch.fx.GraphModule  # these manage their own classes
    parts = [_make_frozen(part) for part in frozen.modules() if not isinstance(part, compiled)]
    places: dict[int, list[tuple[Frozen, str]]] = {}
    for part in parts:
        for _, name, tensor in _stored(part):
            places.setdefault(id(tensor), []).append((part, name))
    for part in parts:
        ties = {name: places[id(x)] for _, name, x in _stored(part) if len(places[id(x)]) > 1}
        vars(part).update(_budget=budget, _ties=ties)
        part._take_snapshots()
    return frozen
