"""Spare Triton's interpreter two chores that change no result and take half of its time."""

import dataclasses
import functools

from triton.runtime import interpreter


@functools.cache
def hasten():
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
