"""Runs a script as `python SCRIPT` would, with a watcher that starts when the script imports PyTorch.

It cannot start earlier, as a script may first set variables that PyTorch reads, such as OMP_NUM_THREADS.
"""

from __future__ import annotations

import atexit
import builtins
import importlib.machinery
import json
import os
import sys
import types

from .messages import WatchPlan
from .patches import Patches

_PLAN = "OPVET_WATCH_PLAN"  # for the processes that the script launches


def main(text: str, arguments: list[str]) -> None:
    """Run the script. `text` is the plan as JSON, and `arguments` are its path and its own arguments."""
    plan, path = json.loads(text), os.path.abspath(arguments[0])
    sys.argv[:] = arguments
    _preload(plan)
    sys.path.insert(0, os.path.dirname(os.path.realpath(path)))
    os.environ[_PLAN] = text
    children = os.path.join(os.path.dirname(os.path.abspath(__file__)), "children")
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [children, os.environ.get("PYTHONPATH")]))
    Patches().once_imported("torch", lambda _: _watch(plan))
    module = sys.modules["__main__"] = types.ModuleType("__main__")
    loader = importlib.machinery.SourceFileLoader("__main__", path)
    vars(module).update(__file__=path, __loader__=loader, __builtins__=builtins, __cached__=None)
    try:
        exec(loader.source_to_code(loader.get_data(path), path), vars(module))
    except (Exception, KeyboardInterrupt) as error:
        trace = error.__traceback__
        while trace and trace.tb_frame.f_code.co_filename != path:
            trace = trace.tb_next
        sys.excepthook(type(error), error.with_traceback(trace), trace)
        sys.exit(1)


def child() -> None:
    """Watch a process that the script has launched, if it comes to import PyTorch."""

    def start(_: object) -> None:
        _preload(plan)
        _watch(plan)

    if (plan := json.loads(os.environ.get(_PLAN, "{}"))) and _judge_lives(plan):
        Patches().once_imported("torch", start)


def _preload(plan: WatchPlan) -> None:
    sys.path.append(os.getcwd())
    for preload in plan["preloads"]:
        from ..serve import import_preload  # only if need be, as it imports NumPy

        import_preload(preload)
    sys.path.remove(os.getcwd())


def _judge_lives(plan: WatchPlan) -> bool:
    try:
        if os.name == "posix":  # elsewhere this would end the process
            os.kill(plan["judge"], 0)
    except OSError:
        return False
    return os.path.isdir(plan["spool"])


def _watch(plan: WatchPlan) -> None:
    from .. import torch_settings
    from .spool import Spool
    from .watcher import Watcher

    settings = torch_settings.applied(plan["options"])
    settings.__enter__()
    atexit.register(settings.__exit__, None, None, None)
    spool = Spool(plan["spool"], lambda: _judge_lives(plan))
    watcher = Watcher(spool, plan["device"], plan["seed"], plan["every"], plan["meanings"])
    watcher.start()
    atexit.register(watcher.stop)
