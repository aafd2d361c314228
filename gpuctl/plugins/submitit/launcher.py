"""The command of a submitit job. As srun does on Slurm, it starts a process for each of `tasks_per_node`.

It has no handler for the warning before the time limit, so gpud sends that to those processes.
"""

import os
import signal
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path

from gpuctl import terminal
from gpuctl.client.job_request import JobRef
from gpuctl.client.variables import thread_counts, without_job
from gpuctl.plugins.submitit import orders
from gpuctl.plugins.submitit.environment import REQUEUE_STATUS
from gpuctl.plugins.submitit.orders import Order
from gpuctl.protocol.wire import Refusal

ORDER_SECONDS = 60.0  # for the submitting program to put the pickles in place
LINGER_SECONDS = 10.0  # for the other tasks to fail by themselves, and so with tracebacks of their own
LOOK_SECONDS = 0.02


class Launcher:
    def __init__(self, path: Path) -> None:
        self._path, self._order = path, _await_order(path)
        task = os.environ.get("GPUD_TASK_ID")
        self._task = None if task is None else int(task)
        self._id = str(self._order.job) if task is None else f"{self._order.job}_{task}"
        self._ranks: list[subprocess.Popen[bytes]] = []
        self._is_terminated = False

    def run(self) -> int:
        """Returns a process's status, as `subprocess` gives it."""
        own_ref = JobRef(int(os.environ.get("GPUD_SWEEP_ID") or os.environ["GPUD_JOB_ID"]), self._task)
        if own_ref.job != self._order.job:
            orders.note_present_job(self._order.paths(self._id), own_ref)
        for rank in range(self._order.tasks_per_node):
            self._ranks.append(self._start(rank))
        signal.signal(signal.SIGTERM, self._pass_on)
        status = self._wait()
        if self._ranks[0].returncode == REQUEUE_STATUS and not self._is_terminated:
            self._requeue()
        return status

    def _pass_on(self, number: int, frame: object) -> None:
        self._is_terminated = True
        for process in self._ranks:
            process.send_signal(number)

    def _start(self, rank: int) -> subprocess.Popen[bytes]:
        order, paths = self._order, self._order.paths(self._id, rank)
        paths.result_pickle.unlink(missing_ok=True)  # of an attempt that failed
        variables = {
            "SUBMITIT_EXECUTOR": "gpud",
            "SUBMITIT_GPUD_JOB_ID": os.environ["GPUD_JOB_ID"] if self._task is not None else self._id,
            "SUBMITIT_GPUD_ARRAY_JOB_ID": None if self._task is None else str(order.job),
            "SUBMITIT_GPUD_ARRAY_TASK_ID": None if self._task is None else str(self._task),
            "SUBMITIT_GPUD_NTASKS": str(order.tasks_per_node),
            "SUBMITIT_GPUD_RANK": str(rank),
        }
        threads = thread_counts(order.cpus_per_task, without_job(dict(os.environb)))
        environment = os.environ | {os.fsdecode(name): os.fsdecode(value) for name, value in threads.items()}
        argv = [*order.python, "-u", "-m", "submitit.core._submit", str(order.folder)]
        if order.setup:
            argv = ["bash", "-c", "\n".join([*order.setup, 'exec "$@"']), "bash", *argv]
        with ExitStack() as files:
            stdout = stderr = None
            if rank:
                paths.folder.mkdir(parents=True, exist_ok=True)
                stdout = files.enter_context(paths.stdout.open("ab"))
                stderr = stdout if order.stderr_to_stdout else files.enter_context(paths.stderr.open("ab"))
            env = {name: value for name, value in (environment | variables).items() if value is not None}
            return subprocess.Popen(argv, env=env, stdout=stdout, stderr=stderr)

    def _wait(self) -> int:
        """Until all have succeeded, or one has not: the others would most likely wait for that one for ever."""
        first, *others = self._ranks
        if not others:
            return first.wait()
        while not any(process.poll() for process in self._ranks):
            if all(process.returncode == 0 for process in self._ranks):
                return 0
            time.sleep(10 * LOOK_SECONDS)
        failed = next(process for process in self._ranks if process.returncode)
        if self._is_terminated:
            first.wait()  # it saves, and has the grace period for that
        elif first.returncode != REQUEUE_STATUS:
            terminal.say(f"task {self._ranks.index(failed)} has failed, so the job's other tasks are ended")
            deadline = time.monotonic() + LINGER_SECONDS
            while time.monotonic() < deadline and any(process.poll() is None for process in self._ranks):
                time.sleep(LOOK_SECONDS)
        for process in self._ranks:
            process.kill()
            process.wait()
        return failed.returncode

    def _requeue(self) -> None:
        """gpud never runs a job again after its time limit, so the rest is a new job."""
        from gpuctl import api
        from gpuctl.errors import Error

        order = self._order
        keywords = order.keywords | order.logs(self._id)
        keywords.update(begin=None, max_wait=None)
        try:
            job = api.submit(
                orders.command(self._path),
                array=None if self._task is None else str(self._task),
                after_any=int(os.environ["GPUD_JOB_ID"]),
                **keywords,
            )
            ref = JobRef(job.id, self._task)
            orders.note_present_job(order.paths(self._id), ref)
            if self._is_terminated and api.Job(int(os.environ["GPUD_JOB_ID"])).info().state == "ending":
                job.cancel()
            else:
                terminal.say(f"the time limit is near, so the work goes on as job {ref}")
        except Error as error:
            terminal.complain(Refusal(f"cannot queue the rest of the work: {error.message}", error.hint))


def _await_order(path: Path) -> Order:
    deadline = time.monotonic() + ORDER_SECONDS
    while not path.exists():
        if time.monotonic() > deadline or not path.parent.exists():
            sys.exit(f"gpuctl: cannot read {path}: it was removed, or the program that was submitting it has ended")
        time.sleep(LOOK_SECONDS)
    return Order.read(path)


def main() -> None:
    status = Launcher(Path(sys.argv[1])).run()
    if status < 0:  # so that gpud, too, sees which signal it was
        if status != -signal.SIGKILL:
            signal.signal(-status, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    sys.exit(status)


if __name__ == "__main__":
    main()
