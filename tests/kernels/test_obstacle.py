import importlib.util
import subprocess
import sys

import pytest
import torch

from qlayers.backends import triton as backend
from qlayers.kernels.common import launch

CUDA = torch.device("cuda", 0)


@pytest.fixture(autouse=True)
def forgetful(monkeypatch):
    monkeypatch.setattr(backend, "obstacle", backend.obstacle.__wrapped__)


@pytest.fixture
def card(monkeypatch):
    def pretend(capability):
        monkeypatch.setenv("CC", "cc")
        monkeypatch.setattr(launch, "start_driver", lambda: None)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "Some GPU")

    return pretend


def test_ampere_will_do_and_turing_will_not(card):
    card((8, 0))
    assert backend.obstacle(CUDA) is None
    card((7, 5))
    assert "Some GPU is sm_75" in backend.obstacle(CUDA)


def test_other_makers(card, monkeypatch):
    assert "NVIDIA" in backend.obstacle(torch.device("mps"))
    card((9, 4))
    monkeypatch.setattr(torch.version, "hip", "6.4")
    assert "NVIDIA" in backend.obstacle(CUDA)


def test_no_compiler(card, monkeypatch):
    card((9, 0))
    monkeypatch.delenv("CC")
    monkeypatch.setenv("PATH", "")
    assert "C compiler" in backend.obstacle(CUDA)


def test_no_python_headers(card, monkeypatch):
    def fail():
        raise subprocess.CalledProcessError(1, "cc")

    card((9, 0))
    monkeypatch.setattr(launch, "start_driver", fail)
    assert "python3-dev" in backend.obstacle(CUDA)


def test_cpu_tensors_need_the_interpreter(monkeypatch):
    monkeypatch.setattr(launch, "INTERPRETED", False)
    assert "TRITON_INTERPRET=1" in backend.obstacle(torch.device("cpu"))


def test_missing_triton(monkeypatch):
    for name in [name for name in sys.modules if name.startswith("qlayers.kernels")]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setattr(sys.modules["qlayers"], "kernels", sys.modules["qlayers"].kernels)  # to have it put back
    monkeypatch.setitem(sys.modules, "triton", None)
    fresh = importlib.util.module_from_spec(backend.__spec__)
    backend.__spec__.loader.exec_module(fresh)
    assert "triton>=3.6" in fresh.obstacle(CUDA)
