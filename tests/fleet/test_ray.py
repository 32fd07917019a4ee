"""A sweep on a Ray cluster that the test starts on loopback."""

import contextlib
import json
import os
import pickle
import secrets
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pytest

import opvet
from fleet import COMMAND, essence
from fleet.ray_node import ENVIRONMENT
from opvet._backends import BackendSpec
from opvet._dialects import dialect
from opvet._fleet.placement import slots
from opvet._fleet.remote_checker import packed
from opvet._program import Node, Program, Ref, Tensor, dtypes

NODES = {"a": {"CPU": 8, "GPU": 2}, "b": {"CPU": 1, "NPU": 1}, "c": {"CPU": 4, "GPU": 1, "mps": 1}}


@contextlib.contextmanager
def node(folder, environment, *head):
    command = [sys.executable, Path(__file__).with_name("ray_node.py"), folder, *head]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env=environment, start_new_session=True, **pipes) as process:
        address = process.stdout.readline().strip()
        assert address.startswith("127.0.0.1:")
        yield process, address


@pytest.mark.skipif(sys.platform == "win32", reason="it kills a process group")
@pytest.mark.slow
def test_a_cluster_that_loses_a_node_midway_gives_the_whole_run(whole, tmp_path):
    stalled, out = tmp_path / "stalled", tmp_path / "run"
    shared = os.environ | ENVIRONMENT | {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
    with (
        tempfile.TemporaryDirectory() as folder,  # short, as it holds sockets
        node(folder, shared | {"AWAIT": str(stalled)}) as (_, address),
        node(folder, shared | {"STALL": f"25:{stalled}"}, address) as (second, _),
        subprocess.Popen([sys.executable, *COMMAND, "--ray", address, "--out", out], env=shared) as sweep,
    ):
        while not stalled.exists():
            assert sweep.poll() is None
            time.sleep(0.05)
        os.killpg(second.pid, signal.SIGKILL)
        assert sweep.wait() == 1
    assert essence(out) == essence(whole)
    assert "with 2 workers; 1 lost" in (out / "report.json").read_text()


@pytest.mark.skipif(sys.platform == "win32", reason="it kills a process group")
@pytest.mark.slow
def test_under_uv_nothing_is_uploaded_and_a_lost_head_leaves_an_incomplete_report(tmp_path):
    stalled, out = tmp_path / "stalled", tmp_path / "out"
    shared = os.environ | ENVIRONMENT | {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
    shared["RAY_gcs_rpc_server_reconnect_timeout_s"] = "5"
    (tmp_path / "uv").symlink_to("/bin/sh")  # Ray looks for a parent whose command begins with `uv run`
    (tmp_path / "run").write_text('"$@"\nexit $?\n')
    command = [tmp_path / "uv", "run", sys.executable, *COMMAND, "--out", out, "--ray"]
    with (
        tempfile.TemporaryDirectory() as folder,
        node(folder, shared | {"STALL": f"1:{stalled}"}) as (head, address),
        subprocess.Popen([*command, address], env=shared, cwd=tmp_path) as sweep,
    ):
        while not stalled.exists():
            assert sweep.poll() is None
            time.sleep(0.05)
        assert not list(Path(folder).rglob("_ray_pkg_*"))
        os.killpg(head.pid, signal.SIGKILL)
        assert sweep.wait() == 3
    report = json.loads((out / "report.json").read_text())
    assert (report["state"], report["incomplete"], report["findings"]) == ("backend lost", True, [])


def test_a_resource_that_names_a_kind_of_gpu_reserves_a_gpu_too():
    nodes = {"a": {"GPU": 2, "rocm": 4}, "b": {"GPU": 1}, "c": {"rocm": 2}}
    found = slots(BackendSpec.parse("onnxruntime:rocm"), nodes, 2)
    assert "".join(slot.node for slot in found) == "aaaacc"
    assert found[0].options() == {"num_cpus": 0, "num_gpus": 0.5, "resources": {"rocm": 0.5}}
    assert found[-1].options() == {"num_cpus": 0, "resources": {"rocm": 0.5}}


@pytest.mark.slow
def test_ray_accepts_the_share_of_each_accelerator_that_it_knows():
    from ray._private.accelerators import get_all_accelerator_managers

    for manager in get_all_accelerator_managers():
        name = manager.get_resource_name()
        found = slots(BackendSpec.parse(f"torch:{name}"), {"a": {name: 2}}, 3)
        assert manager.validate_resource_request_quantity(found[0].amount)[0], name
        assert len(found) == (6 if manager.validate_resource_request_quantity(0.5)[0] else 2), name


@pytest.mark.parametrize(
    ("backend", "jobs", "nodes", "options"),
    [
        ("onnxruntime", 2, "aabcc", {"num_cpus": 1}),
        ("torch:cuda", 1, "aac", {"num_cpus": 0, "num_gpus": 1}),
        ("onnxruntime:TensorrtExecutionProvider", 2, "aaaacc", {"num_cpus": 0, "num_gpus": 0.5}),
        ("openvino:NPU", 1, "b", {"num_cpus": 0, "resources": {"NPU": 1}}),
        ("torch:mps", 1, "c", {"num_cpus": 0, "num_gpus": 1, "resources": {"mps": 1}}),
    ],
)
def test_work_is_placed_where_the_device_is(backend, jobs, nodes, options):
    found = slots(BackendSpec.parse(backend), NODES, jobs)
    assert "".join(slot.node for slot in found) == nodes
    assert found[0].options() == options


def test_a_device_that_no_node_offers_is_refused_with_the_way_to_declare_it():
    with pytest.raises(opvet.UsageError, match=r"""offer CPU, GPU, NPU, mps.*--resources '{"musa": 1}'"""):
        slots(BackendSpec.parse("torch:musa"), NODES, 1)


@pytest.mark.parametrize("dtype", ["float32", "int64", "bool", "bfloat16"])
def test_a_case_means_the_same_once_it_has_been_sent_to_a_remote_checker(dtype):
    inputs = {"x": Tensor.of(np.ones((), dtypes.numpy_dtype(dtype)))}
    case = Program("aten", inputs, (Node("aten.clone", {"self": Ref("x")}, ("y",)),), ("y",))
    result = dialect("aten").evaluate(pickle.loads(packed(case))).values["y"]
    assert (result.dtype, result.data) == (dtype, 1)


def test_an_address_without_a_cluster_is_refused_at_once(tmp_path):
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        closed = f"127.0.0.1:{unheard.getsockname()[1]}"
        for address, message in [(closed, "Nothing answers"), ("", "HOST:PORT"), ("nowhere", "HOST:PORT")]:
            with pytest.raises(opvet.UsageError, match=message):
                opvet.sweep(ray=address, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()
