"""Tells the user of each faulty place as soon as it is known, and at the end of what more time would buy."""

from __future__ import annotations

from ..._diagnose.locate import Site
from ..._dialects import short_name
from ..._judge import Verdict
from ..._report.text import first_few
from ..._session.session import Session

_MOST, _NAMED = 5, 3  # notices, and names in one


def needs_more_time(session: Session, gain: str) -> None:
    """Note something that was left out for time, and that the exit status does not depend on."""
    if gain not in (gains := session.details.setdefault("more_time", [])):
        gains.append(gain)


class Notices:
    """One line for each kind of serious fault. The summary at the end has them all."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._told: set[tuple[Verdict, tuple[str, ...]]] = set()

    def tell(self, site: Site) -> None:
        """Call it once the site is in `report.json`."""
        session, verdict, ops = self._session, site.outcome.verdict, site.program.ops
        notify = session.settings.on_notice
        if not notify or verdict is Verdict.IMPRECISE or (verdict, ops) in self._told:
            return
        self._told.add((verdict, ops))
        if len(self._told) <= _MOST:
            names, kinds = first_few(site.nodes, _NAMED), first_few([*map(short_name, ops)], _NAMED)
            going_on = f" Checking goes on; Ctrl-C keeps what is in {session.folder}."
            notify(f"{verdict} at {names} ({kinds})." + going_on * (len(self._told) == 1))
