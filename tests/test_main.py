import torch

import qlayers
from qlayers import __main__ as command
from qlayers.backends import native
from qlayers.runtime.record import OPERATIONS


def test_the_native_back_end_is_active_and_right(capsys):
    assert command.main(["--check"]) == 0
    printed = capsys.readouterr().out
    assert "cpu: the native back end is active" in printed
    assert all(name in printed for name in OPERATIONS)


def test_check_fails_on_the_reference():
    with qlayers.use_backend("reference"):
        assert command.main(["--check"]) == 1


def test_wrong_numbers_fail(monkeypatch, forgetful, capsys):
    run = native.run

    def slightly_off(operation, backward, call):
        run(operation, backward, call)
        if operation == "measure_product" and backward:
            call.second_gradient *= 1.001

    monkeypatch.setattr(native, "run", slightly_off)
    assert command.main([]) == 1
    assert [line.split()[0] for line in capsys.readouterr().out.splitlines() if "WRONG" in line] == ["measure_product"]


def test_naive_torch_computes_the_same():
    inputs = command.sample(torch.device("cpu"))
    torch.testing.assert_close(command.chain(*inputs), command.naive_chain(*inputs))
