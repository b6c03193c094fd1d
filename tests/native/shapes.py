import contextlib

import torch

from qlayers.backends import jacobi, native

OPERATIONS = [name for name in native.extension.operations() if name not in jacobi.OPERATIONS]


@contextlib.contextmanager
def threads(count):
    previous = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(previous)
