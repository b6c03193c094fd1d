"""The nets of QPIN and EFNN, as someone who copies their files meets them."""

import ast
import doctest
import importlib.util
import shutil
import sys

import pytest
import torch

from examples.efnn.model import EFNN
from examples.qpin.model import QPIN, Design


@pytest.mark.parametrize("name", ["qpin", "efnn"])
def test_a_copy_runs_its_docstring_with_only_torch_and_qlayers(name, tmp_path, pytestconfig):
    path = shutil.copy(pytestconfig.rootpath / "examples" / name / "model.py", tmp_path / "copied.py")
    nodes = list(ast.walk(ast.parse(path.read_text(encoding="utf-8"))))
    imported = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    imported += ["." * node.level + (node.module or "") for node in nodes if isinstance(node, ast.ImportFrom)]
    assert {module.split(".")[0] for module in imported} - sys.stdlib_module_names == {"torch", "qlayers"}
    spec = importlib.util.spec_from_file_location("copied", path)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    failed, tried = doctest.testmod(module)
    assert tried and not failed


@pytest.mark.parametrize(
    ("option", "value"),
    [
        *[("variant", "QM"), ("variant", "qmcnn"), ("composition", "produkt"), ("speakers", True)],
        *[("context_turns", -1), ("measurements", 0), ("cnn_dim", 36.0), ("dropout", 1), ("dropout", "0.5")],
    ],
)
def test_a_design_names_its_bad_option(option, value):
    with pytest.raises(ValueError, match=option):
        Design(**{option: value})


@pytest.mark.parametrize(
    ("option", "value"), [("sizes", [4]), ("sizes", [4, 0]), ("kernel", 0), ("entangled", "no"), ("dim", 2.5)]
)
def test_efnn_names_its_bad_option(option, value):
    with pytest.raises(ValueError, match=option):
        EFNN(**{"sizes": [4, 5], option: value})


@pytest.mark.parametrize("count", [2, 4])
def test_efnn_takes_any_number_of_modalities(count):
    net, mask = EFNN([3] * count, dim=4, measurements=6, num_classes=5), torch.ones(2, 7, dtype=torch.bool)
    modalities = list(torch.randn(count, 2, 7, 3))
    assert net(modalities, mask).shape == (2, 5) and len(net.pairs(modalities)) == count * (count - 1) // 2
    with pytest.raises(ValueError, match="modalities"):
        net(modalities[1:], mask)


@pytest.mark.parametrize(
    ("choice", "read"), [("none", []), ("name", ["names"]), ("factor", ["speakers"]), ("both", ["speakers", "names"])]
)
def test_qpin_reads_the_speakers_as_its_design_says(choice, read):
    net = QPIN(Design(speakers=choice, context_turns=1, measurements=4), 6, 0, 2, 2).eval()
    torch.nn.init.normal_(net.speaker_score.weight)
    mask, present = torch.ones(2, 3, dtype=torch.bool), torch.ones(1, 2, dtype=torch.bool)
    turns = torch.randn(2, 3, 6), torch.zeros(2, 3, dtype=torch.long), mask
    given = {"speakers": torch.tensor([[1, 2]]), "names": torch.randn(1, 2, 6)}
    logits = net(*turns, present, **given)
    for name, value in given.items():
        assert torch.equal(net(*turns, present, **given | {name: value.flip(1)}), logits) == (name not in read)
    for name in read:
        with pytest.raises(ValueError, match=f"^{name}"):
            net(*turns, present, **given | {name: None})
    with pytest.raises(ValueError, match="present"):
        net(*turns, present.T, **given)


def test_qpin_checks_its_turns_and_runs_in_bfloat16():
    net = QPIN(Design(variant="qm-cnn", context_turns=1, measurements=4), 6, 0, 2, 2).eval()
    turns = torch.randn(2, 3, 6), torch.zeros(2, 3, dtype=torch.long), torch.ones(2, 3, dtype=torch.bool)
    present = torch.ones(1, 2, dtype=torch.long)
    with pytest.raises(ValueError, match="vectors"):
        net(*(x[:1] for x in turns), present)
    expected = net(*turns, present.bool())
    found = net.bfloat16()(turns[0].bfloat16(), *turns[1:], present)
    torch.testing.assert_close(found.float(), expected, rtol=0, atol=0.1)
