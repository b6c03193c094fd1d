import math
import re
import subprocess
import sys
from pathlib import Path

import matplotlib
import matplotlib.pyplot as plt
import numpy as np
import pytest
import torch

import qlayers as ql
from qlayers import functional as F
from qlayers import plot

DOCS = Path(__file__).parents[1] / "docs"
MARKUP = [r"$\frac{$", "_x", "$5 or $6"]


@pytest.fixture(autouse=True)
def no_windows():
    matplotlib.use("agg")
    plt.close("all")  # the docstring examples leave theirs open, and may have run in this process
    yield
    plt.close("all")


@pytest.mark.parametrize("page", ["plots.md", "spectra.md"])
def test_the_docs_run_and_make_their_pictures(page, tmp_path, monkeypatch):
    text = (DOCS / page).read_text(encoding="utf-8")
    monkeypatch.chdir(tmp_path)
    exec("".join(re.findall(r"```python\n(.*?)```", text, re.DOTALL)), {})
    shown = re.findall(r"\(images/(.*?)\)", text)
    assert sorted(path.name for path in tmp_path.iterdir()) == sorted(shown)
    assert all((DOCS / "images" / name).is_file() for name in shown)


def test_matplotlib_is_needed_by_the_plots_alone():
    code = "import sys; sys.modules['matplotlib'] = None; import qlayers; print('core'); import qlayers.plot"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, cwd=DOCS.parent)
    assert result.stdout == "core\n"
    assert "pip install matplotlib" in result.stderr


def test_a_density_matrix_shows_both_parts_on_one_scale():
    real, imaginary = (ax.images[0] for ax in plot.density_matrix(torch.tensor([1, 1j], requires_grad=True)).axes[:2])
    np.testing.assert_allclose(real.get_array(), [[0.5, 0], [0, 0.5]], atol=1e-6)
    np.testing.assert_allclose(imaginary.get_array(), [[0, -0.5], [0.5, 0]], atol=1e-6)
    assert real.get_clim() == imaginary.get_clim() == pytest.approx((-0.5, 0.5))


def test_bloch_vectors():
    pure = ql.DensityMatrix.from_state(torch.tensor([[1, 0], [1, 1], [1, 1j]]))
    arrows = plot.bloch_sphere(0.5 * pure + 0.5 * F.mix(torch.eye(2))).axes[0].lines[-3:]
    tips = [np.array(arrow.get_data_3d())[:, 1] for arrow in arrows]
    np.testing.assert_allclose(tips, [[0, 0, 0.5], [0.5, 0, 0], [0, 0.5, 0]], atol=1e-6)


def test_bars_and_phases_show_their_values():
    ax = plt.subplots()[1]
    series = {"a": torch.tensor([0.25, 0.5], dtype=torch.bfloat16), "b": torch.tensor([1.0, 0.0])}
    assert plot.token_entropies(["x", "y"], series, ax=ax) is ax.figure
    assert [bar.get_height() for bar in ax.patches] == [0.25, 0.5, 1, 0]
    for phases in (torch.tensor([[-1j, 0]]).conj(), torch.tensor([[2.5 * math.pi, math.nan]])):
        shown = plot.token_phases(["x"], phases).axes[0].images[0].get_array()
        np.testing.assert_allclose(shown.filled(9), [[math.pi / 2], [9]], atol=1e-6)


@pytest.mark.parametrize(
    "draw",
    [
        lambda: plot.density_matrix(torch.ones(3), MARKUP),
        lambda: plot.bloch_sphere(torch.randn(3, 2), MARKUP),
        lambda: plot.token_weights(MARKUP, torch.ones(3)),
        lambda: plot.token_entropies(["x"], dict.fromkeys(MARKUP, torch.ones(1))),
        lambda: plot.token_phases(MARKUP, torch.ones(3)),
    ],
)
def test_labels_stay_text(draw):
    figure = draw()
    figure.draw_without_rendering()  # mathtext would raise on the first label
    texts = [text for text in figure.findobj(matplotlib.text.Text) if text.get_text() in MARKUP]
    assert {text.get_text() for text in texts} == set(MARKUP)
    assert not any(text.get_parse_math() for text in texts)


@pytest.mark.parametrize(
    ("draw", "message"),
    [
        (lambda: plot.density_matrix(torch.eye(2)), "from_dense"),
        (lambda: plot.density_matrix(F.tensor_product(torch.ones(10**5), torch.ones(10**5))), "partial_trace"),
        (lambda: plot.density_matrix(torch.ones(2), ["only one"]), "2 entries"),
        (lambda: plot.bloch_sphere(torch.ones(3)), "dimension 2"),
        (lambda: plot.token_weights(["x"], torch.ones(1, 1)), "one row"),
        (lambda: plot.token_weights("xy", torch.ones(2)), "split it"),
        (lambda: plot.token_weights(["x"] * 513, torch.ones(513)), "slice"),
        (lambda: plot.token_phases(["x"], torch.ones(1, 1, 1)), "one batch row"),
    ],
)
def test_mistakes_name_their_cause_and_leave_no_figure(draw, message):
    with pytest.raises((TypeError, ValueError), match=message):
        draw()
    assert not plt.get_fignums()
