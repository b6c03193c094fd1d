import pytest

import qlayers
from tests.contract.conftest import poisoned_buffers  # noqa: F401

pytest.importorskip("triton")

from tests.kernels.interpreter import hasten

hasten()  # for the whole session, the contract suite included


@pytest.fixture
def backend_triton():
    with qlayers.use_backend("triton"):
        yield
