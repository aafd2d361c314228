"""Keeps what this release writes and says, for every later one to be tested on: `python -m tests.releases.record`.

It needs root. A release's folder is never changed once it has been published.
"""

import json
import shlex
import shutil
import sys
import tempfile
from pathlib import Path

from gpuctl import __version__
from tests.support import driver
from tests.support.cuda_site import Job, Site
from tests.support.harness import GPUCTL, Gpud, finish, until

PLAIN = ("--chdir", "/", "-o", "/dev/null")
BOOKED = ("id", "kind", "user", "by", "reason", "begins", "ends", "demand")
SNAPSHOTTING = "import sys; from gpud import cli; from gpud.store import store; store.SNAPSHOT_AFTER = 1\n"
RECORDING = """
import msgpack, sys
from gpud import cli
from gpud.server.transport import connection
from gpud.server.verbs import routes
out, answer, send, numbers = open("wire.msgpack", "wb", buffering=0), routes.answer, connection.Connection._send, {}
def note(link, way, message):
    out.write(msgpack.packb([numbers.setdefault(link, len(numbers)), way, message]))
async def answering(parts, link, message):
    note(link, "in", message)
    return await answer(parts, link, message)
def sending(link, message):
    note(link, "out", message)
    send(link, message)
routes.answer, connection.Connection._send = answering, sending
"""
SERVE = "del sys.argv[1]; cli.main()"


def state(gpud, kept):
    """Some of it is in the history, some in the snapshot and some in the journal. The power is cut at the end."""
    gpud.new_boot_id()
    gpud.prefix += [sys.executable, "-c", SNAPSHOTTING + SERVE]
    gpud.start(4)
    gpud.ok("wait", gpud.submit(*PLAIN, "--name", "fine", "true"))
    gpud.ctl("wait", gpud.submit(*PLAIN, "--array", "0-2", "sh", "-c", "exit {task}"))
    gpud.ctl("run", "--chdir", "/", "--time", "0.1s", "sleep", "9")
    gpud.ok("drain", "3", "--reason", "a fan")
    gpud.ok("reserve", "-n", "2", "--from", "+3000d", "--time", "1h", "--reason", "a paper")
    second_time = "[ $GPUD_ATTEMPT = 1 ] && exec sleep 999; exit $CODE"
    first = gpud.submit(*PLAIN, "-n", "2", "--time", "1h", "--env", "CODE=7", "sh", "-c", second_time)
    gpud.await_state(first, "running")
    gpud.submit(*PLAIN, "--after-any", first, "--array", "1-3%1", "--retries", "1", "true")
    until(lambda: b"retries" in (gpud.state / "snapshot").read_bytes(), "a snapshot")
    gpud.stop()
    del gpud.prefix[-3:]
    gpud.start()
    gpud.hold("--chdir", "/", "--share", "--gpu-mem", "1G")
    gpud.ok("update", gpud.submit(*PLAIN, "-n", "2", "--priority", "1", "true"), "--hold")
    gpud.submit(*PLAIN, "--after", first, "true")
    gpud.submit(*PLAIN, "--after-any", first, "--env", "CODE=9", "--file", "-", input="exit $CODE\n")
    gpud.ok("drain", "--all", "--from", "+3100d")
    bookings = gpud.call("reservations")["ok"]["reservations"]
    jobs = [job for id in range(1, 100) if (job := gpud.job(id))]
    gpud.power_cut()
    shutil.copytree(gpud.state, kept / "state", ignore=shutil.ignore_patterns("*-shm"))
    lines = (json.dumps({key: job[key] for key in job if key not in ("access", "host")}) for job in jobs)
    (kept / "jobs.jsonl").write_text("\n".join(lines) + "\n")
    (kept / "bookings.json").write_text(json.dumps([{key: each[key] for key in BOOKED} for each in bookings]) + "\n")


def suspended_state(gpud, kept):
    """A job is suspended for the second time when the power is cut. The first time is in the snapshot."""
    site = Site(gpud, driver.Driver(gpud.folder / "nvml", driver.build(gpud.folder / "lib"), 1))
    gpud.new_boot_id()
    gpud.prefix += [sys.executable, "-c", SNAPSHOTTING + SERVE]
    site.start()
    # In a file, so that the checkout's path is not stored.
    (gpud.folder / "job.sh").write_text(f"exec {shlex.join(site.gated_command())}\n")
    command = f"[ $GPUD_ATTEMPT = 1 ] && exec sh {gpud.folder}/job.sh; exit 7"
    job = Job(site, gpud.submit(*PLAIN, "--suspendable", "--idle", "1h", "sh", "-c", command), uid=0)
    until(lambda: job.view()["state"] == "running" and not job.view()["cannot_suspend"], "its CUDA process")
    job.suspend()
    job.resume()
    gpud.stop()
    del gpud.prefix[-3:]
    site.start(proved=False)
    job.suspend()
    gpud.power_cut()
    shutil.copytree(gpud.state, kept / "suspended-state", ignore=shutil.ignore_patterns("*-shm"))


def study_state(gpud, kept):
    """Grid 1 has one task mended by job 5, and one left. Grid 7 and a script are held. The first two are history."""
    gpud.new_boot_id()
    gpud.prefix += [sys.executable, "-c", SNAPSHOTTING + SERVE]
    gpud.start(1)
    gpud.ctl("submit", *PLAIN, "--wait", "--param", "a=0-2", "sh", "-c", "exit $(({a} * ${B:-1}))")
    gpud.ok("retry", 1, "--cause", "exit status 2", "--env", "B=0", "--wait")
    gpud.submit(*PLAIN, "--hold", "--params", "-", "--max-failures", "5", "sh", "-c", "exit {a}", input="a\n0\n3\n")
    gpud.ok("update", 7, "--gpu-mem", "1G", "--array", "%1", "--name", "grid {a}")
    gpud.submit(
        *PLAIN, "--hold", "--script", "-", "4", input="#!/bin/sh\n#SBATCH -c 1\nexit $(($1 + SLURM_CPUS_PER_TASK))\n"
    )
    gpud.power_cut()
    shutil.copytree(gpud.state, kept / "study-state", ignore=shutil.ignore_patterns("*-shm"))


def repaired_gpu_state(gpud, kept):
    """GPU 1 was drained, and named by job 1, before it first answered."""
    gpus = driver.Driver(gpud.folder / "nvml", driver.build(gpud.folder / "lib"), 2)
    gpus.set(1, error=driver.GPU_IS_LOST)
    gpud.new_boot_id()
    gpud.start(driver=gpus).ok("drain", 1, "--reason", "a fan")
    gpud.submit(*PLAIN, "--gpu-ids", 1, "true")
    gpus.set(1, error=None)
    until(lambda: gpud.listing()["gpus"][1]["uuid"] == gpus.uuid(1), "its UUID")
    gpud.power_cut()
    shutil.copytree(gpud.state, kept / "repaired-gpu-state", ignore=shutil.ignore_patterns("*-shm"))


def wire(gpud, kept):
    gpud.prefix = [sys.executable, "-c", RECORDING + SERVE]
    gpud.start(2)
    held = gpud.hold("--chdir", "/", "-n", "2", "--time", "1h", "--name", "first")
    gpud.ctl("run", "--chdir", "/", "--max-wait", "0", "true")
    gpud.ok("submit", *PLAIN, "--array", "0-9%2", "--notify", "fail", "true")
    for words in ("update 3 --hold", "ls", "ls --json", "show 3.1", "exec 3", "cancel 3.9", "events", "metrics"):
        gpud.ctl(*words.split())
    gpud.ctl("submit", *PLAIN, "--all-or-nothing", "true")
    finish(held, 3)
    gpud.run(["sh"], input=f"cd /; G=$({GPUCTL} request) && {GPUCTL} release $G")
    for words in ("history", "report", "retry 1", "adopt 1", "drain 1", "cancel --mine --name none", "limits"):
        gpud.ctl(*words.split())
    gpud.call("cancel_mine", jobs=[1])
    gpud.call("trends", since=0)
    gpud.call("reservations", past=True)
    gpud.call("suspend", job=1)
    gpud.call("resume", job=1)
    gpud.call("fit", demand={"gpus": 1})
    gpud.call("confirm", job=1, key="another's")
    gpud.ok("wait", gpud.submit(*PLAIN, "true"))
    gpud.ok("submit", *PLAIN, "--hold", "--param", "a=0-1", "--max-failures", "1", "echo", "{a}")
    for words in (
        "update last -n 2 --array %1",
        "cancel last",
        "history last",
        "show last --env",
        "logs last --failed",
    ):
        gpud.ok(*words.split())
    shutil.copy(gpud.folder / "wire.msgpack", kept)

    ssh = gpud.folder / "ssh"
    ssh.write_text(f'#!/bin/sh\n[ "$1" = -G ] || tee -a {kept}/agent.bin | {GPUCTL} agent\n')
    ssh.chmod(0o755)
    for words in (("submit", *PLAIN, "--array", "0-1", "--env", "A=b", "true"), ("ls",)):
        gpud.ok(words[0], "--on", "there", *words[1:], env=gpud.env | {"PATH": f"{gpud.folder}:/usr/bin:/bin"})


if __name__ == "__main__":
    (kept := Path(__file__).resolve().with_name(__version__)).mkdir()
    for part in (state, suspended_state, study_state, repaired_gpu_state, wire):
        with tempfile.TemporaryDirectory(prefix="gpud-") as folder:
            daemon = Gpud(Path(folder))
            # Environments are stored, and nothing of this machine's belongs in them.
            daemon.env = {"GPUD_SOCKET": str(daemon.socket), "PATH": "/usr/bin:/bin", "XDG_RUNTIME_DIR": folder}
            try:
                part(daemon, kept)
            finally:
                daemon.close()
