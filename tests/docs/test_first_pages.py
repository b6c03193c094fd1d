import pytest
import torch
from torch.testing import assert_close

from tests.docs.pages import run_page


@pytest.mark.parametrize("name", ["../README.md", "index.md"])
def test_the_first_net_gives_logits(name):
    assert run_page(name).logits.shape == (8, 2)


def test_concepts():
    assert run_page("concepts.md").words.shape == (2, 2)


def test_install(capsys):
    run_page("install.md")
    assert "back end" in capsys.readouterr().out


def test_recipes():
    page = run_page("recipes.md")
    assert page.following.sum().item() == pytest.approx(1)
    assert page.log_p.exp().sum(-1).tolist() == pytest.approx([1] * 32, abs=1e-5)

    # The graph layer is the mean of what each node's sources, and the node itself, would give alone.
    alone = page.first(page.x, torch.arange(200), torch.arange(200))
    counts = torch.eye(200).index_put((page.edges[1], page.edges[0]), torch.tensor(1.0), accumulate=True)
    assert_close(page.first(page.x, *page.graph), counts @ alone / counts.sum(1, keepdim=True))
    assert page.best[:, 0].tolist() == [0, 1, 2, 3]  # half of a document finds it


def test_choosing():
    page = run_page("choosing.md")
    assert page.net[0].phase.grad.is_sparse
    assert sum(len(optimizer.state) for optimizer in page.optimizers) == len(list(page.net.parameters()))
