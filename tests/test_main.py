import torch

import qlayers
from qlayers import diagnosis
from qlayers.__main__ import main


def test_the_native_back_end_is_active_and_right(capsys):
    assert main(["--check"]) == 0
    printed = capsys.readouterr().out
    assert "cpu: the native back end is active" in printed
    assert "Triton kernels: found" in printed


def test_check_fails_on_the_reference():
    with qlayers.use_backend("reference"):
        assert main(["--check"]) == 1


def test_wrong_numbers_fail(monkeypatch, capsys):
    monkeypatch.setattr(diagnosis, "MODELS", {"rounded": lambda *xs: diagnosis.chain(*xs) + 1e4 - 1e4})
    assert main([]) == 1
    assert "WRONG" in capsys.readouterr().out


def test_naive_torch_computes_the_same():
    inputs = diagnosis.sample(torch.device("cpu"))
    torch.testing.assert_close(diagnosis.step(diagnosis.chain, inputs), diagnosis.step(diagnosis.naive_chain, inputs))
