"""Run by path: loads this package under a name of its own, and serves on the standard streams."""

import os
import sys

if __name__ == "__main__":
    here = os.path.dirname(os.path.abspath(__file__))
    # As with `python -m`, a preloaded module may lie in the working directory, but hides nothing.
    sys.path[:] = [entry for entry in sys.path if entry != here] + [os.getcwd()]

    import faulthandler
    import importlib
    import importlib.util
    import signal

    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle

    spec = importlib.util.spec_from_file_location("_opvet_worker", os.path.join(here, "__init__.py"))
    assert spec and spec.loader
    sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[spec.name])

    if sys.argv[1:] == ["--fork-server"]:
        import socket

        del sys.argv[1:]
        importlib.import_module("_opvet_worker.fork_server").serve(socket.socket(fileno=os.dup(0)))

    # Runtimes print. Keep the pipes for ourselves, and send what they say to standard error.
    requests, replies = open(os.dup(0), "rb", 1 << 16), open(os.dup(1), "wb", 1 << 16)  # noqa: SIM115
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)

    faulthandler.enable()
    importlib.import_module("_opvet_worker.serve").serve(requests, replies)
    os._exit(0)
