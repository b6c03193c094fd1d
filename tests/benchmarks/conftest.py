import importlib
import os
import time

import pytest
import torch

import qlayers
from tests.benchmarks import meters, names
from tests.benchmarks.runner import Timer

_LEFT_OUT = pytest.StashKey[list]()
_START = pytest.StashKey[float]()


def pytest_addoption(parser):
    add = parser.getgroup("qlayers benchmarks").addoption
    add("--tiny", action="store_true", help="run everything once at tiny sizes, to check the suite itself")
    add("--only-qlayers", action="store_true", help="time no rival")
    add("--all-rivals", action="store_true", help="also time the rivals that have no chance, if they fit in memory")
    add("--static-sweeps", action="store_true", help="compile the rivals anew for each point of a sweep")
    add("--effort", type=int, default=1, metavar="N", help="time N times as many rounds")
    add("--stop-after", type=float, default=float("inf"), metavar="SECONDS", help="start no benchmark after this long")


def pytest_configure(config):
    config.stash[_LEFT_OUT], config.stash[_START] = [], time.monotonic()
    for group, meaning in names.GROUPS.items():
        config.addinivalue_line("markers", f"{group}: {meaning}")


def pytest_collection_modifyitems(items):
    def importance(item):
        marks = {mark.name for mark in item.iter_markers()}
        if "timer" not in item.fixturenames:
            return 5
        if marks & {"bandwidth", "nine"}:
            return 0
        if marks & {*names.JOB_GROUPS, "attention"}:
            return 2 if "graphs" in marks else 1
        return 4 if marks & {"sweep", "precision", "functions", "largest"} else 3

    items.sort(key=importance)  # --stop-after cuts from the end
    for item in items:
        if "timer" in item.fixturenames:
            item.add_marker(pytest.mark.benchmark(timer=meters.clock))


@pytest.fixture(scope="session", autouse=True)
def room_to_compile():
    """One formula is compiled for many shapes, and sizes that happen to be equal at first need not stay so."""
    with torch._dynamo.config.patch(recompile_limit=256), torch.fx.experimental._config.patch(use_duck_shape=False):
        yield


@pytest.fixture
def timer(benchmark, pytestconfig):
    too_late = time.monotonic() - pytestconfig.stash[_START] > pytestconfig.option.stop_after
    yield Timer(benchmark, pytestconfig.option, too_late)
    if benchmark.extra_info and not benchmark.stats:  # pytest-benchmark keeps no trace of what it did not time
        pytestconfig.stash[_LEFT_OUT].append({"left_out": "failed"} | benchmark.extra_info)


def pytest_benchmark_update_json(config, benchmarks, output_json):
    on_gpu = meters.DEVICE == "cuda"
    output_json["left_out"] = config.stash[_LEFT_OUT]
    output_json["setup"] = {
        "device": meters.DEVICE,
        "gpu": torch.cuda.get_device_name() if on_gpu else None,
        "threads": torch.get_num_threads(),
        "simd": torch.backends.cpu.get_cpu_capability(),
        "backend": qlayers.active_backend(meters.DEVICE),
        "versions": {"qlayers": qlayers.__version__, "torch": torch.__version__}
        | ({"Triton": importlib.import_module("triton").__version__} if on_gpu else {}),
        "huge_pages": os.environ.get("THP_MEM_ALLOC_ENABLE") == "1",
        "static_sweeps": config.option.static_sweeps,
        "tiny": config.option.tiny,
    }
