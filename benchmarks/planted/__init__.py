"""Faults for `torch:cpu` that a sweep has to find blind, and allowed variants that it must not accuse.

They were written from the kinds of fault that public trackers report, without sight of the sweep's cases.
Import this as `benchmarks.planted`, with the repository's root on the path.

    opvet sweep -b torch:cpu --preload benchmarks/planted/preload.py                  # all faults
    PLANTS=allowed opvet sweep -b torch:cpu --preload benchmarks/planted/preload.py    # all allowed variants
    PLANTS=tril_transposed python RUN/findings/ID/repro.py                            # one alone
    python -m benchmarks.planted                                                      # run every witness

`PLANTS` holds names, "faults", "allowed" or "none", with commas between. A finding belongs to a plant if its
repro fails with that plant alone and passes with "none". If `PLANTS_LOG` names a file, each process appends
the name of each plant that it meets, once: one run of a repro then lists the plants that are worth trying.
"""

from __future__ import annotations

from pathlib import Path

from . import allowed, arguments, extents, layouts, state, values  # noqa: F401 (they fill ENTRIES)
from .entry import ENTRIES, Entry

PRELOAD = Path(__file__).with_name("preload.py")
FAULTS = tuple(entry for entry in ENTRIES.values() if entry.kind != "allowed")
ALLOWED = tuple(entry for entry in ENTRIES.values() if entry.kind == "allowed")


def chosen(words: str) -> list[Entry]:
    """The entries that a value of `PLANTS` names."""
    sets = {"faults": FAULTS, "allowed": ALLOWED, "none": (), **{name: (e,) for name, e in ENTRIES.items()}}
    if unknown := [word for word in words.split(",") if word not in sets]:
        raise ValueError(f"PLANTS names {unknown}. Choose from {', '.join(sets)}.")
    return list(dict.fromkeys(entry for word in words.split(",") for entry in sets[word]))
