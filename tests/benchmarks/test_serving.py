"""Every way of serving gives the net's numbers. With `-s` this prints their latencies."""

import pytest

pytest.importorskip("onnxruntime", reason='needs pip install ".[onnx]"')

from tests.benchmarks import meters, serving


@pytest.mark.skipif(meters.DEVICE != "cpu", reason="it times the CPU")
def test_serving(pytestconfig):
    found = serving.latencies(*((serving.TINY, 0) if pytestconfig.option.tiny else (serving.SIZES, 2.0)))
    print(serving.table(found))
    assert list(found) == ["eager", "frozen", "onnxruntime", "AOTInductor"]
