"""Copies the files that requests name to the other machine, and names the copies in their place."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from ..._errors import UsageError
from ..worker.keeper import CHUNK, Kind
from ..worker.messages import Reply, StartRequest
from .belongings import Belonging, mirrored, of_code, of_graph
from .link import Link


class Mirror:
    """The copies of one connection. A file is sent once, unless it changes. Methods raise Cut."""

    def __init__(self, link: Link, folder: str, separator: str) -> None:
        self._link, self._folder, self._separator = link, folder, separator
        self._sent: dict[str, object] = {}  # the stamp of each copy's original, by the copy's path
        self._followed: dict[str, object] = {}  # the same for each file whose belongings have been sent

    def path(self, place: str | os.PathLike[str]) -> str:
        """Where the copy of a local path lies."""
        name = mirrored(os.fspath(place))
        name = name if self._separator == "/" else re.sub(r'[:*?"<>|\\]', "_", name)
        return self._separator.join([self._folder, *name.split("/")])

    def greeting(self, greeting: StartRequest) -> StartRequest:
        adapter, preloads = greeting["adapter"], list(map(self._copy, greeting["preloads"]))
        adapter = self._copy(adapter) if os.path.isabs(adapter) else adapter
        return {**greeting, "adapter": adapter, "preloads": preloads}

    def request(self, request: Mapping[str, Any]) -> Mapping[str, Any]:
        """See `worker.cases` for the keys that hold paths."""
        if request["do"] == "batch":
            return {**request, "requests": list(map(self.request, request["requests"]))}
        case = self._with_copies(request["case"], "file", "mxr")
        if isinstance(model := case.get("model"), str):
            case["model"] = self._copy(model, of_graph)
        if "kernel" in case:
            case["kernel"] = self._with_copies(case["kernel"], "file", "source")
        return {**request, "case": case}

    def reply(self, reply: Reply) -> Reply:
        """With the user's own paths in its words, since the folder of the copies is new each time."""
        if not reply.reason:
            return reply
        root = self._separator.join([self._folder, "files"])
        return replace(reply, reason=reply.reason.replace(root, ""), preload=reply.preload.replace(root, ""))

    def _with_copies(self, fields: Mapping[str, Any], *keys: str) -> dict[str, Any]:
        return {
            **fields,
            **{key: self._copy(os.path.abspath(fields[key])) for key in keys if fields.get(key)},
        }

    def _copy(self, name: str, belongings: Callable[[str], list[Belonging]] = of_code) -> str:
        """The path of a file's copy. The name of a module stays as it is."""
        is_path = os.path.isabs(name)
        try:
            if self._followed.get(name) != (stamp := is_path and _stamp(name)):
                for each in belongings(name):
                    self._send(each)
                self._followed[name] = stamp
        except OSError as error:
            raise UsageError(f"Cannot read {error.filename} to send it: {error.strerror}.") from error
        return self.path(name) if is_path else name

    def _send(self, file: Belonging) -> None:
        path, stamp = self.path(file.place), _stamp(file.path)
        if self._sent.get(path) == stamp:
            return
        with file.path.open("rb") as stream:
            self._link.send(Kind.FILE, path)
            while part := stream.read(CHUNK):
                self._link.send(Kind.PART, part)
        self._link.send(Kind.PART)
        self._sent[path] = stamp


def _stamp(path: str | os.PathLike[str]) -> tuple[int, ...]:
    status = os.stat(path)
    return status.st_ino, status.st_size, status.st_mtime_ns
