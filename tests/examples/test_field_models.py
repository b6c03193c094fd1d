"""Each model's own mechanism against its paper's formulas, and the quick runs that have enough rows to learn."""

import math

import pytest
import torch

import qlayers.functional as F
from examples import cnm, decision_fusion, qmf, qmn, qmnn, qpdn, qpm, qsann
from examples.common.posts import IDS, Tokens
from examples.datasets.answers import Question
from tests.benchmarks.jobs import outer
from tests.benchmarks.rivals import unit
from tests.circuits import textbook

assert_close = torch.testing.assert_close


def shaken(model):
    """Moves every parameter, so that phases and weights that start at zero count."""
    for parameter in model.parameters():
        parameter.data += 0.3 * torch.randn_like(parameter)
    return model.eval()


def born(rho, vectors):
    return torch.einsum("gi,...ij,gj->...g", vectors.conj(), rho, vectors).real


def tokens(*shape, size=5):
    return Tokens(torch.randn(*shape, size), torch.randint(IDS, shape), torch.ones(shape, dtype=torch.bool))


def kets_of(words, ids):
    return words.amplitude[ids] * torch.exp(1j * words.phase[ids])


def test_qpdn_measures_the_weighted_mixture_and_ignores_padding():
    model, ids = shaken(qpdn.QPDN(torch.randn(9, 4), 6, 3)), torch.tensor([3, 5, 8])
    rho = (model.importance[ids].softmax(0)[:, None, None] * outer(unit(kets_of(model.words, ids)))).sum(0)
    expected = model.head(4 * born(rho[None], model.measurement.vectors))
    assert_close(model(torch.tensor([[3, 5, 8, 0, 0]]))["class"], expected)


def test_qsann_attends_by_the_distance_of_its_readings_and_ignores_padding():
    model, ids = shaken(qsann.Classifier(torch.randn(9, 9), 2, qsann.QuantumAttention(3))), torch.tensor([3, 5, 8])
    words, gates = model.words(ids), qsann.ansatz(3, 0)
    kets = textbook.circuit(gates, words, start=torch.ones(8))
    query, key, value = (textbook.circuit(gates, angles, start=kets) for angles in model.attention.angles)
    query, key = (textbook.pauli_expectations(ket, "z")[:, 0] for ket in (query, key))
    weights = (-((query[:, None] - key) ** 2)).exp()
    attended = weights / weights.sum(1, keepdim=True) @ textbook.pauli_expectations(value, "zxy")
    assert_close(model(torch.tensor([[3, 5, 8, 0, 0]]))["class"][0], model.head((words + attended).mean(0)))


def test_words_are_dropped_in_training_only():
    drop, ids = qpdn.DropWords(0.25), torch.randint(1, 50, (100, 40))
    dropped = drop(ids)
    assert ((dropped == ids) | (dropped == 0)).all()
    assert (dropped == 0).float().mean().item() == pytest.approx(0.25, abs=0.03)
    assert torch.equal(drop.eval()(ids), ids)


def test_cnm_keeps_the_strongest_window_of_each_length():
    model, ids = shaken(cnm.CNM(torch.randn(9, 4), 6)), torch.tensor([3, 5, 8, 1, 2])
    kets, expected = kets_of(model.words, ids), []
    for length in cnm.WINDOWS:
        windows = [kets[start : start + length] for start in range(len(ids))]
        rho = torch.stack([(w.norm(dim=1).softmax(0)[:, None, None] * outer(unit(w))).sum(0) for w in windows])
        expected.append(born(rho, model.measurement.vectors).amax(0))
    assert_close(model.features(torch.tensor([3, 5, 8, 1, 2, 0, 0])), torch.cat(expected))


def test_ranking_metrics_and_ties():
    questions = [Question("", ["a", "b", "c"], [True, False, True]), Question("", ["a"], [True])]
    metrics = cnm.ranking_metrics(torch.tensor([0.5, 0.5, 0.1, 0.0]), questions)  # the wrong answer wins the tie
    precision = (1 / 2 + 2 / 3) / 2
    assert metrics == pytest.approx({"map": (precision + 1) / 2, "mrr": 0.75, "clean_map": precision, "clean_mrr": 0.5})


def test_observables_reproduce_the_shares_and_correlations_that_a_qubit_can_hold():
    # Independent verdicts have orthogonal Bloch vectors, so the squares of their biases must sum to one.
    shares = (1 + torch.tensor([2, 2, 1]) / 3) / 2
    kets = decision_fusion.fit_observables(torch.rand(50000, 3) < shares)
    assert_close(kets[:, 0].abs().square().float(), shares, atol=0.01, rtol=0)
    assert_close((kets @ kets.mH).abs().square().float(), (1 + torch.eye(3)) / 2, atol=0.01, rtol=0)


def test_fusion_recovers_the_state_and_noise_behind_the_povms():
    observables, state = (decision_fusion.qubit(*(3 * torch.rand(2, n, dtype=torch.float64))) for n in (3, 1))
    effects = 0.3 / 2 * torch.eye(2) + 0.7 * outer(observables)
    fusion = decision_fusion.QuantumFusion(observables, state[0])
    assert_close(fusion.states(born(effects, state).T).to_dense(), 0.3 / 2 * torch.eye(2) + 0.7 * outer(state))


def test_fusion_does_not_turn_the_verdicts_around():
    labels = torch.arange(2000) % 2
    probabilities = (2 * labels[:, None] - 1 + torch.randn(2000, 3)).sigmoid()  # each is right 84 times in 100
    fusion = decision_fusion.QuantumFusion.fit(probabilities, labels)
    assert (fusion.predict(probabilities) == labels).float().mean() > 0.9


@pytest.mark.parametrize("keep", [(0,), (2,), (0, 2)])
def test_qmf_traces_modalities_out_as_if_they_were_maximally_mixed(monkeypatch, keep):
    monkeypatch.setattr(qmf, "DIM", 3)
    model, kets = qmf.QMF([4, 4, 4], 5), unit(torch.randn(3, 3, dtype=torch.complex64))
    t, v, a = (outer(kets[m]) if m in keep else torch.eye(3) / 3 for m in range(3))
    rho = F.mix(F.tensor_product(*kets[:, None]))
    expected = born(torch.kron(torch.kron(t, v), a), model.measurement.vectors)
    assert_close(model.measure_part(rho, keep) / 3**3, expected)


def test_qmf_feels_relative_phases_only_and_a_traced_modality_not_at_all():
    model, x = shaken(qmf.QMF([4, 4, 4], 5)), list(torch.randn(3, 2, 3, 4))
    rest = torch.ones(2, 3, dtype=torch.bool), torch.randint(5, (2, 3))
    before = model(x, *rest)["sentiment"]
    model.phases.data[0] += torch.tensor([0, 0.5, 1, 0.5, 0])[:, None] * math.pi  # the paper's start
    assert_close(model(x, *rest)["sentiment"], before, atol=1e-4, rtol=1e-4)
    model.phases.data[0, :, 0] += 1
    assert not torch.allclose(model(x, *rest)["sentiment"], before, atol=1e-3)
    model.keep = (0, 2)
    assert_close(model([x[0], -x[1], x[2]], *rest), model(x, *rest))


def test_qmnn_follows_its_recurrence():
    model, speakers = shaken(qmnn.QMNN([3, 4], 8, {"task": 2})), torch.tensor([1, 2, 1, 0, 2, 1])
    features = [torch.randn(6, 3), torch.randn(6, 4)]
    u_x, u_h, memory = model.input_unitary.matrix, model.hidden_unitary.matrix, model.memory.sigmoid()
    h, expected = torch.diag(model.start) + 0j, []
    for t, speaker in enumerate(speakers):
        x = torch.stack([encode(f[t]).relu() for encode, f in zip(model.encoders, features, strict=True)])
        kets = unit(x) * (1j * (model.frequency[speaker] * t + model.offset[speaker])).exp()
        rho = (x.norm(dim=1).softmax(0)[:, None, None] * outer(kets)).sum(0)
        h = memory * u_h @ h @ u_h.mH + (1 - memory) * u_x @ rho @ u_x.mH
        expected.append(born(h, model.basis.vectors))
    probabilities = model.probabilities([f[None] for f in features], speakers[None])[0]
    assert_close(probabilities, torch.stack(expected))
    assert_close(probabilities.sum(1), torch.ones(6))


def test_qmn_influence_mixes_the_latest_own_and_other_states():
    model, voices = shaken(qmn.Influence()), torch.tensor([[4, 9, 8, 4, 4]])
    states = torch.eye(3)[torch.tensor([[2, 2, 0, 1, 0]])]
    assert qmn.is_weak(states).tolist() == [[False, False, True, True, True]]  # steady, then swinging
    influence, expected = model(states, torch.ones_like(voices), voices)
    own, other = model.transitions.softmax(-1)
    strong, weak = model.strong[1].softmax(0), model.weak[1].softmax(0)
    assert_close(influence[0, [1, 3]], torch.stack([strong, weak]))
    assert_close(expected[0, 1], strong[0] * own.mean(0) + strong[1] * other[2])  # has not spoken yet
    assert_close(expected[0, 3], weak[0] * own[2] + weak[1] * other[0])


def test_qmn_does_not_hear_later_turns():
    model, turns, voices = shaken(qmn.QMN(5)), tokens(4, 3), torch.tensor([[1, 2, 1, 2]])
    whole = model(turns, voices, voices, voices > 0)
    start = model(Tokens(*(x[:3] for x in turns)), voices, voices, torch.tensor([[True, True, True, False]]))
    assert_close(start, {name: logits[:3] for name, logits in whole.items()}, atol=1e-4, rtol=1e-4)


def test_qmn_fuses_by_the_two_path_law():
    model = qmn.InterferingCNNs([5, 7]).eval()
    outputs = model(tokens(2, 1, 3), tokens(2, 1, 4, size=7))
    waves = outputs["text"].softmax(1).sqrt() + (1j * model.theta).exp() * outputs["image"].softmax(1).sqrt()
    assert_close(outputs["sentiment"].exp(), unit(waves).abs().square())


def test_qpm_modalities_interfere_and_missing_turns_do_not_count():
    model, text, image = shaken(qpm.QPM([5, 7], {"a": 2, "b": 3})), tokens(2, 2, 3), tokens(2, 2, 4, size=7)
    text.mask[:, 1] = image.mask[:, 1] = False
    u_t, u_v = (encode(x)[:, 0] for encode, x in zip(model.encoders, (text, image), strict=True))
    rho = outer(unit(model.paths[0] * u_t + model.paths[1] * u_v))
    outputs = model(text, image)
    assert_close(
        outputs, {task: model.heads[task](qpm.DIM * born(rho, model.measurements[task].vectors)) for task in "ab"}
    )
    model.encoders[1].theta.data += 1
    assert not torch.allclose(model(text, image)["a"], outputs["a"], atol=1e-3)


def test_incompatibility_is_the_size_of_the_commutators():
    first, second = unit(torch.randn(2, 3, 4, dtype=torch.complex64))
    a, b = outer(first)[:, None], outer(second)
    assert qpm.incompatibility(first, second) == pytest.approx(
        (a @ b - b @ a).abs().square().sum().item() / 9, rel=1e-5
    )


@pytest.mark.parametrize(
    ("example", "dataset", "least"),  # always giving the commonest test label gets .19 on TREC and .62 on MOSI
    [(qpdn, "trec", 0.35), (decision_fusion, "mosi", 0.68), (qmf, "mosi", 0.68), (qmnn, "mosi", 0.68)],
    ids=lambda value: getattr(value, "__name__", value),
)
def test_a_quick_run_learns(data_root, example, dataset, least):
    report = example.main(["--dataset", dataset, "--data", str(data_root / dataset), "--quick", "--device", "cpu"])
    assert report["metrics"]["accuracy"] > least > report["majority"]["accuracy"]
