"""Changes to modules that the program may import later, or never."""

from __future__ import annotations

import contextlib
import functools
import sys
import types
from collections.abc import Callable
from typing import Any

Action = Callable[[Any], None]


class Patches(contextlib.ExitStack):
    """`close` undoes them all."""

    def once_imported(self, name: str, action: Action) -> None:
        """Call `action` with the module `name`: now if it has been imported, and else as soon as it is."""
        if name in sys.modules:
            action(sys.modules[name])
        else:
            hook = _AfterImport(name, action)
            sys.meta_path.insert(0, hook)
            self.callback(hook.remove)

    def set(self, owner: Any, name: str, value: Any) -> None:
        self.callback(setattr, owner, name, getattr(owner, name))
        setattr(owner, name, value)

    def wrap(self, owner: Any, name: str, around: Callable[..., Any]) -> None:
        """Send the calls of a function to `around`, with that function first. A missing one is left."""
        from .tap import hide_from_dynamo

        if (original := getattr(owner, name, None)) is not None:

            @functools.wraps(original)
            def wrapper(*args: Any, **kwargs: Any) -> Any:
                return around(original, *args, **kwargs)

            hide_from_dynamo(wrapper)
            self.set(owner, name, wrapper)


class _AfterImport:
    def __init__(self, name: str, action: Action) -> None:
        self._name, self._action = name, action

    def remove(self) -> None:
        with contextlib.suppress(ValueError):
            sys.meta_path.remove(self)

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
                self.remove()
                self._action(module)

            spec.loader.exec_module = exec_module
        return spec
