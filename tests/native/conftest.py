import pytest

import qlayers
from qlayers.backends import native
from tests.contract.conftest import poisoned_buffers  # noqa: F401


@pytest.fixture(autouse=True)
def on_native():
    with qlayers.use_backend("native"):
        yield


@pytest.fixture(params=native.LEVELS)
def level(request, monkeypatch):
    """Each SIMD level that this CPU has."""
    monkeypatch.setattr(native, "level", native.LEVELS.index(request.param))
    return request.param
