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
