import pytest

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
