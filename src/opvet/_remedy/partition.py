"""Where no rewrite helps a delegate: the operators to keep from its partitioner."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from .._backends.check import Checker
from .._dialects import dialect
from .._judge import Verdict
from .._program import Program

_ROUNDS = 3  # an operator that is kept may be taken apart, and its parts delegated


@dataclass(frozen=True)
class Keeping:
    operators: tuple[str, ...]  # with those that the user keeps already
    partitioner: str  # as Python


def operators_to_keep(
    checker: Checker, places: Sequence[Program], model: Program, request: Mapping[str, Any]
) -> Keeping | None:
    """Those that make the `places` right, and the `model` as `request` runs it. Raises OutOfTime."""
    given = [name for name in checker.worker.spec.options.get("keep", "").split(",") if name]
    kept = list(given)
    for place in places:
        own = _for_place(checker, place, kept)
        if own is None:
            return None
        kept += own
    if kept == given or not _passes(checker, model, request, kept):
        return None
    return Keeping(tuple(kept), _survey(checker, places[0], kept).get("partitioner", ""))


def _for_place(checker: Checker, place: Program, kept: Sequence[str]) -> list[str] | None:
    """The further operators that it takes, none of which can be left out."""
    request = dialect(place.dialect).encode(place, None)
    own: list[str] = []
    for _ in range(_ROUNDS + 1):
        if _passes(checker, place, request, [*kept, *own]):
            for name in own[::-1] if len(own) > 1 else ():
                fewer = [other for other in own if other != name]
                own = fewer if fewer and _passes(checker, place, request, [*kept, *fewer]) else own
            return own
        delegated = _survey(checker, place, [*kept, *own]).get("operators", "").split(",")
        if not (new := [name for name in delegated if name and name not in (*kept, *own)]):
            break
        own += new
    return None


def _passes(checker: Checker, program: Program, request: Mapping[str, Any], kept: Sequence[str]) -> bool:
    outcome = checker.check(program, options={"keep": ",".join(kept)}, original={**request, "fallback": True})
    return outcome.verdict is Verdict.OK


def _survey(checker: Checker, place: Program, kept: Sequence[str]) -> Mapping[str, str]:
    request = dialect(place.dialect).encode(place, None) | {"survey": True}
    reply = checker.ask(place, request, options={"keep": ",".join(kept)}, want_kernel=True)
    return dict(reply.get("kernel") or {})
