import pytest

import qlayers
from tests.contract.conftest import poisoned_buffers  # noqa: F401


@pytest.fixture(params=["reference", "native"])
def solver(request):
    """torch's solver, then the Jacobi solver."""
    with qlayers.use_backend(request.param):
        yield request.param
