"""Every way of serving gives the net's numbers. With `-s` this prints their latencies."""

import pytest
from torch._inductor import config

pytest.importorskip("onnxruntime", reason='needs pip install ".[onnx]"')

from tests.benchmarks import meters, serving

QUICK_TO_COMPILE = {
    "cpp.vec_isa_ok": False,
    "aot_inductor.precompile_headers": False,
    "aot_inductor.compile_wrapper_opt_level": "O0",
}


@pytest.mark.skipif(meters.DEVICE != "cpu", reason="it times the CPU")
def test_serving(pytestconfig):
    tiny = pytestconfig.option.tiny
    with config.patch(QUICK_TO_COMPILE if tiny else {}):
        found = serving.latencies(*((serving.TINY, 0) if tiny else (serving.SIZES, 2.0)))
    print(serving.table(found))
    assert list(found) == ["eager", "frozen", "onnxruntime", "AOTInductor"]
