from hypothesis import given, settings
from hypothesis import strategies as st

from opvet._diagnose.locate.narrow import narrow


@settings(derandomize=True, max_examples=100, deadline=None)
@given(st.sets(st.integers(0, 79), min_size=2, max_size=6))
def test_a_window_narrows_to_exactly_the_nodes_that_it_takes(culprits):
    assert narrow(frozenset(range(80)), lambda window: culprits <= window) == culprits


def test_neighbours_in_a_long_window_are_found_in_few_checks():
    asked = []
    found = narrow(frozenset(range(2000)), lambda window: asked.append(window) or {1500, 1501} <= window)
    assert found == {1500, 1501}
    assert len(asked) < 30
