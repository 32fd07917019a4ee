"""Runs a script as `python SCRIPT` would, with a watcher that starts when the script imports PyTorch.

It cannot start earlier, as a script may first set variables that PyTorch reads, such as OMP_NUM_THREADS.
"""

from __future__ import annotations

import atexit
import builtins
import importlib.machinery
import os
import sys
import types
from collections.abc import Callable
from typing import Any

from .messages import WatchPlan


def main(plan: WatchPlan, arguments: list[str]) -> None:
    """Run the script. `arguments` are its path and its own arguments."""
    path = os.path.abspath(arguments[0])
    sys.argv[:] = arguments
    sys.path.append(os.getcwd())
    for preload in plan["preloads"]:
        from ..serve import import_preload  # only if need be, as it imports NumPy

        import_preload(preload)
    sys.path.remove(os.getcwd())
    sys.path.insert(0, os.path.dirname(os.path.realpath(path)))
    if "torch" in sys.modules:
        _watch(plan)
    else:
        sys.meta_path.insert(0, _AfterImport("torch", lambda: _watch(plan)))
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


def _watch(plan: WatchPlan) -> None:
    from .. import torch_settings
    from .spool import Spool
    from .watcher import Watcher

    settings = torch_settings.applied(plan["options"])
    settings.__enter__()
    atexit.register(settings.__exit__, None, None, None)
    parent = os.getppid()
    spool = Spool(plan["spool"], lambda: os.getppid() == parent)
    watcher = Watcher(spool, plan["device"], plan["seed"], plan["every"])
    watcher.start()
    atexit.register(watcher.stop)


class _AfterImport:
    """An import hook that calls `action` as soon as the module `name` has been imported."""

    def __init__(self, name: str, action: Callable[[], None]) -> None:
        self._name, self._action = name, action

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name != self._name:
            return None
        others = (finder.find_spec(name, path, target) for finder in sys.meta_path if finder is not self)
        spec: Any = next(filter(None, others), None)
        if spec is not None:
            run = spec.loader.exec_module

            def exec_module(module: types.ModuleType) -> None:
                del spec.loader.exec_module
                run(module)
                sys.meta_path.remove(self)
                self._action()

            spec.loader.exec_module = exec_module
        return spec
