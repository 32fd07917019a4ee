"""Run by path, with the plan as JSON, then the script and its arguments."""

import os
import sys
import types


def load() -> types.ModuleType:
    """The module `script`, in a Python that has no opvet."""
    import importlib.util

    package = os.path.join(os.path.dirname(os.path.dirname(os.path.abspath(__file__))), "__init__.py")
    spec = importlib.util.spec_from_file_location("_opvet_worker", package)
    assert spec and spec.loader
    sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[spec.name])
    return importlib.import_module("_opvet_worker.live.script")


if __name__ == "__main__":
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if entry != here]
    load().main(sys.argv[1], sys.argv[2:])
