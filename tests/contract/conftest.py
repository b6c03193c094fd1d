import pytest
import torch


@pytest.fixture(autouse=True)
def poisoned_buffers():
    """torch.empty then gives NaN, which shows any entry that a kernel leaves unwritten."""
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield
    torch.use_deterministic_algorithms(False)
