import pytest

import qlayers
from tests.contract.conftest import poisoned_buffers  # noqa: F401

pytest.importorskip("triton")


@pytest.fixture
def backend_triton():
    pytest.importorskip("tests.kernels.interpreter").hasten()
    with qlayers.use_backend("triton"):
        yield
