import contextlib

import torch

from qlayers.backends import jacobi, native
from tests.records import DIFFERENTIABLE

OPERATIONS = [
    name for name in native.extension.operations() if name in DIFFERENTIABLE and name not in jacobi.OPERATIONS
]


@contextlib.contextmanager
def threads(count):
    previous = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(previous)
