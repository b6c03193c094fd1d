import pytest

from tests.contract.conftest import poisoned_buffers  # noqa: F401

pytest.importorskip("triton")
