"""Release 0.1.0's own code beside this checkout's: each one's client with the other's daemon, and replaced files.

PYTHONPATH chooses the code that a command runs. tests/system/test_upgrade.py upgrades the real package.
"""

import json
import os
import shutil
import signal
import sys
from typing import get_type_hints

import pytest

from gpuctl.protocol import replies
from tests.releases import source
from tests.releases.source import use_code
from tests.support.harness import GPUCTL, PATIENCE, assert_refused, finish, line_from, process_state, until

USE_THE_API = """
with gpuctl.lease(gpu_ids=[1], time=3600, name="leased") as lease:
    now = gpuctl.status()
    assert (lease.gpus, now.gpus[1].state, now.jobs[-1].name) == ((1,), "leased", "leased")
assert gpuctl.Job(lease.job).info().ok
sweep = gpuctl.submit(["sh", "-c", "exit {task}"], array=range(3, 5))
after = gpuctl.submit(["sleep", "600"], after_any=sweep)
assert (sweep.wait().tasks["failed"], gpuctl.Job(sweep.id, task=4).info().exit_code) == (2, 4)
after.cancel(force=True)
assert after.wait().state == "cancelled"
try:
    gpuctl.submit(["true"], gpus=99)
except gpuctl.Refused as refusal:
    print("refused", bool(refusal.hint))
"""


@pytest.fixture(params=["old client", "old daemon"])
def mixed(request, gpud):
    if request.param == "old client":
        use_code(gpud, client=source.get(), daemon=source.ROOT)
    else:
        use_code(gpud, client=source.ROOT, daemon=source.get())
    return gpud.start(2)


def test_an_old_daemon_refuses_what_is_new_and_its_jobs_get_the_new_fields(gpud):
    use_code(gpud, client=source.ROOT, daemon=source.get())
    gpud.start(2).hold("--time", "1h")
    for new in ("reserve --from +1h --time 1h", "show R1", "limits", "drain 1 --from +1h", "submit --begin +1h true"):
        assert_refused(gpud.ctl(*new.split()), 1, "gpud is too old", "upgrade")
    listing = json.loads(gpud.ok("ls", "--json"))
    assert ([gpu["state"] for gpu in listing["gpus"]], listing["reservations"]) == (["leased", "free"], [])
    (job,) = listing["jobs"]
    assert job.keys() == get_type_hints(replies.Job).keys() - {"access", "mentions", "target", "nodes", "events"}
    assert 3500 < job["time_left"] <= 3600


def test_the_daemon_before_studies_refuses_them_and_takes_a_job_from_a_repository(gpud):
    use_code(gpud, client=source.ROOT, daemon=source.get("0.3.0"))
    gpud.start(1).run(
        ["sh", "-ec", "git init -q; git -c user.name=t -c user.email=t@localhost commit --allow-empty -m 1"]
    )
    failed = gpud.ctl("submit", "--wait", "--json", "false")
    assert (failed.returncode, json.loads(failed.stdout)["commit"]) == (1, None)
    assert "exit status 1" in gpud.ok("show", 1)
    assert gpud.ok("retry", 1) == "2\n"
    for new in ("submit --param a=1 echo {a}", "submit -o {id} true", "retry 1 --ram 1M", "update 2 -n 0", "show last"):
        assert_refused(gpud.ctl(*new.split()), 1, "gpud is too old", "upgrade")


def test_leases(mixed):
    held = mixed.hold("-n", 2, "--time", "1h", "--name", "first")
    waiter = mixed.queue("sh", "-c", "echo $GPUD_GPUS; exit 5")
    assert_refused(mixed.ctl("run", "-n", 3, "true"), 125, "3 GPUs")
    assert_refused(mixed.ctl("run", "--max-wait", 0, "true"), 75, "cannot start now")
    assert mixed.ok("ls").count("leased") == 2
    assert [job["state"] for job in json.loads(mixed.ok("ls", "--json"))["jobs"]] == ["running", "queued"]
    mixed.ok("update", held.job, "--time", "2h")
    assert json.loads(mixed.ok("show", "--json", held.job))["demand"]["time"] == 7200
    assert mixed.ok("exec", held.job, "printenv", "GPUD_GPUS") == "0,1\n"
    finish(held, 3)
    assert (waiter.communicate(timeout=PATIENCE)[0], waiter.returncode) == ("0\n", 5)
    assert [mixed.await_state(id, "failed")["exit_code"] for id in (held.job, waiter.job)] == [3, 5]

    assert mixed.ctl("run", "--time", "0.1s", "sleep", "600").returncode == 124
    assert mixed.ctl("shell", input="exit 6\n").returncode == 6
    script = "gpus=$(gpuctl request -n 2) && gpuctl release $gpus && echo $gpus"
    assert mixed.run(["sh"], input=script).stdout == "0,1\n"
    assert_refused(mixed.ctl("adopt", os.getpid()), 1, "cannot adopt")
    mixed.ok("drain", 1, "--reason", "a fan")
    mixed.await_gpus("free", "drained")
    assert mixed.ok("ls", "--free") == "0\n"


def test_submitted_jobs(mixed):
    failing = mixed.submit("--env", "WORD=said", "sh", "-c", "echo $WORD; exit 4")
    sweep = mixed.submit("--after-any", failing, "--array", "0-1%1", "echo", "task {task}")
    lines = mixed.submit("--file", "-", input="echo one\necho two\n")
    assert mixed.ctl("wait", sweep, lines, failing).returncode == 4
    assert mixed.ok("logs", f"{sweep}.1") == "task 1\n"
    assert mixed.ok("logs", f"{lines}.1") == "two\n"
    again = int(mixed.ok("retry", failing))
    assert mixed.ok("attach", again) == "said\n"

    first, second = (mixed.submit("-n", 2, "--name", name, "sleep", "600") for name in ("first", "second"))
    mixed.ok("cancel", "--mine", "--name", "second")
    mixed.ok("cancel", first)
    mixed.await_state(first, "cancelled")
    assert mixed.job(second)["state"] == "cancelled"

    assert "exit status 4" in mixed.ok("show", failing)
    assert "second" in mixed.ok("history")
    assert "exit status 4" in mixed.ok("events")
    assert mixed.job(failing)["user"] in mixed.ok("report")
    assert "gpud_up 1" in mixed.ok("metrics")


def test_what_an_old_daemon_does_not_measure_is_null(gpud):
    use_code(gpud, client=source.ROOT, daemon=source.get())
    gpud.start(1).ok("run", "true")
    assert json.loads(gpud.ok("show", "--json", 1))["gpu_seconds_idle"] is None
    report = json.loads(gpud.ok("report", "--json"))
    figures = [(row["gpu_seconds_idle"], row["gpu_seconds_unleased"]) for row in (*report["rows"], report["total"])]
    assert figures == [(None, None), (None, None)]


def test_the_python_api(mixed):
    result = mixed.run([sys.executable, "-c", "import gpuctl" + USE_THE_API])
    assert (result.stdout, result.stderr) == ("refused True\n", "")


def test_the_agent(mixed):
    """The far host has its daemon's release. In place of ssh, a script starts the agent."""
    (ssh := mixed.folder / "bin/ssh").parent.mkdir()
    ssh.write_text(f'#!/bin/sh\n[ "$1" = -G ] || PYTHONPATH={mixed.daemon_env["PYTHONPATH"]} exec {GPUCTL} agent\n')
    ssh.chmod(0o755)
    mixed.env["PATH"] = f"{ssh.parent}:{mixed.env['PATH']}"
    ran = mixed.ctl("run", "--on", "there", "sh", "-c", "cat; exit 3", input="piped\n")
    assert (ran.stdout, ran.returncode) == ("piped\n", 3), ran.stderr
    assert mixed.ok("submit", "--on", "there", "echo", "far") == "there:2\n"
    assert mixed.ok("logs", "-f", "there:2") == "far\n"
    assert len(json.loads(mixed.ok("ls", "--on", "there", "--json"))["gpus"]) == 2


@pytest.fixture
def installed(gpud):
    """A folder with 0.1.0's code, which both the daemon and the clients run."""
    folder = gpud.folder / "lib"
    for name in source.PYTHON_PACKAGES:
        shutil.copytree(source.get() / name, folder / name)
    use_code(gpud, client=folder, daemon=folder)
    return folder


def replace_files(folder):
    """Put this checkout's files in place of the old ones. The old bytecode is left, as a careless installer would."""
    for file in list(folder.rglob("*")):
        if file.is_file() and file.suffix != ".pyc":
            file.unlink()
    bytecode = shutil.ignore_patterns("__pycache__")
    for name in source.PYTHON_PACKAGES:
        shutil.copytree(source.ROOT / name, folder / name, ignore=bytecode, dirs_exist_ok=True)


def helper_of_daemon(gpud, mark):
    return next(iter(gpud.children_of(gpud.daemon.pid, mark)), None)


def test_old_clients_go_on_when_their_files_are_replaced(gpud, installed):
    held = gpud.start(2).hold("-n", 2)
    waiter = gpud.queue("sh", "-c", "echo waited; exit 5")
    # The keeper is forked and loaded as the wait begins, so it reads no file when its turn comes.
    (keeper,) = gpud.children_of(waiter.pid)
    until(lambda: gpud.children_of(keeper) and process_state(keeper) == "S", "the keeper to be ready")
    script = gpud.popen(["sh", "-c", "gpuctl request && gpuctl release"])
    assert "is waiting" in line_from(script.stderr)
    submitted = gpud.gated("-n", 0)
    follower, awaiter = gpud.spawn("logs", "-f", submitted), gpud.spawn("wait", submitted)
    assert line_from(follower.stdout) == "attempt 1"
    assert "is running" in line_from(awaiter.stderr)
    # `import gpuctl` loads the API only when it is first used: here before the upgrade, and after it.
    programs = []
    for start in ("import gpuctl; gpuctl.status()", "import gpuctl"):
        code = f"{start}; print(flush=True); input()" + USE_THE_API
        programs.append(gpud.popen([sys.executable, "-c", code], stdin=-1))
        line_from(programs[-1].stdout)

    replace_files(installed)
    gpud.stop()
    gpud.start()

    assert finish(held, 3) == ""
    assert (waiter.communicate(timeout=PATIENCE)[0], waiter.returncode) == ("waited\n", 5)
    assert script.wait(PATIENCE) == 0
    gpud.open_gate(submitted, 7)
    assert (follower.wait(PATIENCE), awaiter.wait(PATIENCE)) == (0, 7)
    assert [gpud.await_state(id, "failed")["exit_code"] for id in (held.job, waiter.job, submitted)] == [3, 5, 7]
    for program in programs:
        assert program.communicate("\n", timeout=PATIENCE) == ("refused True\n", "")


def test_an_old_daemon_goes_on_when_its_files_are_replaced(gpud, installed, make_driver):
    mailbox, sendmail = gpud.folder / "mailbox", gpud.folder / "sendmail"
    mailbox.touch()
    mailbox.chmod(0o666)
    sendmail.write_text(f"#!/bin/sh\ngrep ^Subject >> {mailbox}\n")
    sendmail.chmod(0o755)
    running = gpud.start(driver=make_driver(2), sendmail=str(sendmail)).gated()
    gpud.await_log(running, "attempt 1")
    gate = gpud.gated()
    mail = ("--notify", "end", "--name", "mailed")
    queued = gpud.submit("--after", gate, *mail, "--array", "0-2", "echo", "task {task}")
    lines = gpud.submit("--after", gate, "--file", "-", input="echo one\necho two\n")

    replace_files(installed)
    old_nursery = helper_of_daemon(gpud, b"gpud-nursery")
    gpud.ok("wait", gpud.submit("-n", 0, "true"))
    assert helper_of_daemon(gpud, b"gpud-nursery") == old_nursery

    # The daemon starts each of these again, by the names that 0.1.0 knows.
    old_probe = helper_of_daemon(gpud, b"gpud.devices.probe")
    for pid in (old_nursery, old_probe):
        os.kill(pid, signal.SIGKILL)
    until(lambda: helper_of_daemon(gpud, b"gpud.devices.probe") not in (None, old_probe), "a new probe")
    gpud.await_gpus("leased", "leased")
    gpud.open_gate(gate)
    gpud.ok("wait", queued, lines)
    assert (gpud.ok("logs", f"{queued}.2"), gpud.ok("logs", f"{lines}.1")) == ("task 2\n", "two\n")
    until(lambda: "is done: mailed" in mailbox.read_text(), "the mail")
    later = gpud.gated()
    gpud.await_log(later, "attempt 1")

    gpud.stop()
    gpud.open_gate(running, 3)
    gpud.start()
    gpud.open_gate(later, 4)
    assert [gpud.await_state(id, "failed")["exit_code"] for id in (running, later)] == [3, 4]
    gpud.await_gpus("free", "free")
