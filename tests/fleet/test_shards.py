"""The set of cases that a count names is the same however it is split."""

import itertools
import math
import random

import pytest

from opvet import UsageError
from opvet._cases.case import CaseKind, CaseSource, Selection, SweepCase
from opvet._cases.plan import SweepPlan
from opvet._cases.shards import Shard, ShardQueue, places


def source(name, cases=None, waits=0):
    def listed(_):
        yield from [SweepCase((), "", CaseKind.PLAIN, lambda: None)] * waits
        for number in itertools.islice(itertools.count(), cases):
            yield SweepCase((name,), "", CaseKind.PLAIN, lambda: None, str(number))

    return CaseSource(name, listed, lambda _: ())


def plan(*sources):
    return SweepPlan(Selection("onnx"), [(1.0, each) for each in sources or [source("a")]])


def is_valid(place):
    return place % 2 == 0 and place % 7 != 0  # in step with the number of buckets


def checked(cases, shard=None, at_once=1, settled=None, stop=math.inf, planned=None):
    """Settles what is out in any order, as threads would."""
    queue, out, settled, dice = (
        ShardQueue(planned or plan(), shard or Shard(), cases),
        [],
        dict(settled or {}),
        random.Random(0),
    )
    assert [place for place, _ in queue.catch_up(settled, math.inf)] == sorted(filter(settled.get, settled))
    frontier = 0
    while len(settled) < stop:
        while len(out) < at_once and (found := queue.take(math.inf)):
            out.append(found[0])
        if not out:
            break
        place = out.pop(dice.randrange(len(out)))
        assert place >= frontier and place not in settled
        settled[place] = is_valid(place)
        queue.settle(place, settled[place], ran=True)
        frontier = queue.frontier
    return settled


def valid(settled):
    return sorted(filter(settled.get, settled))


@pytest.mark.parametrize("cases", [1, 7, 120, 500])
def test_invalid_cases_are_replaced_by_the_same_ones_in_any_order_of_work(cases):
    alone = valid(checked(cases))
    assert len(alone) == cases
    assert valid(checked(cases, at_once=200)) == alone
    assert set(alone) < set(valid(checked(cases + 1)))


@pytest.mark.parametrize("count", [2, 4, 7])
def test_shards_divide_the_cases_evenly_and_share_none(count):
    parts = [valid(checked(500, Shard(index + 1, count), at_once=32)) for index in range(count)]
    assert sorted(itertools.chain(*parts)) == valid(checked(500))
    assert max(map(len, parts)) < 1.1 * 500 / count


@pytest.mark.parametrize("stop", [1, 150, 600])
def test_a_resumed_shard_gives_the_rest(stop):
    assert valid(checked(300, settled=checked(300, at_once=50, stop=stop))) == valid(checked(300))


def test_a_short_plan_is_checked_to_its_end():
    assert valid(checked(1000, planned=plan(source("a", 30)))) == list(filter(is_valid, range(30)))


def test_places_of_a_timed_sweep_do_not_depend_on_when_samples_arrive():
    def named(waits):
        found = itertools.islice(places(plan(source("a"), source("b", waits=waits)), counted=False), 100)
        return {place: (case.ops, case.label) for place, case in found if place >= 0}

    assert named(9).items() < named(0).items() | {(place, (("a",), str(place))) for place in range(100)}


@pytest.mark.parametrize("text", ["0/4", "5/4", "1/0", "1/121", "2", "1-4", "a/b", ""])
def test_a_shard_that_is_none_is_refused(text):
    with pytest.raises(UsageError, match=r"[12]/4"):
        Shard.parse(text)
