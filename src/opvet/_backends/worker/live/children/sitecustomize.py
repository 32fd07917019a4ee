"""Python runs this as it starts, in each process that a watched script launches, such as `torchrun`'s ranks.

Its folder is on their PYTHONPATH, and holds nothing else.
"""

import contextlib
import importlib
import os
import runpy
import sys

if __name__ == "sitecustomize":
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if entry != here]
    if sys.version_info >= (3, 9):  # noqa: UP036  (the script may launch any Python)
        runpy.run_path(os.path.join(os.path.dirname(here), "__main__.py"))["load"]().child()
    this = sys.modules.pop(__name__)
    with contextlib.suppress(ImportError):
        importlib.import_module(__name__)  # the one that this one hides
    sys.modules.setdefault(__name__, this)
