"""ONNX files, run by onnxruntime at other sizes than they were exported at."""

import importlib

import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.utils import _pytree as pytree

import qlayers as ql
from examples.efnn.model import EFNN
from examples.qpin.model import QPIN, Design
from qlayers import _torch, serving
from qlayers import functional as F
from qlayers.export.constants import is_complex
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
    # onnxruntime's threads race on the repeated indices of such a node.
    reductions = [x.attributes.get("reduction") for x in program.model.graph.all_nodes() if x.op_type == "ScatterND"]
    assert all(x is None or x.value == "none" for x in reductions)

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


def rearrangements(z, x):
    """What the formulas do to complex matrices `[B, L, 4, 4]`, also beside real ones."""
    real, rows = x.to(z.dtype), z.flatten(0, 1)
    return [
        *(z.permute(1, 3, 0, 2), z.movedim(0, -1), z[:, :, None].expand(-1, -1, 3, -1, -1), z.mT.reshape(-1, 2, 8)),
        *(z.diagonal(0, -2, -1), z.diagonal(1, 3, 2), z.diagonal(0, 0, 1), z[..., 1:].diagonal(-1, -2, -1)),
        *(z[..., 0].diag_embed(), z[..., 0].diag_embed(1), real[..., 0].diag_embed(-1, 0, 1)),
        *(z.sum(), z.sum((1, -1), keepdim=True), x.sum(1, dtype=z.dtype), (z * x[..., :1]).sum(-2), z.mean(-1)),
        *(z * z.mH, real * 1j, z * x.shape[1], 2j + x, z + real[:1], real[..., :1] - z, z * (x > 0), z / x.shape[0]),
        *(torch.cat([z, real, x], -1), torch.stack([real, z], 1), z[..., 1::2], z.narrow(-2, 1, 2), z[:, -1]),
        *(nn.functional.pad(y, (1, 0, -1, 2)) for y in (z, real)),
        *(nn.functional.pad(y, (0, 0, 0, 0, 1, 0), value=2) for y in (z, real)),
        *(torch.where(x > 0, z, 0), torch.where(x > 0, 1j, real), torch.where(x[..., :1] > 0, real, z[:1])),
        *(torch.einsum("blij,bljk,blkm->bim", z, real, z.conj()), torch.einsum("...ii->...", z), z @ z[0, 0].mH),
        *(torch.einsum("blij,blji->bl", z, z), torch.bmm(rows, rows.conj()), torch.kron(z[0, 0], real[0, 0])),
        *(z.conj().resolve_conj(), z.conj_physical(), z.mH.imag, torch.view_as_real(z).flip(-1)),
        *(torch.view_as_complex(x.unflatten(-1, (2, 2))), torch.view_as_complex(torch.view_as_real(z) * 2)),
        *(z.cdouble().square().cfloat(), x.double().to(z.dtype), (x > 0).to(z.dtype), z.type_as(real), z.cdouble()),
        *(torch.zeros(x.shape[:2], dtype=z.dtype) + 1, torch.eye(4, dtype=z.dtype) * z),
        z.index_select(-1, torch.tensor([3, 0, 3])),
        *(z[:, :, 0, 0].diag_embed(), torch.where(x > 0, 1.0, 2.0) * z),
    ]


def sums(z, x):
    """Sums at repeated indices."""
    owner = (x[0, :, 0, 0] > 0).long()
    first, last = owner[:, None], torch.tensor([-1, 0, -1])
    return [
        *(y[:, :1].expand(-1, 2, -1, -1).index_add(1, owner, y, alpha=2) for y in (z, x)),
        *(y.new_zeros(2, 4, 4).index_put((owner,), y[0], accumulate=True) for y in (z, x)),
        z[0, 0].index_put((first, last), z[0, :, 0, :1], accumulate=True),
        x[0, 0].index_put((owner, owner), torch.tensor(1.0), accumulate=True),
        torch.ops.aten.index_put(z.permute(2, 0, 3, 1), [first, None, last], z[0, 0, 0, 0], True),
    ]


def matrices(*sizes):
    return ([kets(*sizes, 4, 4), torch.randn(*sizes, 4, 4)],)


@pytest.mark.parametrize("function", [rearrangements, sums])
def test_complex_operators_at_any_size(function):
    model = Calling(lambda z, x: function(F.polar(*torch.view_as_real(z).unbind(-1)), x)).eval()
    check(model, matrices, [[TOKENS] * 2])
    program, inputs = serving.export(model, matrices(3, 7), dynamic_shapes=[[TOKENS] * 2]), matrices(5, 12)
    assert_close(program.module()(*inputs), model(*inputs))
    calls = {node.target for node in program.graph.nodes if node.op == "call_function" and is_complex(node)}
    assert calls == {torch.ops.aten.view_as_complex.default}


def test_sums_under_a_mask():
    def function(x):
        z, rows, term = F.polar(x, x), x[:, 0] > 0, torch.tensor(1j)
        return [z.index_put(indices, term, accumulate=True) for indices in [(x > 0,), (rows, torch.tensor([1]))]]

    model, other = Calling(function).eval(), [torch.randn(9, 5)]
    assert_close(served(model, ([torch.randn(9, 5)],))[1](other), as_real(model(other)))


def test_an_infinity_beside_a_diagonal_stays_there():
    model = Calling(lambda x: [F.polar(x, x.sign()).diagonal(), x.diagonal()]).eval()
    x = torch.randn(3, 3)
    x[0, 1] = torch.inf
    assert_close(served(model, ([x],))[1]([x]), as_real(model([x])))


class Ragged(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.bag = ql.ComplexEmbeddingMixture(V, D), ql.ComplexEmbeddingBag(V, D)
        self.measurement = ql.Measurement(D, G)

    def forward(self, words, offsets):
        rho = self.words(words, "norm", offsets=offsets)
        return self.measurement(rho), self.bag(words, offsets=offsets)


def test_sets_of_any_sizes():
    def make(sets, length):
        return ids(sets, length).flatten(), torch.arange(sets).div(2, rounding_mode="floor") * length  # some are empty

    check(ql.freeze(Ragged()), make, [{0: Dim.DYNAMIC}] * 2)


class Towers(nn.Module):
    """A table that is read in several ways, also through a second layer."""

    def __init__(self, kind):
        super().__init__()
        self.table, self.tied = kind(2000, 16), kind(2000, 16)
        self.tied.amplitude, self.tied.phase = self.table.amplitude, nn.init.normal_(self.table.phase)

    def forward(self, words):
        states = [self.table(words), self.tied(words + 1)]
        if not isinstance(self.table, ql.ComplexEmbedding):
            states.append(self.table(words[0], offsets=words[0, :1] * 0))
        return [x if isinstance(x, torch.Tensor) else x.to_dense() for x in states]


def stored_bytes(model, *inputs):
    graph, run = served(model, inputs)
    assert_close(run(*inputs), as_real(model(*inputs)))
    return sum(x.const_value.nbytes for x in graph.initializers.values())


@pytest.mark.parametrize("kind", [ql.ComplexEmbeddingMixture, ql.ComplexEmbeddingBag, ql.ComplexEmbedding])
def test_a_shared_table_is_stored_once(kind):
    assert stored_bytes(ql.freeze(Towers(kind)), ids(3, 7)) < 1.3 * 2000 * 16 * 8


def test_a_matrix_that_is_read_in_several_layouts_is_stored_once():
    def function(x, weight):
        z = F.polar(x, x)
        padded = nn.functional.pad(2 * weight, (1, 0))
        layouts = [2 * weight, (2 * weight).conj(), padded, (2 * weight).view(100, 200).mT]
        return [z @ matrix for matrix in [*layouts, torch.linalg.qr(padded[:, 1:3]).Q]]

    assert stored_bytes(Calling(function, weight=kets(200, 100)).eval(), [torch.randn(3, 200)]) < 1.1 * 200 * 100 * 8


def exporters_functions():
    modules = "exporter._core", "exporter._flags", "fx.passes.type_promotion"
    return [dict(vars(importlib.import_module(f"torch.onnx._internal.{module}"))) for module in modules]


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_a_failed_export_leaves_torch_as_it_was(error):
    def function(x):
        F.polar(x, x)
        raise error

    before = exporters_functions()
    with pytest.raises((torch.onnx.OnnxExporterError, KeyboardInterrupt)) as failure:
        served(Calling(function).eval(), ([torch.randn(3)],))
    assert failure.traceback and exporters_functions() == before  # even while the failure's frames are alive


def test_a_net_that_keeps_torchs_flag_spoils_no_later_export():
    def function(x, fails):
        z = F.polar(x, x)
        kept.append(torch.onnx.is_in_onnx_export())
        assert kept[-1] and not fails
        return z * z

    before, kept, inputs = exporters_functions(), [], ([torch.randn(3)],)
    with pytest.raises(torch.onnx.OnnxExporterError):
        served(Calling(lambda x: function(x, True)).eval(), inputs)
    run = served(Calling(lambda x: function(x, False)).eval(), inputs)[1]
    assert_close(run(*inputs), as_real(F.polar(*inputs[0] * 2) ** 2))
    assert exporters_functions() == before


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
