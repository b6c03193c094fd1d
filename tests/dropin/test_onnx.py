"""ONNX files, run by onnxruntime at other sizes than they were exported at."""

import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.utils import _pytree as pytree

import qlayers as ql
from examples.efnn.model import EFNN
from examples.qpin.model import QPIN, Design
from qlayers import _torch
from qlayers import functional as F
from qlayers.runtime.loops import fold
from tests.dropin.cases import D, G, V, assert_close, ids, kets, weights_and_mask

onnxruntime = pytest.importorskip("onnxruntime")
pytest.importorskip("onnxscript")
pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore:.*axis name:UserWarning")
BATCH = LENGTH = Dim.DYNAMIC
TOKENS = {0: BATCH, 1: LENGTH}


def as_real(values):
    return [torch.view_as_real(x.resolve_conj()) if x.is_complex() else x for x in pytree.tree_leaves(values)]


def served(model, inputs, shapes=None):
    """The exported graph, and a function that runs it."""
    program = torch.onnx.export(model, inputs, dynamic_shapes=shapes, verbose=False)
    session = onnxruntime.InferenceSession(program.model_proto.SerializeToString())

    def run(*inputs):
        feed = {x.name: y.numpy() for x, y in zip(session.get_inputs(), as_real(inputs), strict=True)}
        return [torch.from_numpy(x) for x in session.run(None, feed)]

    return program.model.graph, run


def check(model, make, shapes):
    graph, run = served(model, make(3, 7), shapes)
    for sizes in [(5, 12), (1, 1)]:
        inputs = make(*sizes)
        assert_close(run(*inputs), as_real(model(*inputs)))
    return graph


class Calling(nn.Module):
    def __init__(self, function, **parameters):
        super().__init__()
        self.function, self.held = function, nn.ParameterDict(parameters)

    def forward(self, inputs):
        return self.function(*inputs, **self.held)


def test_a_net_that_was_never_called_brings_its_table_and_nothing_else(tmp_path):
    def make():
        layers = ql.ComplexEmbeddingMixture(V, D, 0), ql.Measurement(D, G, scaled=True), nn.BatchNorm1d(G)
        return nn.Sequential(*layers, nn.Linear(G, 2)).eval()

    net, frozen = make(), ql.freeze(make())
    frozen.load_state_dict(net.state_dict(), assign=True)
    graph, run = served(frozen, (ids(1, 7),), [TOKENS])
    for words in ids(5, 12), ids(1, 1), torch.zeros(2, 3, dtype=torch.long):
        assert_close([run(words), frozen(words)], [net(words)] * 2)
    shapes = [tuple(x.shape) for x in graph.initializers.values()]
    assert (V + 1, G) in shapes and not any(D in shape for shape in shapes)


def test_qpin():
    def make(batch, length):
        present = torch.rand(batch, 3) < torch.tensor([1, 0.6, 0.6])
        turns, speakers = int(present.sum()), torch.randint(3, (batch, 3))
        mask = weights_and_mask(turns, length)[1]
        vectors = torch.where(mask[..., None], torch.randn(turns, length, D), torch.nan)
        return vectors, ids(turns, length), mask, present, speakers, torch.randn(batch, 3, D)

    net = QPIN(Design(speakers="both", context_turns=2, measurements=G), D, V, 3, 2)
    nn.init.normal_(net.word_phase.weight)
    check(ql.freeze(net), make, [TOKENS] * 3 + [{0: BATCH}] * 3)


def test_efnn():
    def make(*sizes):
        return [torch.randn(*sizes, 4), torch.randn(*sizes, 5)], weights_and_mask(*sizes)[1]

    check(ql.freeze(EFNN([4, 5], 3)), make, [[TOKENS] * 2, TOKENS])


def test_a_loop_over_time_runs_at_any_length():
    def step(state, new, matrix):
        state = state @ matrix.mH + new
        return state, state.real

    def function(x, matrix):
        loop = F.polar(x, x).sum(1), [x.transpose(0, 1)], [matrix.detach()]
        own = _torch.scan(lambda *xs: [y.clone() for y in step(*xs)], *loop)  # as a user's loop over complex values
        return fold(step, *loop), own

    model = Calling(function, matrix=kets(D, D) / D).eval()
    check(model, lambda *sizes: ([torch.randn(*sizes, D)],), [[TOKENS]])


def test_the_users_own_complex_code():
    def function(x, y, weight):
        z = F.polar(x, y)
        return [
            *(z / weight, z / 2j, 1 - z.conj(), z.abs(), z.angle(), z.sgn(), z.exp(), z.log(), z.sqrt(), z**2),
            *(torch.polar(x.abs(), y), torch.complex(x, y[0]), torch.add(z, z.mH, alpha=2j), z.conj().imag),
            *(nn.functional.linear(z, weight, weight[0]), torch.addmm(z, z, weight, beta=2), z.norm(dim=-1)),
            *(torch.einsum("ij,...j->...i", weight, z), torch.fft.fft(z), z.triu().cumsum(0), *z.chunk(2)),
            *(torch.cat([z, x]), z.masked_fill(x > 0, 1j), (z == z.mT).float(), (z / x.relu()).isfinite().float()),
            *(z @ torch.linalg.matrix_exp(weight), (x.double() * 1e-60 * 1e60).float(), x.amax()),
            torch.searchsorted(x[0].abs().cumsum(0), y.abs(), right=True).float(),
        ]

    model, inputs = Calling(function, weight=kets(4, 4)).eval(), ([torch.randn(4, 4), torch.randn(4, 4)],)
    assert_close(served(model, inputs)[1](*inputs), as_real(model(*inputs)))


def test_a_program_that_holds_fused_operations():
    model, inputs = Calling(F.polar), ([torch.randn(3, 4), torch.randn(3, 4)],)
    assert_close(served(torch.export.export(model, inputs), inputs)[1](*inputs), as_real(model(*inputs)))


def test_what_needs_an_eigensolver_says_so():
    model = Calling(lambda x: F.entropy(ql.DensityMatrix.from_dense(x))).eval()
    with pytest.raises(torch.onnx.OnnxExporterError, match="eigensolver"):
        served(model, ([F.mix(kets(3, 9, 4)).to_dense()],))


@pytest.mark.filterwarnings("ignore")
def test_the_older_exporter_is_refused(tmp_path):
    with pytest.raises(RuntimeError, match="dynamo=True"):
        torch.onnx.export(ql.ComplexEmbedding(V, D), (ids(3, 7),), tmp_path / "net.onnx", dynamo=False)
