"""Faults for `torch:cpu` that a sweep has to find blind, and allowed variants that it must not accuse.

They were written from the kinds of fault that public trackers report, without sight of the sweep's cases.
Import this as `benchmarks.planted`, with the repository's root on the path.

    opvet sweep -b torch:cpu --preload benchmarks/planted/preload.py                  # the 55 faults
    PLANTS=allowed opvet sweep -b torch:cpu --preload benchmarks/planted/preload.py    # all allowed variants
    PLANTS=tril_transposed python RUN/findings/ID/repro.py                            # one alone
    python -m benchmarks.planted                                                      # run every witness

The sweep's cases are tuned on those faults, and never on the ones in `held_out`: see its docstring first.

`PLANTS` holds names, "faults", "held_out", "allowed" or "none", with commas between. A finding belongs to a
plant if its repro fails with that plant alone and passes with "none". If `PLANTS_LOG` names a file, each
process appends the name of each plant that it meets, once: one run of a repro then lists the plants that are
worth trying.
"""

from __future__ import annotations

from pathlib import Path

from . import allowed, arguments, extents, held_out, layouts, state, values  # noqa: F401 (they fill ENTRIES)
from .entry import ENTRIES, Entry

PRELOAD = Path(__file__).with_name("preload.py")
HELD_OUT = tuple(e for e in ENTRIES.values() if e.behaviour.__module__.startswith(held_out.__name__))
FAULTS = tuple(entry for entry in ENTRIES.values() if entry.kind != "allowed" and entry not in HELD_OUT)
ALLOWED = tuple(entry for entry in ENTRIES.values() if entry.kind == "allowed")


def chosen(words: str) -> list[Entry]:
    """The entries that a value of `PLANTS` names."""
    groups = {"faults": FAULTS, "held_out": HELD_OUT, "allowed": ALLOWED, "none": ()}
    sets = {**groups, **{name: (entry,) for name, entry in ENTRIES.items()}}
    if unknown := [word for word in words.split(",") if word not in sets]:
        choices = [*groups, *(entry.name for entry in FAULTS + ALLOWED)]
        raise ValueError(f"PLANTS names {unknown}. Choose from {', '.join(choices)}.")
    return list(dict.fromkeys(entry for word in words.split(",") for entry in sets[word]))
