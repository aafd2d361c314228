"""A signal that gpuctl handles only after its keeper has exited."""

import os
import signal

from tests.support.harness import PATIENCE, alive, line_from, process_state, until


def test_gpuctl_still_ends_as_its_command_did(gpud):
    run = gpud.start(1).spawn("run", "--", "sh", "-c", "echo $PPID; exec sleep 999")
    keeper = int(line_from(run.stdout))
    run.send_signal(signal.SIGSTOP)
    until(lambda: process_state(run.pid) == "T", "gpuctl to stop")
    os.killpg(run.pid, signal.SIGINT)
    until(lambda: not alive(keeper), "the keeper to exit")
    run.send_signal(signal.SIGCONT)
    assert run.wait(PATIENCE) == -signal.SIGINT
