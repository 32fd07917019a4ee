"""Names mapped weights to a worker by their place in a file, if it can map that file too."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from ..._dialects import isolation
from ..._program import mapped
from .. import Died, Hung, Worker

_SECONDS = 30.0  # for the worker to look for a file


class Sharing:
    """Knows whether the workers of one backend see opvet's files. Those that do not are sent the values."""

    def __init__(self) -> None:
        self._reachable: bool | None = None

    def place(self, values: np.ndarray, worker: Worker) -> tuple[mapped.MappedFile, int] | None:
        """Where this worker finds the array. None if it has to be sent."""
        found = mapped.place_of(values) if values.flags.c_contiguous else None
        if found is None or not found[0].scratch:
            return None
        if self._reachable is None:
            try:
                self._reachable = worker.ask({"do": "reach", "file": found[0].reference}, _SECONDS).ran
            except (Died, Hung):
                return None
        return found if self._reachable else None

    def shared(self, case: dict[str, Any], worker: Worker) -> dict[str, Any]:
        """The case with references in place of its mapped arrays. See `worker.shared_weights`."""
        if "backward" not in case or not mapped.files():  # only an `AtenCase` holds weights as arrays
            return case
        if "file" in case and not case.get("reuse"):
            # The worker is about to run the user's file, which makes all the weights once more.
            mapped.page_out()
            isolation.release()
        files: list[mapped.MappedFile] = []

        def named(values: Any) -> Any:
            if not isinstance(values, np.ndarray) or (found := self.place(values, worker)) is None:
                return values
            if not any(file is found[0] for file in files):
                files.append(found[0])
            number = next(number for number, file in enumerate(files) if file is found[0])
            return {"file": number, "offset": found[1], "shape": values.shape, "dtype": values.dtype.name}

        changed: dict[str, Any] = {"inputs": [{**it, "values": named(it["values"])} for it in case["inputs"]]}
        if isinstance(state := case.get("state"), Mapping):
            changed["state"] = {name: named(values) for name, values in state.items()}
        return case | changed | {"files": [file.reference for file in files]} if files else case
