"""These tests need a GPU. With QLAYERS_REHEARSE=1, those that can run in the interpreter do so, at small sizes."""

import os

import pytest
import torch


@pytest.fixture(autouse=True)
def gpu_or_rehearsal():
    if not (torch.cuda.is_available() or os.environ.get("QLAYERS_REHEARSE")):
        pytest.skip("needs a GPU")
    yield
    torch.cuda.empty_cache()


@pytest.fixture
def gpu():
    if not torch.cuda.is_available():
        pytest.skip("cannot be rehearsed without a GPU")


@pytest.fixture
def sized():
    """Sizes as they are on a GPU, and cut down in a rehearsal."""
    return lambda *sizes: sizes if torch.cuda.is_available() else tuple(min(size, 5) for size in sizes)
