"""A real daemon on a real socket, driven through the installed commands."""

import json
import os
import select
import shutil
import signal
import socket
import subprocess
import sys
import time
import uuid
from contextlib import suppress
from pathlib import Path

import msgpack
import pytest

from gpuctl.client.options import job_id
from gpud.host.isolation import containment
from gpud.server.workers.enforcer import containment_for
from tests.support import forking

BIN = Path(sys.executable).parent
GPUCTL, GPUD = str(BIN / "gpuctl"), str(BIN / "gpud")
PATIENCE = 60
# Tests must not depend on the login or the job that they are started from.
NOT_INHERITED = ("GPUD_", "CUDA_", "MASTER_", "PET_", "SHELL", "PYTHONUNBUFFERED")


def need(condition, what):
    """Skip for someone who lacks `what`. CI must have it."""
    if not condition:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {what}")


def need_root():
    need(os.geteuid() == 0, "root")


def need_cgroups():
    need(not containment.obstacle(), "root and cgroup v2")


def need_program(name):
    need(shutil.which(name), name)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


def until(condition, what="the condition"):
    deadline = time.monotonic() + PATIENCE
    while not (result := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.02)
    return result


def process_state(pid):
    with suppress(FileNotFoundError, ProcessLookupError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0]
    return None


def alive(pid):
    return process_state(pid) not in (None, "Z", "X")


def pid_in(file):
    """The pid that a job writes to `file`, once it has."""
    return int(until(lambda: file.exists() and file.read_text().strip(), file.name))


def parent_of(pid):
    return int(Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2].split()[1])


def command_line(pid):
    """Empty if the process has gone."""
    with suppress(OSError):
        return Path(f"/proc/{pid}/cmdline").read_bytes()
    return b""


def line_from(pipe):
    """One line, read without buffering, so that the rest is still there for communicate()."""
    line = b""
    while not line.endswith(b"\n"):
        assert select.select([pipe], [], [], PATIENCE)[0], f"no line came after {line!r}"
        byte = os.read(pipe.fileno(), 1)
        assert byte, f"the pipe ended after {line!r}"
        line += byte
    return line.decode().removesuffix("\n")


def as_user(uid, *groups):
    """A prefix that runs a command as a uid that has no account.

    It keeps the right to read files, since the checkout and Python may lie in root's home. That gives no
    right to write, and so none to connect to a socket.
    """
    membership = ["--groups", ",".join(map(str, groups))] if groups else ["--clear-groups"]
    reading = ["--inh-caps", "+dac_read_search", "--ambient-caps", "+dac_read_search"]
    return ["setpriv", "--reuid", str(uid), "--regid", str(uid), *membership, *reading]


def assert_refused(result, status, *words):
    """One error, then one hint, and nothing else but the same as JSON."""
    lines = result.stderr.splitlines()
    assert result.returncode == status, result.stderr
    assert len(lines) == 2, result.stderr
    assert lines[0].startswith(("gpuctl: ", "gpud: "))
    assert lines[1].startswith("hint: ")
    if result.stdout:  # only under --json
        assert "--json" in result.args
        assert json.loads(result.stdout)["error"]["hint"] == lines[1].removeprefix("hint: ")
    for word in words:
        assert word in result.stderr


class Wire:
    """A client that shares no code with gpuctl."""

    def __init__(self, path):
        self.socket = socket.socket(socket.AF_UNIX)
        self.socket.settimeout(PATIENCE)
        self.socket.connect(str(path))
        self.file = self.socket.makefile("rb")
        self.notices = []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.file.close()
        self.socket.close()

    def send(self, message):
        body = msgpack.packb(message)
        self.socket.sendall(len(body).to_bytes(4, "big") + body)

    def receive(self):
        head = self.file.read(4)
        return msgpack.unpackb(self.file.read(int.from_bytes(head, "big"))) if head else None

    def call(self, verb, **fields):
        self.send({"v": 1, "verb": verb, **fields})
        while "notice" in (message := self.receive()):
            self.notices.append(message)
        return message

    def notice(self):
        return self.notices.pop(0) if self.notices else self.receive()


class Gpud:
    def __init__(self, folder):
        self.folder = folder
        self.socket, self.state, self.config, self.log = (folder / n for n in ("sock", "state", "gpud.toml", "log"))
        inherited = {name: value for name, value in os.environ.items() if not name.startswith(NOT_INHERITED)}
        self.env = {**inherited, "GPUD_SOCKET": str(self.socket), "PATH": f"{BIN}:{os.environ['PATH']}"}
        self.env["XDG_STATE_HOME"] = str(folder / "home")
        self.daemon_env = {}
        self.prefix = []
        self.simulate = None
        self.settings = {"cgroups": False}
        self.tables = ""
        self.daemon = None
        self._children = []

    def configure(self, **settings):
        self.settings |= settings
        self.config.write_text(
            "".join(f"{key} = {json.dumps(value)}\n" for key, value in self.settings.items()) + self.tables
        )

    def serve_command(self):
        simulate = [] if self.simulate is None else ["--simulate", self.simulate]
        paths = ["--socket", self.socket, "--state-dir", self.state, "--config", self.config]
        return [*self.prefix, GPUD, "serve", *paths, *simulate]

    def start(self, simulate=None, driver=None, **settings):
        """Start it, or with no arguments start it again."""
        if self.daemon:
            self.daemon.wait(PATIENCE)  # one that still runs would answer in the new one's place
        self.simulate = self.simulate if simulate is None else str(simulate)
        self.daemon_env |= driver.env if driver else {}
        self.configure(**settings)
        with self.log.open("ab") as log:
            self.daemon = self.popen(self.serve_command(), env=self.env | self.daemon_env, stdout=log, stderr=log)
        until(self._answers, "the daemon")
        return self

    def _answers(self):
        assert self.daemon.poll() is None, self.log.read_text()
        with suppress(FileNotFoundError, ConnectionError):
            return self.listing()
        return False

    def stop(self, number=signal.SIGTERM):
        self.daemon.send_signal(number)
        return self.daemon.wait(PATIENCE)

    def kill(self):
        self.stop(signal.SIGKILL)

    def reload(self, **settings):
        self.configure(**settings)
        self.daemon.send_signal(signal.SIGHUP)

    def _options(self, argv, options):
        quiet = {} if "input" in options else {"stdin": subprocess.DEVNULL}
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        options = {"env": self.env, "cwd": self.folder, "start_new_session": True, **quiet, **pipes, **options}
        return options if "preexec_fn" in options else options | forking.options(argv, options["env"])

    def popen(self, argv, **options):
        self._children.append(subprocess.Popen(argv, **self._options(argv, options)))
        return self._children[-1]

    def run(self, argv, **options):
        return subprocess.run(argv, timeout=PATIENCE, check=False, **self._options(argv, options))

    def ctl(self, *arguments, user=(), **options):
        return self.run([*user, GPUCTL, *map(str, arguments)], **options)

    def spawn(self, *arguments, user=(), **options):
        return self.popen([*user, GPUCTL, *map(str, arguments)], **options)

    def ok(self, *arguments, **options):
        result = self.ctl(*arguments, **options)
        assert result.returncode == 0, result.stderr
        return result.stdout

    def hold(self, *demand, script="", user=()):
        """A running job, which exits when `finish` gives it a status. It has its job's id as `job`."""
        command = f"{script}\necho $GPUD_JOB_ID; read status; exit $status"
        process = self.spawn("run", *demand, "--", "sh", "-c", command, user=user, stdin=subprocess.PIPE)
        process.job = int(line_from(process.stdout))
        return process

    def queue(self, *arguments, **options):
        """A `run` that has said that it waits."""
        process = self.spawn("run", *arguments, **options)
        process.said = line_from(process.stderr)
        assert " is waiting" in process.said
        process.job = int(process.said.split()[2])
        return process

    def submit(self, *arguments, **options):
        return int(self.ok("submit", *arguments, **options))

    def gated(self, *arguments, script="", **options):
        """A submitted job that adds a line to its log, and exits when `open_gate` gives it a status."""
        gate = f"{self.folder}/gate$GPUD_JOB_ID"
        wait = f"until [ -s {gate} ]; do sleep 0.02; done; exit $(cat {gate})"
        return self.submit(*arguments, "sh", "-c", f"{script}\necho attempt $GPUD_ATTEMPT; {wait}", **options)

    def open_gate(self, id, status=0):
        (self.folder / f"gate{id}").write_text(str(status))

    def await_log(self, id, text):
        log = Path(self.call("show", **job_id(str(id)))["ok"]["job"]["log"])
        until(lambda: log.exists() and text.encode() in log.read_bytes(), f"{text!r} in the log of job {id}")

    def call(self, verb, **fields):
        with Wire(self.socket) as wire:
            return wire.call(verb, **fields)

    def listing(self):
        return self.call("ls")["ok"]

    def states(self):
        return [gpu["state"] for gpu in self.listing()["gpus"]]

    def job(self, id):
        return self.call("show", job=id).get("ok", {}).get("job")

    def await_state(self, id, state):
        return until(lambda: (job := self.job(id)) and job["state"] == state and job, f"job {id} to be {state}")

    def await_gpus(self, *states):
        until(lambda: self.states() == list(states), f"the GPUs to be {states}")

    def processes(self):
        """All that this test started, which name its socket."""
        mark, found = f"GPUD_SOCKET={self.socket}".encode(), []
        for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
            with suppress(OSError):
                if mark in Path(f"/proc/{pid}/environ").read_bytes().split(b"\0"):
                    found.append(pid)
        return found

    def children_of(self, parent, word=b""):
        """Those of its processes that have this parent, and `word` in their command line."""
        found = []
        for pid in self.processes():
            with suppress(FileNotFoundError, ProcessLookupError):
                if parent_of(pid) == parent and word in command_line(pid):
                    found.append(pid)
        return found

    def power_cut(self):
        """Kill the daemon and then every job, and give the next daemon a new boot id."""
        need(self.run(["unshare", "--mount", "true"]).returncode == 0, "root, for a mount namespace")
        self.kill()
        self._kill_all()
        self.new_boot_id()

    def new_boot_id(self):
        (self.folder / "boot_id").write_text(f"{uuid.uuid4()}\n")
        bind = 'mount --bind boot_id /proc/sys/kernel/random/boot_id && exec "$@"'
        self.prefix = ["unshare", "--mount", "sh", "-c", bind, "sh"]

    def _kill_all(self):
        while pids := self.processes():
            for number in (signal.SIGSTOP, signal.SIGKILL):
                for pid in pids:
                    with suppress(ProcessLookupError):
                        os.kill(pid, number)

    def close(self):
        for child in self._children:
            if child.poll() is None:
                with suppress(ProcessLookupError):
                    os.killpg(child.pid, signal.SIGKILL)
        self._kill_all()
        for child in self._children:
            child.wait()
            for pipe in filter(None, (child.stdin, child.stdout, child.stderr)):
                with suppress(BrokenPipeError):
                    pipe.close()
        if self.cgroups.path.exists():
            self.cgroups.kill()
            until(self.cgroups.remove, "the test's cgroups to empty")

    @property
    def cgroups(self):
        """The cgroup in which this daemon makes its jobs'."""
        return containment_for(self.state.resolve()).base


def finish(held, status=0):
    """End a job made by `hold`, and return what gpuctl said."""
    _, said = held.communicate(f"{status}\n", timeout=PATIENCE)
    assert held.returncode == status, said
    return said
