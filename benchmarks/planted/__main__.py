"""Runs each witness without plants, with its own, and with all of its sort; exits 1 if one shows nothing."""

from __future__ import annotations

import argparse
import multiprocessing
import sys
from collections.abc import Sequence

import numpy as np
import torch

from . import ALLOWED, FAULTS, HELD_OUT
from .entry import Entry


def _answer(entry: Entry, plants: Sequence[Entry]) -> np.ndarray:
    for plant in plants:
        plant.install()
    torch.manual_seed(0)
    return entry.witness().detach().double().numpy()


def _shows(entry: Entry, stock: np.ndarray, planted: np.ndarray) -> bool:
    """A fault is far off. An allowed variant only has to differ, or it would test nothing."""
    if entry.kind == "allowed":
        return not np.array_equal(stock, planted)
    return not np.allclose(planted, stock, rtol=1e-2, atol=1e-3, equal_nan=True)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--giant", action="store_true", help="also those that need 5 GB of memory")
    giant = parser.parse_args().giant
    torch.set_num_threads(1)
    failures = 0
    # A plant lasts as long as its process, so each answer comes from a new one.
    with multiprocessing.get_context("fork").Pool(1, maxtasksperchild=1) as pool:
        for entries in (FAULTS, ALLOWED, HELD_OUT):
            for place, entry in enumerate(entries, 1):
                if entry.kind == "index overflow" and not giant:
                    continue
                stock, *planted = (pool.apply(_answer, (entry, on)) for on in ((), (entry,), entries))
                shown = all(_shows(entry, stock, answer) for answer in planted)
                failures += not shown
                label = f"{entry.name:42}{entry.kind:16}{entry.conditions}"
                if entries is HELD_OUT:
                    label = f"held-out fault {place}"
                print(f"{'shown' if shown else 'NOT SHOWN':10}{label}")
    return int(failures > 0)


sys.exit(main())
