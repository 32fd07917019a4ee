"""When no rewrite helps a delegate: finding the operators that its partitioner should not be given."""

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
class KeptOperators:
    """The operators to keep on the portable kernels, and how to say so in an export script."""

    operators: tuple[str, ...]  # with those that the user keeps already
    partitioner: str  # as Python


def operators_to_keep(
    checker: Checker, sites: Sequence[Program], model: Program, request: Mapping[str, Any]
) -> KeptOperators | None:
    """The operators to keep so that each site is right, and `model` run by `request`. Raises OutOfTime."""
    given = [name for name in checker.worker.spec.options.get("keep", "").split(",") if name]
    kept = list(given)
    for site in sites:
        own = _for_site(checker, site, kept)
        if own is None:
            return None
        kept += own
    if kept == given or not _passes(checker, model, request, kept):
        return None
    return KeptOperators(tuple(kept), _survey(checker, sites[0], kept).get("partitioner", ""))


def _for_site(checker: Checker, site: Program, kept: Sequence[str]) -> list[str] | None:
    """The fewest operators, besides `kept`, that make one site right. None if no such set was found."""
    request = dialect(site.dialect).encode(site, None)
    own: list[str] = []
    for _ in range(_ROUNDS + 1):
        if _passes(checker, site, request, [*kept, *own]):
            for name in own[::-1] if len(own) > 1 else ():
                fewer = [other for other in own if other != name]
                own = fewer if fewer and _passes(checker, site, request, [*kept, *fewer]) else own
            return own
        delegated = _survey(checker, site, [*kept, *own]).get("operators", "").split(",")
        if not (new := [name for name in delegated if name and name not in (*kept, *own)]):
            break
        own += new
    return None


def _passes(checker: Checker, program: Program, request: Mapping[str, Any], kept: Sequence[str]) -> bool:
    outcome = checker.check(program, options={"keep": ",".join(kept)}, original={**request, "fallback": True})
    return outcome.verdict is Verdict.OK


def _survey(checker: Checker, site: Program, kept: Sequence[str]) -> Mapping[str, str]:
    request = dialect(site.dialect).encode(site, None) | {"survey": True}
    reply = checker.ask(site, request, options={"keep": ",".join(kept)}, want_kernel=True)
    return reply.kernel
