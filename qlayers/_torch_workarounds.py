"""The only code that changes torch's own settings or functions. `docs/torch.md` lists these changes for users.

Each workaround names the fault that it avoids and the releases that have it. None is applied before qlayers is traced,
and each is undone as early as torch allows.
"""

import contextlib
import dataclasses
import functools
import importlib
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from qlayers._torch import _find, _gone, exporting_to_onnx, run_while_tracing

# Each rewrite maps a program, and a test of whether torch can translate a node, to a new program. Importing
# `qlayers.export` adds one.
onnx_rewrites: list[Callable[..., Any]] = []


def install_workarounds() -> None:
    """Protect the graph that a compiler or exporter is tracing. Every traced entry point must call this.

    It runs while tracing and leaves nothing in the graph. Outside a trace it does nothing.
    """
    # This cannot be tested inside `_install`, where torch 2.10 says that it is not compiling.
    if torch.compiler.is_compiling():
        _install()


@run_while_tracing
def _install() -> bool:
    # This cannot be tested in traced code, where torch 2.10 says that it is exporting whenever it compiles.
    if not torch.compiler.is_exporting():
        _keep_saved_tensors()
        _scatter_out_of_place()
    if exporting_to_onnx():
        _patch_onnx_exporter()
    return True


_withheld: list[bool] = []  # not empty while donation is switched off for the graph that is being compiled


def _keep_saved_tensors() -> None:
    """Switch `donated_buffer` off until this graph is compiled.

    Fault: the backward pass may overwrite a saved complex tensor while it still needs a saved real view of it. The
    gradient of `view_as_real(z.exp()).square() * scales` is then wrong. The views may be the user's own, so no care
    inside qlayers would do. Donation came with pytorch/pytorch#129496, and pytorch/pytorch#122457 is the same oversight
    in the reuse of buffers. We know no report of this one.

    Releases: 2.10 to 2.14 all give that wrong gradient. No fix is known.
    """
    donates = _find("torch._functorch.config:donated_buffer")
    if donates is None:
        raise _gone("torch._functorch.config.donated_buffer", "compiling complex tensors safely")
    if donates:
        torch._functorch.config.donated_buffer = False
        # If torch lacks this list, the setting stays off, which costs other graphs a little memory.
        after_compiling = _find("torch._dynamo.callback:callback_handler.end_callbacks", [])
        if _donate_again not in after_compiling:
            after_compiling.append(_donate_again)
        _withheld.append(True)


def _donate_again(*_: Any) -> None:
    if _withheld:
        _withheld.clear()
        torch._functorch.config.donated_buffer = True


@functools.cache
def _scatter_out_of_place() -> None:
    """Keep Inductor from writing in place into a view of a complex tensor. Real tensors are left as they were.

    This lasts for the process, since a backward pass is compiled only when it first runs.

    Fault: after `z.diagonal().real.mul_(0.5)`, which is part of the gradient of QR, nothing makes `z @ w` wait for the
    write. pytorch/pytorch#198101 reports a like fault with other views that Inductor leaves to torch's own kernels.

    Releases: 2.10 to 2.14 all lack that dependency, though the order may happen to be right. No fix is known.
    """
    passes = "torch._inductor.fx_passes.reinplace"
    names = "_generalized_scatter", "inplaceable_ops", "scatter_always_uses_mutation"
    scatter, inplaceable, always = [_find(f"{passes}:{name}") for name in names]
    if always is None or inplaceable is None or scatter not in inplaceable:
        importlib.import_module("torch._inductor.config").reorder_for_peak_memory = False  # type: ignore[attr-defined]
        return

    def unless_complex(test: Callable[[Any], bool]) -> Callable[[Any], bool]:
        return lambda node: not node.args[0].meta["val"].is_complex() and test(node)

    rule = inplaceable[scatter]
    inplaceable[scatter] = dataclasses.replace(rule, extra_check=unless_complex(rule.extra_check))
    setattr(importlib.import_module(passes), names[-1], unless_complex(always))


_EXPORTER = "torch.onnx._internal.exporter"
_onnx_patches = [contextlib.ExitStack()]  # the patches of the latest export


class _Exporting(int):
    """Replaces True in torch's "ONNX export in progress" flag, and undoes our patches when torch resets the flag.

    torch resets it however the export ends, and that is the only way for us to learn of a failed export.
    """

    patches: contextlib.ExitStack

    def __del__(self) -> None:
        self.patches.close()


def _patch_onnx_exporter() -> None:
    """Patch the ONNX exporter until the current export ends."""
    exporting = _needed_for_onnx("_flags:_is_onnx_exporting")
    if exporting is not True:  # it is patched already, or the exporter is TorchScript's
        return
    _onnx_patches.pop().close()  # still open only if a model holds a reference to an earlier export's flag
    flag = _Exporting(True)
    flag.patches = contextlib.ExitStack()
    _onnx_patches.append(flag.patches)
    _rewrite_before_translation(flag.patches)
    if torch.__version__ < "2.13":
        _find_overloads_by_schema(flag.patches)
    vars(sys.modules[f"{_EXPORTER}._flags"])["_is_onnx_exporting"] = flag


def _needed_for_onnx(path: str) -> Any:
    found = _find(f"{_EXPORTER}.{path}")
    if found is None:
        raise _gone(f"{_EXPORTER}.{path}", "exporting to ONNX")
    return found


def _replace(patches: contextlib.ExitStack, original: Any, replacement: Any) -> None:
    module = sys.modules[original.__module__]
    setattr(module, original.__name__, replacement)
    patches.callback(setattr, module, original.__name__, original)


def _rewrite_before_translation(patches: contextlib.ExitStack) -> None:
    """Pass the program through `onnx_rewrites`.

    Fault: the exporter cannot translate most complex operators (pytorch/pytorch#126972), and takes further steps only
    from its caller.

    Releases: 2.10 and later.
    """
    translate, dispatch = map(_needed_for_onnx, ["_core:_exported_program_to_onnx_program", "_dispatching:dispatch"])

    def rewrite_and_translate(program: Any, *, registry: Any, **options: Any) -> Any:
        patches.close()
        rewritten = program
        if _needed_for_onnx("_flags:_is_onnx_exporting") is not True:  # otherwise this is a later, unrelated export
            for rewrite in onnx_rewrites:
                rewritten = rewrite(rewritten, lambda node: dispatch(node, registry)[0] is not None)
        translated = translate(rewritten, registry=registry, **options)
        translated.exported_program = program  # `verify=True` compares against this
        return translated

    _replace(patches, translate, rewrite_and_translate)


def _find_overloads_by_schema(patches: contextlib.ExitStack) -> None:
    """Let the exporter promote the types of `2 * complex_parameter` and `where(mask, 1, 0.5)`.

    Fault: it takes the first operator that a call dispatches for the call's overload, and fails with "Expected same
    OpOverload packet" when another comes first. We know no report of it.

    Releases: up to 2.12. From 2.13 on, torch reads the schemas too.
    """
    by_dispatch = _find("torch.onnx._internal.fx.passes.type_promotion:find_compatible_op_overload")

    def find_overload(packet: Any, args: Any, kwargs: Any) -> Any:
        try:
            return by_dispatch(packet, args, kwargs)
        except AssertionError:
            return getattr(packet, torch._C._jit_resolve_packet(packet._qualified_op_name, *args, **kwargs))

    _replace(patches, by_dispatch, find_overload)


def outside_the_trace(function: Callable[[], Any]) -> Any:
    """Call a function eagerly in the middle of an export. Return None if that cannot be done.

    Fault: `torch.compiler.is_compiling()` reads a process-wide flag, so the flag is cleared during the call.

    Releases: all that have the flag.
    """
    flags = vars(torch.compiler)
    before = {name: flags.get(name) for name in ("_is_compiling_flag", "_is_exporting_flag")}
    if None in before.values():
        return None
    flags.update(dict.fromkeys(before, False))
    try:
        with ThreadPoolExecutor(1) as thread:  # the rest of a tracer's state is thread-local
            return thread.submit(function).result()
    finally:
        flags.update(before)
