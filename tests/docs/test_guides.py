import math

from tests.docs.pages import run_page


def test_states():
    assert run_page("states.md").joint.shape == (2, 2**24, 2**24)


def test_tutorial():
    page = run_page("tutorial.md")
    assert page.accuracy > 0.95
    assert not page.entropy[page.words == 0].any()
    assert 0 < page.entropy.max() <= math.log(3)
