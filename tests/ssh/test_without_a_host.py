"""What `--ssh` decides before it connects: the command line, the files to send, and what it refuses."""

import ast
import subprocess
from pathlib import Path

import pytest

import opvet
from opvet._backends import BackendSpec
from opvet._backends.ssh.belongings import mirrored, of_code
from opvet._backends.ssh.command import program_word, repro_command
from opvet._backends.ssh.mirror import Mirror
from opvet._backends.worker import child, keeper, reaper


@pytest.mark.parametrize("host", ["-oProxyCommand=id", "-v", "a b", "a;id", "$(id)", "`id`", "a\n", ""])
def test_a_host_is_only_a_name(host):
    with pytest.raises(opvet.UsageError, match="is no host"):
        BackendSpec.parse("onnxruntime", ssh=host)


@pytest.mark.parametrize("host", ["mac", "me@10.0.0.2", "ssh://me@[::1]:2222", "fe80::1%eth0", r"CORP\me@pc"])
def test_the_usual_forms_of_a_host_are_taken(host):
    assert BackendSpec.parse("onnxruntime", ssh=host).interpreter == f"python3 on {host}"


@pytest.mark.parametrize(
    "path", ["python3", "/a b/python", "a=b", "-x", "a;b&c|d>e", "*", "it's", r"C:\a b\c.exe", '/$x`y`"%!\\']
)
def test_a_unix_shell_reads_the_interpreter_as_one_word(path):
    done = subprocess.run(["sh", "-c", f"printf '[%s]' {program_word(path)}"], capture_output=True, text=True)
    assert done.stdout == f"[{path}]"


def test_the_home_folder_is_left_to_the_shell_and_a_windows_path_begins_unquoted():
    assert program_word("~/my env/bin/python") == '~/"my env/bin/python"'
    assert program_word(r"C:\Program Files (x86)\python.exe") == r'C:"\Program Files (x86)\python.exe"'


@pytest.mark.parametrize("path", ["", r"C:\%TEMP%\python", "$(id)", 'a" & calc & "', "/a\nb"])
def test_a_path_that_some_shell_would_expand_is_refused(path):
    with pytest.raises(opvet.UsageError, match="cannot be passed safely"):
        BackendSpec.parse("onnxruntime", path, ssh="pc")


def test_a_strangers_host_reaches_no_command():
    assert (
        repro_command("/run/f", "-oProxyCommand=id", "x")
        == "scp -r /run/f HOST: && ssh HOST 'python3 f/repro.py'"
    )


def test_copies_on_windows_get_names_that_it_allows():
    mirror = Mirror(None, r"C:\Users\A B\Temp\opvet-1", "\\")
    assert mirror.path("/runs/12:30/a?.py") == r"C:\Users\A B\Temp\opvet-1\files\runs\12_30\a_.py"


def test_only_the_files_that_a_model_names_travel(tmp_path, monkeypatch):
    texts = {
        "net/model.py": "import numpy, opvet, blocks.conv, shared, built\n"
        "open('.env'), open('/etc/passwd'), load(HERE / 'weights' / 'a.pt'), load('table.npy')",
        "net/blocks/__init__.py": "",
        "net/blocks/conv.py": "from . import norm\nfrom ..model import *",
        "net/blocks/norm.py": "",
        "net/weights/a.pt": "",
        "table.npy": "",
        "lib/shared.py": "",
    }
    others = "net/.env net/train.py net/blocks/unused.py net/weights/b.pt"
    others += " lib/built/__init__.py lib/built/_C.abi3.so"
    for name, text in (texts | dict.fromkeys(others.split(), "")).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path / "lib")
    sent = {each.path.resolve(): mirrored(each.place) for each in of_code(str(tmp_path / "net/model.py"))}
    assert sent.keys() == {tmp_path / name for name in texts}
    assert sent[tmp_path / "lib/shared.py"] == mirrored(tmp_path / "shared.py")


def test_what_cannot_work_there_is_refused(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", "")  # so that no ssh can run
    run = Path(__file__).parents[1] / "formats" / "frozen"
    finding = min(run.rglob("finding.json")).parent
    for name, *arguments in (["watch", "a.py"], ["bisect", finding, "--package=a"], ["sweep", "--ray=auto"]):
        status, _, said = command(name, "--ssh", "board", *arguments)
        assert status == 2 and "does not work with --ssh" in said
    with pytest.raises(opvet.UsageError, match="path of its file"):
        opvet.sweep_kernel(abs, abs, (1,), ssh="board")
    status, _, said = command("sweep", "--ssh", "board")
    assert status == 2 and "Install OpenSSH's client" in said


@pytest.mark.parametrize("module", [keeper, child, reaper])
def test_the_far_end_is_python_3_9(module):
    assert ast.parse(Path(module.__file__).read_text(), feature_version=(3, 9))
