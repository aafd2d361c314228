"""The stand-in libcuda.so.1 does what the real one was seen to do. The tests of suspending rest on that."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tests.support import driver as cuda
from tests.support.driver import CUDA_JOB, GIB, MIB
from tests.support.harness import as_user, line_from, need_cgroups, need_root, process_state, until

ALICE, BOB = 61001, 61002
# Prints the result of each call, or for GetState the state. "Lock:50" has a timeout of 50 ms.
CALLER = """
import ctypes, sys
cuda = ctypes.CDLL("libcuda.so.1")
for word in sys.argv[2:]:
    name, _, timeout = word.partition(":")
    data = (ctypes.c_uint * 16)(int(timeout or 0))
    result = getattr(cuda, "cuCheckpointProcess" + name)(int(sys.argv[1]), data)
    print(f"state{data[0]}" if name == "GetState" and not result else result)
"""


@pytest.fixture
def driver(gpud, make_driver):
    driver = make_driver(2)
    gpud.env |= driver.env
    return driver


@pytest.fixture
def start(gpud, driver):
    def start(*options, user=()):
        job = gpud.popen([*user, *CUDA_JOB, *options], stdin=subprocess.PIPE)
        assert int(line_from(job.stdout)) == job.pid
        return job

    return start


@pytest.fixture
def begin(gpud):
    return lambda pid, words, user=(): gpud.popen(
        [*user, sys.executable, "-IS", "-c", CALLER, str(pid), *words.split()]
    )


@pytest.fixture
def call(begin):
    return lambda *arguments, **options: answers(begin(*arguments, **options))


def answers(caller):
    return " ".join(caller.communicate()[0].split())


def tell(job, order):
    print(order, file=job.stdin, flush=True)


def ask(job, order):
    tell(job, order)
    return line_from(job.stdout)


def anonymous_mib(pid):
    status = Path(f"/proc/{pid}/status").read_text()
    return int(status.partition("RssAnon:")[2].split()[0]) / 1024


def test_each_call_works_in_one_state_and_harms_nothing_in_the_others(start, call):
    job = start()
    assert call(job.pid, "GetState Checkpoint Restore Unlock GetRestoreThreadId") == "state0 401 401 401 0"
    assert call(job.pid, "Lock GetState Lock Restore") == "0 state1 401 401"
    assert call(job.pid, "Checkpoint GetState Lock Checkpoint Unlock") == "0 state2 401 401 401"
    assert call(job.pid, "Restore GetState Unlock GetState") == "0 state1 0 state0"
    assert ask(job, "check") == "ok"


def test_memory_moves_to_ram_and_back_and_nvml_agrees(gpud, driver, start, begin, call):
    def listed():
        gpu = gpud.listing()["gpus"][0]
        return gpu["memory_used"], [process["pid"] for process in gpu["processes"]]

    gpud.start(driver=driver, poll="100ms")
    job = start("--memory", "32M", "--untouched", "70G")
    until(lambda: listed() == (70 * GIB + 32 * MIB, [job.pid]))
    before = anonymous_mib(job.pid)
    assert before < 24
    with driver.hold("Checkpoint", "midway") as gate:
        caller = begin(job.pid, "Lock Checkpoint")
        assert gate.wait() == caller.pid
        assert anonymous_mib(job.pid) - before == pytest.approx(16, abs=2)
    assert answers(caller) == "0 0"
    assert anonymous_mib(job.pid) - before == pytest.approx(32, abs=2)
    until(lambda: listed() == (0, []))
    assert call(job.pid, "Restore Unlock") == "0 0"
    assert anonymous_mib(job.pid) - before == pytest.approx(0, abs=2)
    until(lambda: listed() == (70 * GIB + 32 * MIB, [job.pid]))
    assert ask(job, "check") == "ok"


def test_cuda_calls_block_until_unlock_and_other_threads_run_on(start, call):
    job = start()
    call(job.pid, "Lock")
    tell(job, "check")
    for words in ("GetState", "Checkpoint", "Restore", "GetState"):
        call(job.pid, words)
        assert ask(job, "ping") == "pong"
    call(job.pid, "Unlock")
    assert line_from(job.stdout) == "ok"


def test_only_a_live_cuda_process_answers(start, call):
    job = start()
    assert call(os.getpid(), "GetState Lock") == "3 3"
    assert call(ask(job, "fork"), "GetRestoreThreadId Lock") == "3 3"
    job.kill()
    job.wait()
    assert call(job.pid, "GetState") == "304"


def test_the_owner_and_root_may_call_and_no_other_user(driver, start, call):
    need_root()
    job = start(user=as_user(ALICE))
    assert call(job.pid, "Lock", user=as_user(BOB)) == "304"
    assert call(job.pid, "Lock Checkpoint", user=as_user(ALICE)) == "0 0"
    assert call(job.pid, "Restore") == "0"
    logged = [(each.name, each.uid, each.result) for each in driver.calls()]
    assert logged == [("Lock", BOB, 304), ("Lock", ALICE, 0), ("Checkpoint", ALICE, 0), ("Restore", 0, 0)]


def test_lock_times_out_behind_a_long_call_and_leaves_the_process_running(driver, start, call):
    job = start()
    with driver.hold("cuMemcpyDtoH_v2") as gate:
        tell(job, "check")
        gate.wait()
        assert call(job.pid, "Lock:20 GetState") == "600 state0"
    assert line_from(job.stdout) == "ok"


def test_a_restore_without_room_fails_for_good(gpud, start, call):
    job = start("--untouched", "20G")
    call(job.pid, "Lock Checkpoint")
    filler = start("--untouched", "70G")
    assert gpud.run([*CUDA_JOB, "--untouched", "20G"]).stderr == "cuMemAlloc_v2 failed with 2\n"
    assert call(job.pid, "Restore") == "2"
    filler.communicate("exit\n")
    assert call(job.pid, "Restore GetState Unlock") == "304 state2 401"


def test_managed_memory_cannot_be_saved_and_a_restore_needs_persistence_mode(driver, start, call):
    assert call(start("--managed").pid, "Lock Checkpoint GetState Unlock") == "0 801 state1 0"
    driver.set(0, persistent=0)
    assert call(start().pid, "Lock Checkpoint Restore GetState") == "0 0 3 state2"


@pytest.mark.parametrize("why", ["stopped", "nccl"])
def test_even_get_state_can_hang(driver, start, begin, why):
    job = start()
    if why == "stopped":
        job.send_signal(signal.SIGSTOP)
        until(lambda: process_state(job.pid) == "T")
    else:
        gate = driver.hang()
    caller = begin(job.pid, "GetState")
    until(driver.calls)
    with pytest.raises(subprocess.TimeoutExpired):
        caller.wait(0.1)
    assert driver.results("GetState") == [None]
    if why == "stopped":
        job.send_signal(signal.SIGCONT)
    else:
        gate.open()
    assert answers(caller) == "state0"


@pytest.mark.parametrize("moment", ["before", "midway", "after"])
def test_the_work_goes_on_when_its_caller_is_killed(driver, start, begin, call, moment):
    job = start()
    with driver.hold("Checkpoint", moment) as gate:
        caller = begin(job.pid, "Lock Checkpoint")
        gate.wait()
        assert (driver.memory_of(0, job.pid) is None) == (moment == "after")
        caller.kill()
        assert caller.wait() == -signal.SIGKILL
    assert call(job.pid, "GetState") == "state2"
    assert driver.results("Checkpoint") == [0]


def test_a_call_fails_when_its_target_dies(driver, start, begin):
    job = start()
    ask(job, "fork")
    with driver.hold("Lock") as gate:
        caller = begin(job.pid, "Lock")
        gate.wait()
        job.kill()
        assert answers(caller) == "304"


def test_calls_can_be_made_slow_or_fail_or_change_a_byte(driver, start, call):
    job = start()
    driver.fail("Lock", cuda.UNKNOWN)
    assert call(job.pid, "Lock GetState") == "999 state0"
    driver.fail("Lock", None)
    driver.delay("Checkpoint", 0.2)
    driver.set(".", timed=1)
    driver.corrupt()
    began = time.monotonic()
    assert call(job.pid, "Lock Checkpoint Restore Unlock") == "0 0 0 0"
    assert time.monotonic() - began > 0.65
    assert ask(job, "check") == "corrupt"


def test_a_job_can_work_until_a_gate_opens_or_save_at_sigterm(gpud, start):
    worker, saver = start("--gate", "gate", "--ticks", "ticks"), start("--save")
    until((gpud.folder / "ticks").exists)
    (gpud.folder / "gate").touch()
    saver.terminate()
    assert (line_from(worker.stdout), worker.wait()) == ("ok", 0)
    assert (line_from(saver.stdout), saver.wait()) == ("saved", 0)


def test_a_fence_that_denies_the_gpu_fails_cu_init_and_restore(gpud, driver, call):
    need_cgroups()
    driver.make_nodes()
    gpud.start(driver=driver, cgroups=True)
    denied = gpud.ctl("run", "-n", 0, "env", "CUDA_VISIBLE_DEVICES=1", *CUDA_JOB)
    assert "cuInit failed with 100" in denied.stderr
    job = gpud.spawn("run", "--gpu-ids", 1, *CUDA_JOB, stdin=subprocess.PIPE)
    pid = int(line_from(job.stdout))
    assert driver.memory_of(1, pid) == 4 * MIB
    assert call(pid, "Lock Checkpoint Restore Checkpoint") == "0 0 0 0"
    driver.set(1, node=driver.node(0))
    assert call(pid, "Restore") == "801"
