"""`gpuctl.Executor`. What takes longer, or needs other packages, is in tests/programs/studies."""

import inspect
import signal
import stat
import sys
import threading
import time
import traceback
from concurrent.futures import CancelledError, ThreadPoolExecutor, wait
from pathlib import Path

import pytest

import gpuctl
from gpuctl.client import options
from gpuctl.executor import calls
from tests.support.harness import PATIENCE, finish, line_from, until

# It has two calls running and one queued when it prints.
STUDY = """
import os, sys, time, gpuctl
executor = gpuctl.Executor()
futures = [executor.submit(time.sleep, 600) for _ in range(3)]
if os.fork() == 0:  # as a loader's worker, which outlives it
    os.closerange(0, 3)
    time.sleep(600)
while not (futures[0].running() and futures[1].running()):
    time.sleep(0.01)
print("ready", flush=True)
"""


@pytest.fixture
def here(gpud, monkeypatch):
    """This process is the caller."""
    gpud.start(2)
    for name in ("GPUD_SOCKET", "XDG_STATE_HOME"):
        monkeypatch.setenv(name, gpud.env[name])
    monkeypatch.chdir(gpud.folder)
    return gpud


def files_of_calls(gpud):
    return list((gpud.folder / "home/gpud/calls").rglob("*"))


def test_a_script_runs_its_own_functions_one_on_each_gpu(gpud):
    (gpud.folder / "elsewhere").mkdir()
    (gpud.folder / "elsewhere/units.py").write_text("SCALE = 10\n")
    script = """
import dataclasses, glob, os, sys, time, gpuctl
sys.path.append("elsewhere")

@dataclasses.dataclass
class Score:
    value: int
    gpu: str

def train(number):
    import units
    open(f"began{number}", "w").close()
    while len(glob.glob("began*")) < 2:
        time.sleep(0.01)
    return Score(number * units.SCALE, os.environ["GPUD_GPUS"])

executor = gpuctl.Executor(gpus=1, time="1h")
scores = list(executor.map(train, [1, 2]))
print([score.value for score in scores], sorted(score.gpu for score in scores), type(scores[0]) is Score)
executor.submit(os.mkdir, "last")
"""
    result = gpud.start(2).run([sys.executable, "-c", script])
    assert result.stdout == "[10, 20] ['0', '1'] True\n", result.stderr
    assert (gpud.job(1)["name"], gpud.job(1)["demand"]["time"]) == ("train", 3600)
    assert (gpud.folder / "last").is_dir()  # the program waited for it
    assert files_of_calls(gpud) == []


def test_each_way_to_fail_says_what_happened(here):
    class NeedsTwo(Exception):
        def __init__(self, first, second):
            super().__init__(first + second)

    def divide():
        return 1 / 0

    def raise_odd():
        raise NeedsTwo("odd ", "one")

    with gpuctl.Executor(gpus=0) as executor, gpuctl.Executor(time=0.3) as hurried:
        late = hurried.submit(time.sleep, 600)
        raised, odd = executor.submit(divide), executor.submit(raise_odd)
        killed = executor.submit(signal.raise_signal, signal.SIGKILL)
        left, unpicklable = executor.submit(sys.exit, 0), executor.submit(threading.Lock)
        with pytest.raises(gpuctl.UsageError, match=r"cannot send print to a job: cannot pickle '_thread\.lock'"):
            executor.submit(print, threading.Lock())
        with pytest.raises(gpuctl.Refused, match="this machine has 2"):
            gpuctl.Executor(gpus=3).submit(print)

    def shown(future):
        return "".join(traceback.format_exception(future.exception()))

    assert isinstance(raised.exception(), ZeroDivisionError)
    assert "in divide\n    return 1 / 0" in shown(raised)
    assert raised.job.info().state == "failed"
    assert "ZeroDivisionError" in Path(raised.job.info().log).read_text()
    assert "NeedsTwo: odd one" in shown(odd)
    assert "cannot pickle '_thread.lock'" in shown(unpicklable)
    for future, why in ((late, "timed out"), (killed, "killed by SIGKILL"), (left, "before its function returned")):
        error = future.exception()
        assert isinstance(error, gpuctl.JobFailed)
        assert error.message.startswith(f"job {future.job} (")
        assert why in error.message
        assert future.job.info().log in error.hint


def test_cancelling_and_max_workers(here):
    held = here.hold()
    executor = gpuctl.Executor(max_workers=3)
    running, queued, next_queued, *held_back = (executor.submit(time.sleep, 600) for _ in range(6))
    until(running.running)
    assert [future.job for future in held_back] == [None] * 3
    (folder,) = (path for path in files_of_calls(here) if path.is_dir())
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700

    assert (running.cancel(), held_back[0].cancel(), queued.cancel()) == (False, True, True)
    assert queued.job.info().state == "cancelled"
    assert wait([queued, held_back[0]], timeout=0).not_done == set()
    assert held_back[1].job.info().state == "queued"
    here.ok("cancel", next_queued.job)
    assert "was cancelled: cancelled by" in str(next_queued.exception(PATIENCE))

    executor.shutdown(wait=False, cancel_futures=True)
    with pytest.raises(CancelledError):
        held_back[2].result(0)
    with pytest.raises(RuntimeError, match="after shutdown"):
        executor.submit(print)
    assert running.running()
    running.job.cancel()
    executor.shutdown()
    assert isinstance(running.exception(0), gpuctl.JobFailed)
    assert not folder.exists()
    finish(held)
    assert here.listing()["jobs"] == []


def test_many_threads_share_one_watcher_through_a_crash_of_the_daemon(here):
    before = set(threading.enumerate())
    with gpuctl.Executor() as executor:
        held = here.hold("-n", 2)
        with ThreadPoolExecutor(4) as threads:
            futures = list(threads.map(lambda number: executor.submit(pow, number, 2), range(6)))
        assert len(set(threading.enumerate()) - before) == 1
        here.kill()
        with ThreadPoolExecutor(1) as threads:
            meanwhile = threads.submit(executor.submit, pow, 6, 2)
            here.start()
        finish(held)
    assert [future.result(0) for future in [*futures, meanwhile.result()]] == [0, 1, 4, 9, 16, 25, 36]


def test_no_job_outlives_its_caller(gpud):
    gpud.start(2)
    for number, ending in (
        (signal.SIGINT, "with executor: futures[0].result()"),
        (signal.SIGINT, "futures[0].result()"),
        (signal.SIGKILL, "futures[0].result()"),
    ):
        caller = gpud.popen([sys.executable, "-c", STUDY + ending])
        assert line_from(caller.stdout) == "ready"
        caller.send_signal(number)
        assert caller.wait(PATIENCE) == -number
        if number == signal.SIGKILL:
            until(lambda: not gpud.listing()["jobs"] and not files_of_calls(gpud), "the guard")
        assert (gpud.listing()["jobs"], files_of_calls(gpud)) == ([], [])


def test_a_call_is_not_made_once_its_caller_has_gone_and_its_files_go_later(gpud, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", gpud.env["XDG_STATE_HOME"])
    script = """
import os
from gpuctl.executor import calls
print(calls.Folder().add(calls.pickled("mkdir", os.mkdir, ("made",), {})))
"""
    call = gpud.run([sys.executable, "-c", script]).stdout.strip()
    assert "the program that asked for it has ended" in gpud.run(calls.command(call)).stderr
    assert not (gpud.folder / "made").exists()
    ours = [calls.Folder().path, calls.Folder().path]
    assert sorted(map(str, files_of_calls(gpud))) == sorted(ours)


def test_mistakes_are_refused_at_once(monkeypatch, folder):
    monkeypatch.setenv("GPUD_SOCKET", str(folder / "none"))
    with pytest.raises(gpuctl.UsageError, match="max_workers: cannot use 0"):
        gpuctl.Executor(max_workers=0)
    with pytest.raises(gpuctl.UsageError, match="--time"):
        gpuctl.Executor(time="soon")
    with pytest.raises(gpuctl.Unavailable, match="no daemon is running"):
        gpuctl.Executor()
    monkeypatch.setitem(sys.modules, "cloudpickle", None)
    with pytest.raises(gpuctl.Refused, match=r"not installed\nhint: .*pip install '/.*\[executor\]'"):
        gpuctl.Executor()


def test_it_takes_every_demand_keyword():
    assert {option.name for option in options.DEMAND} <= set(inspect.signature(gpuctl.Executor).parameters)
