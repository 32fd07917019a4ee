"""Run by path, with the plan as JSON, then the script and its arguments."""

import os
import sys

if __name__ == "__main__":
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if entry != here]

    import importlib.util
    import json

    package = os.path.join(os.path.dirname(here), "__init__.py")
    spec = importlib.util.spec_from_file_location("_opvet_worker", package)
    assert spec and spec.loader
    sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[spec.name])
    importlib.import_module("_opvet_worker.live.script").main(json.loads(sys.argv[1]), sys.argv[2:])
