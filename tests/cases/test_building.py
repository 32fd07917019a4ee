"""Building a batch of cases in the reference's fork."""

import math
import os
from itertools import islice

import pytest

from opvet._cases import cover
from opvet._cases.building import built_in_fork
from opvet._cases.case import Selection
from opvet._cases.families import FAMILIES
from opvet._dialects import forks, isolation
from opvet._program import store

pytestmark = pytest.mark.skipif(not forks.AVAILABLE, reason="forks are safe only on Linux")


@pytest.fixture(autouse=True)
def in_a_run():
    with isolation.isolating(lambda: math.inf):
        yield


def _fails():
    raise KeyError("a defect of opvet's")


def _dies():
    os._exit(1)


@pytest.mark.parametrize(("dialect", "op"), [("aten", "aten.add"), ("onnx", "Add")])
def test_the_fork_builds_the_very_cases_that_this_process_would(dialect, op):
    selection = Selection(dialect, ops=frozenset({op}))
    cases = list(islice(cover.source("families", FAMILIES).cases(selection), 40))
    built = built_in_fork([case.build for case in cases])
    assert list(built) == list(range(40))
    for case, there in zip(cases, built.values(), strict=True):
        here = case.build()
        assert (here and store.to_text(here, True)) == (there and store.to_text(there, True))


def test_a_build_that_fails_is_left_to_the_caller():
    built = built_in_fork([os.getpid, _fails, os.getpid])
    assert list(built) == [0, 2]
    assert built[0] != os.getpid()


def test_a_build_that_ends_the_fork_loses_no_case():
    assert built_in_fork([os.getpid, _dies]) == {}
    assert list(built_in_fork([os.getpid])) == [0]
