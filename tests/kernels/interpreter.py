"""Spare Triton's interpreter the chores that change no result and take most of its time."""

import dataclasses
import functools

import triton.language as tl
from triton import knobs
from triton.runtime import interpreter


def _remember_types():
    """It builds the type and the shape of every value anew, with their names, and a table of dtypes for each."""
    make_block, make_tensor, numpy_dtype = tl.block_type.__init__, tl.tensor.__init__, interpreter._get_np_dtype
    blocks, tensors, dtypes = {}, {}, {}

    def block(self, element_ty, shape):
        key = element_ty.name, *[getattr(size, "value", size) for size in shape]
        if key not in blocks:
            make_block(self, element_ty, shape)
            blocks[key] = vars(self).copy()
        vars(self).update(blocks[key])

    def tensor(self, handle, type):
        if type.name not in tensors:
            make_tensor(self, None, type)
            tensors[type.name] = vars(self).copy()
        vars(self).update(tensors[type.name], handle=handle)

    def dtype(type):
        if type.name not in dtypes:
            dtypes[type.name] = numpy_dtype(type)
        return dtypes[type.name]

    tl.block_type.__init__, tl.tensor.__init__, interpreter._get_np_dtype = block, tensor, dtype


@functools.cache
def hasten():
    if not knobs.runtime.interpret:
        return
    _remember_types()

    # It works out whether each integer operation overflows, for an assert that is off.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)

    # It patches the language anew in each call of a device function. Once in a launch for each module will do.
    launch, call, patched = interpreter.GridExecutor.__call__, interpreter.InterpretedFunction.__call__, set()

    def launch_afresh(self, *arguments, **named):
        patched.clear()
        return launch(self, *arguments, **named)

    def call_once_patched(self, *arguments, **named):
        if self.fn.__module__ in patched:
            return self.rewrite()(*arguments, **named)
        patched.add(self.fn.__module__)
        return call(self, *arguments, **named)

    interpreter.GridExecutor.__call__, interpreter.InterpretedFunction.__call__ = launch_afresh, call_once_patched
