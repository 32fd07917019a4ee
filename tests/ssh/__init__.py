"""Another machine on loopback: a real sshd with keys of its own, behind a relay that can fail."""

import contextlib
import getpass
import os
import shlex
import shutil
import socket
import subprocess
import sys
import sysconfig
import threading
import time
from pathlib import Path

import opvet

SSHD = shutil.which("sshd", path=os.pathsep.join([os.environ["PATH"], "/usr/sbin"]))
HOST = "board"


def wait_until(condition, seconds=60):
    give_up = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < give_up, "it never happened"
        time.sleep(0.05)


class Relay:
    """Passes connections on to a port, until it is told to cut, stall, slow or refuse them."""

    def __init__(self, port):
        self._target, self._pairs, self._stalled = port, [], set()
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        self.reset()
        threading.Thread(target=self._accept, daemon=True).start()

    def reset(self):
        self.cut()
        self.refuses, self.delay, self.sent, self.connections = False, 0, 0, 0
        self.on_reply = lambda: None  # called before any bytes go back to the client

    def cut(self):
        pairs, self._pairs = self._pairs, []
        for end in (end for pair in pairs for end in pair):
            with contextlib.suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)

    def stall(self):
        """Pass nothing more on the open connections, not even their end."""
        self._stalled.update(end for pair in self._pairs for end in pair)

    def leave(self):
        self.refuses = True
        self.cut()

    def close(self):
        self.leave()
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                if self.refuses:
                    client.close()
                    continue
                self.connections += 1
                self._pairs.append(pair := (client, socket.create_connection(("127.0.0.1", self._target))))
                for source, sink in (pair, pair[::-1]):
                    sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    threading.Thread(
                        target=self._pump, args=(source, sink, source is client), daemon=True
                    ).start()

    def _pump(self, source, sink, is_request):
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 16):
                if is_request:
                    self.sent += len(data)
                else:
                    self.on_reply()
                time.sleep(self.delay)
                if source not in self._stalled:
                    sink.sendall(data)
        if source not in self._stalled:
            with contextlib.suppress(OSError):
                sink.shutdown(socket.SHUT_RDWR)


class Machine:
    """Its Python has the runtimes and no opvet. With namespaces, it cannot see `local` or our source."""

    def __init__(self, folder):
        self.folder = folder
        self.local, self.tmp, self.home, self.bin = (folder / x for x in ("local", "its tmp", "home", "bin"))
        for each in (self.local, self.tmp, self.home, self.bin):
            each.mkdir()
        for key in ("host_key", "user_key", "other_key"):
            subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / key], check=True)
        (self.home / ".bashrc").write_text("printf 'Welcome, with no line end'\n")
        (self.home / "random.py").write_text("raise SystemExit('a file in the home folder was imported')\n")
        self.python = self._interpreter()
        self._sshd, port = self._serve()
        self.relay = Relay(port)
        self._configure_client()

    def close(self):
        self.relay.close()
        self._sshd.terminate()
        self._sshd.wait()

    def leftovers(self):
        """Its temporary files, and the processes that work among them or were started from them."""
        found = [path.name for path in self.tmp.iterdir()]
        for process in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                if os.fsencode(f"TMPDIR={self.tmp}") in (process / "environ").read_bytes():
                    found.append((process / "cmdline").read_text())
        return found

    def _interpreter(self):
        hidden = (self.local, Path(opvet.__file__).parent, Path(__file__).parents[1])
        mounts = " && ".join(f"mount -t tmpfs none {shlex.quote(str(each))}" for each in hidden)
        hiding = ["unshare", "--map-root-user", "--mount", "sh", "-c", f'{mounts} && exec "$@"', "sh"]
        works = (
            shutil.which("unshare") and not subprocess.run([*hiding, "true"], capture_output=True).returncode
        )
        # On PYTHONPATH, the .pth file that installs opvet is not read.
        python = ["env", f"PYTHONPATH={sysconfig.get_path('purelib')}", os.path.realpath(sys.executable)]
        return self._script("my python; it's $(here)", [*(hiding if works else ()), *python])

    def _script(self, name, command):
        (path := self.bin / name).write_text(f'#!/bin/sh\nexec {shlex.join(map(str, command))} "$@"\n')
        path.chmod(0o755)
        return str(path)

    def _serve(self):
        folder = self.folder
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        (folder / "banner").write_text("Authorised use only.\n")
        (folder / "sshd_config").write_text(
            f"ListenAddress 127.0.0.1:{port}\nHostKey {folder}/host_key\nPidFile none\nStrictModes no\n"
            f"AuthorizedKeysFile {folder}/user_key.pub\nBanner {folder}/banner\nPermitUserRC no\n"
            "PasswordAuthentication no\nKbdInteractiveAuthentication no\nAcceptEnv PLANTED_*\n"
            f'SetEnv "HOME={self.home}" "TMPDIR={self.tmp}" OMP_NUM_THREADS=1\n'
            f"Subsystem sftp internal-sftp -d {self.home}\n"
        )
        if os.geteuid() == 0:  # sshd then wants the empty folder that its service would make
            os.makedirs("/run/sshd", exist_ok=True)
        sshd = subprocess.Popen([SSHD, "-D", "-E", folder / "sshd.log", "-f", folder / "sshd_config"])
        log = folder / "sshd.log"
        wait_until(lambda: sshd.poll() is not None or (log.exists() and "listening" in log.read_text()))
        assert sshd.poll() is None, log.read_text()
        return sshd, port

    def _configure_client(self):
        folder = self.folder
        (folder / "known_hosts").write_text(f"{HOST} {(folder / 'host_key.pub').read_text()}")
        locked = folder / "locked_key"
        shutil.copy(folder / "user_key", locked)
        subprocess.run(
            ["ssh-keygen", "-q", "-p", "-a", "1", "-N", "secret", "-f", locked], capture_output=True
        )
        (folder / "ssh_config").write_text(
            f"Host locked\n IdentityFile {locked}\n"
            f"Host stranger\n IdentityFile {folder}/other_key\n"
            "Host unknown\n HostKeyAlias unknown\n"
            # What a user may have set for logins must not get in the way.
            "Host comfortable\n RequestTTY force\n RemoteCommand exit 9\n SetEnv PLANTED_BY=config\n"
            f"Host * !locked !stranger\n IdentityFile {folder}/user_key\n"
            f"Host *\n HostName 127.0.0.1\n Port {self.relay.port}\n User {getpass.getuser()}\n"
            f" HostKeyAlias {HOST}\n UserKnownHostsFile {folder}/known_hosts\n"
            " GlobalKnownHostsFile /dev/null\n"
            " IdentitiesOnly yes\n IdentityAgent none\n UpdateHostKeys no\n KexAlgorithms curve25519-sha256\n"
        )
        self._script("ssh", [shutil.which("ssh"), "-F", folder / "ssh_config"])
