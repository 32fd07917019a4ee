"""Runs the repros of one runtime. Exits 1 if a fault is there, 0 if none is, and 2 if one could not run."""

import argparse
import importlib
import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from importlib.metadata import version

from . import RUNTIMES, result_of


def in_a_child(runtime, name):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as child:
        return child.submit(result_of, runtime, name).result()


def attempt(runtime, name, fault):
    """The exit status, and what came."""
    try:
        result = (in_a_child if fault.kills else result_of)(runtime, name)
    except BrokenProcessPool:
        return 1, "the process died"
    except Exception as error:
        message = f"{type(error).__name__}: {' '.join(str(error).split())}"
        return 1 if fault.throws and fault.throws in message else 2, message[:200]
    return 0 if fault.is_right(result) else 1, result.tolist()


def main(words=None):
    parser = argparse.ArgumentParser(prog="python -m hunt", description=__doc__)
    parser.add_argument("runtime", choices=RUNTIMES)
    parser.add_argument("names", nargs="*", help="the faults to run; by default, all")
    arguments = parser.parse_args(words)
    try:
        module = importlib.import_module(f"hunt.{arguments.runtime}")
        print(", ".join(f"{package} {version(package)}" for package in module.PACKAGES))
    except ImportError as error:
        parser.error(f"{error}. Install it first.")
    for name in set(arguments.names) - set(module.FAULTS):
        parser.error(f"There is no fault {name!r}. Choose from {', '.join(module.FAULTS)}.")
    worst = 0
    for name in arguments.names or module.FAULTS:
        fault = module.FAULTS[name]
        status, got = attempt(arguments.runtime, name, fault)
        lines = f"gone     {name}", f"FAULT    {name}: {got}, not {fault.expected}", f"not run  {name}: {got}"
        print(lines[status])
        worst = max(worst, status)
    return worst


if __name__ == "__main__":
    sys.exit(main())
