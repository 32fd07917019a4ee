"""Find the first and the last faulty release of a package, with few trials."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache
from itertools import takewhile

from packaging.version import Version

from .._diagnose.finding import Releases

Trial = Callable[[Version], bool | None]
"""Whether a release has the fault; None if it cannot tell, so that the release is skipped."""

_MOST_BLIND = 6  # if so many first trials cannot tell, the set-up is taken to be broken


def faulty_range(
    package: str,
    releases: Sequence[Version],
    hint: Version | None,
    trial: Trial,
    untriable: Iterable[Version] = (),
) -> Releases | None:
    """The faulty releases, or None. `releases` are sorted, and those near `hint` are tried first.

    `untriable` are the other releases that exist. The fault may have come with one of them.
    """
    trial = cache(trial)
    start = _any_faulty(releases, hint, trial)
    if start is None:
        return None
    last, fixed = _edge(releases[start:], trial)
    first, before = _edge(releases[start::-1], trial)
    since = str(min(each for each in (*releases, *untriable) if each > before)) if before else None
    return Releases(package, str(first), str(last), since, str(fixed) if fixed else None)


def _any_faulty(releases: Sequence[Version], hint: Version | None, trial: Trial) -> int | None:
    near = sum(release < hint for release in releases) if hint else len(releases)
    blind = True
    order = (place for place in (near, near - 1, *_spread(len(releases))) if 0 <= place < len(releases))
    for done, place in enumerate(dict.fromkeys(order)):
        if blind and done == _MOST_BLIND:
            break
        faulty = trial(releases[place])
        if faulty:
            return place
        blind &= faulty is None
    return None


def _spread(count: int) -> Iterator[int]:
    """All places: the ends, the middle, the quarters, and so on."""
    yield from (count - 1, 0)
    gaps = deque([(0, count - 1)])
    while gaps:
        low, high = gaps.popleft()
        if high - low > 1:
            yield (middle := (low + high) // 2)
            gaps += [(low, middle), (middle, high)]


def _edge(releases: Sequence[Version], trial: Trial) -> tuple[Version, Version | None]:
    """From a faulty release onwards: the last that fails, and the first that passes.

    Releases beyond a skipped one are tried last, since most of them would be skipped too.
    """
    failing, passing = 0, len(releases)
    untried = list(range(1, len(releases)))
    place = len(releases) - 1  # if the far end fails too, nothing else need be installed
    while untried:
        faulty = trial(releases[place])
        if faulty is not None:
            failing, passing = (place, passing) if faulty else (failing, place)
        untried = [other for other in untried if failing < other < passing and other != place]
        if untried:
            nearest = list(takewhile(lambda pair: pair[0] == pair[1], enumerate(untried, untried[0])))
            place = nearest[len(nearest) // 2][1]
    return releases[failing], releases[passing] if passing < len(releases) else None
