"""Import qlayers as if torch had lost every private name that `_torch.py` probes, and train a step."""

import operator
import sys
from unittest import mock

import pytest
import torch

attrgetter = operator.attrgetter


def hiding(*names):
    if sys._getframe(1).f_globals["__name__"] == "qlayers._torch":
        raise AttributeError(names)
    return attrgetter(*names)


if __name__ == "__main__":
    with mock.patch.object(operator, "attrgetter", hiding):
        import qlayers as ql

    net = torch.nn.Sequential(
        ql.ComplexEmbedding(9, 4, padding_idx=0), ql.Mixture(), ql.Unitary(4), ql.Measurement(4, 3)
    )
    ids = torch.randint(9, (5, 6))

    def step():
        output = net(ids)
        return output, torch.autograd.grad(output.square().sum(), list(net.parameters()))

    found = step()
    with ql.use_backend("reference"):
        torch.testing.assert_close(found, step())
    with pytest.raises((IndexError, RuntimeError), match="num_embeddings"):
        net(ids + 9)
    x = torch.randn(3, 4, dtype=torch.complex64)
    rho, expected = ql.functional.mix(x), ql.functional.mix(x).to_dense()
    x[0] = 1
    torch.testing.assert_close(rho.to_dense(), expected)
    with pytest.raises(Exception, match="upgrade qlayers"):
        torch.compile(net, backend="aot_eager", fullgraph=True)(ids)
