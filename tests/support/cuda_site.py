"""A daemon with a fence and the stand-in driver, and ordinary users' CUDA jobs under it.

A GPU here has room for one such job only. So if gpud ever gave it two owners, an allocation or a Restore would fail.
"""

import os
import shlex
import shutil
import subprocess

from gpud.host.process import procfs
from gpud.host.process.cgroup import Cgroup
from tests.support.driver import CUDA_JOB, MIB
from tests.support.harness import PATIENCE, Wire, as_user, line_from, need, need_cgroups, until

ALICE, BOB = 61001, 61002
JOB_MEMORY, GPU_MEMORY = 8 * MIB, 12 * MIB


class Site:
    def __init__(self, gpud, driver, gpus=1):
        need_cgroups()
        self.gpud, self.driver, self.gpus = gpud, driver, gpus
        # A submitted job cannot read a Python or a checkout that lies in root's home.
        python = shutil.which("python3", path=os.defpath)
        need(python, "the system's python3")
        self._program = [python, "-IS", shutil.copy(CUDA_JOB[-1], gpud.folder)]
        self.work = gpud.folder / "work"
        self.work.mkdir()
        self.work.chmod(0o1777)
        driver.make_nodes()
        for index in range(gpus):
            driver.set(index, total=GPU_MEMORY, reserved=0)
        gpud.env |= driver.env
        gpud.settings |= {"cgroups": True, "socket_mode": "0666", "poll": "100ms"}

    def start(self, tables="", proved=True, **settings):
        self.gpud.tables = tables
        self.gpud.start(driver=self.driver, **settings)
        if proved:
            self.prove()
        return self

    def prove(self):
        version = self.gpud.listing()["suspend"]["driver"]
        assert "ok" in self.gpud.call("prove_suspend", driver=version, passed=[self.driver.uuid(0)], failed=[])

    def call(self, uid, verb, **fields):
        """As that user, and far quicker than gpuctl."""
        os.seteuid(uid)
        try:
            wire = Wire(self.gpud.socket)
        finally:
            os.seteuid(0)
        with wire:
            return wire.call(verb, **fields)

    def ctl(self, uid, *arguments):
        return self.gpud.ctl(*arguments, user=as_user(uid))

    def command(self, *options, memory=JOB_MEMORY):
        """A CUDA process that obeys its stdin."""
        return [*self._program, "--memory", f"{memory // MIB}M", *options]

    def gated_command(self, *options, memory=JOB_MEMORY):
        """A CUDA process that works until its job's `finish`."""
        files = ["--gate", f"{self.work}/gate$GPUD_JOB_ID", "--ticks", f"{self.work}/ticks$GPUD_JOB_ID"]
        return self.command(*files, "--save", *options, memory=memory)

    def queue(self, *demand, uid=ALICE, command=None):
        """A submitted job, which may have to wait."""
        log = self.work / f"log{len(list(self.work.glob('log*')))}"
        log.touch()
        os.chown(log, uid, uid)
        id = self.gpud.submit("-o", log, *demand, "--", *(command or self.gated_command()), user=as_user(uid))
        return Submitted(self, id, uid, log)

    def submit(self, *demand, uid=ALICE, command=None):
        """A submitted job that has filled its GPU memory."""
        return self.queue(*demand, uid=uid, command=command).await_start()

    def queue_borrower(self):
        """Another user's job. It has a time limit, so it may have a suspended job's GPU."""
        return self.queue("--time", "10m", uid=BOB)

    def run(self, *demand, uid=ALICE, command=None):
        """A `run` that has filled its GPU memory, and obeys `ask`."""
        script = f"echo $GPUD_JOB_ID; exec {shlex.join(command or self.command())}"
        process = self.gpud.spawn("run", *demand, "--", "sh", "-c", script, user=as_user(uid), stdin=subprocess.PIPE)
        job = Run(self, int(line_from(process.stdout)), uid, process)
        job.pid = int(line_from(process.stdout))
        return job

    def stranger(self):
        """A CUDA process with no lease. It leaves when its stdin is closed."""
        process = self.gpud.popen([*as_user(BOB), *self.command()], stdin=subprocess.PIPE)
        assert int(line_from(process.stdout)) == process.pid
        return process

    def await_rounds(self):
        """Wait until the daemon has read the GPUs anew and acted on that, twice."""
        for _ in range(2):
            figure = 50 + (self.gpud.listing()["gpus"][0]["utilization"] == 50)
            self.driver.set(0, utilization=figure)
            until(lambda figure=figure: self.gpud.listing()["gpus"][0]["utilization"] == figure, "a reading")

    def await_empty(self):
        until(lambda: not self.gpud.listing()["jobs"], "every job to end")
        self.gpud.await_gpus(*["free"] * self.gpus)
        assert self.gpud.listing()["suspend"]["ram_used"] == 0


class Job:
    def __init__(self, site, id, uid):
        self.site, self.id, self.uid = site, id, uid
        self.pid = None  # of its CUDA process

    def view(self):
        return self.site.gpud.job(self.id)

    def step(self):
        """That of its suspension, or else its state."""
        view = self.view()
        return view["suspension"]["step"] if view["suspension"] else view["state"]

    def await_step(self, *steps):
        try:
            return until(lambda: (step := self.step()) in steps and step, f"job {self.id} to be {' or '.join(steps)}")
        except AssertionError as error:
            error.args = (f"{error}; it is {self.step()}: {self.view()['reason']}",)
            raise

    def await_reason(self, text):
        until(lambda: text in (self.view()["reason"] or ""), f"job {self.id} to say {text!r}")

    def events(self, kind):
        return [event["text"] for event in self.view()["events"] if event["kind"] == kind]

    def request(self, verb, **fields):
        """As its owner."""
        reply = self.site.call(self.uid, verb, job=self.id, **fields)
        assert "ok" in reply, reply
        return reply["ok"]

    def suspend(self):
        self.request("suspend")
        self.await_step("suspended")

    def resume(self):
        self.request("resume")
        self.await_step("running")

    def is_on_gpu(self):
        return self.site.driver.memory_of(0, self.pid) is not None

    def cgroup(self):
        return Cgroup(procfs.cgroup(self.pid)).path

    def is_frozen(self):
        return "frozen 1" in (self.cgroup() / "cgroup.events").read_text()


class Submitted(Job):
    def __init__(self, site, id, uid, log):
        super().__init__(site, id, uid)
        self._log = log

    def lines(self):
        return self._log.read_text().splitlines()

    def await_start(self, attempt=1):
        def pids():
            return [int(line) for line in self.lines() if line.isdecimal()]

        until(lambda: len(pids()) >= attempt or self.view()["ended"], f"job {self.id} to fill its memory")
        assert len(pids()) >= attempt, (self.lines(), self.view()["reason"])
        self.pid = pids()[attempt - 1]
        return self

    def await_work(self):
        """Wait until it has made more CUDA calls."""
        ticks = self.site.work / f"ticks{self.id}"
        until(ticks.exists, f"job {self.id} to work")
        before = ticks.stat().st_size
        until(lambda: ticks.stat().st_size > before + 1, f"job {self.id} to work")

    def await_end(self):
        return until(lambda: (view := self.view())["ended"] and view, f"job {self.id} to end")

    def finish(self, attempt=1):
        """It reads its GPU memory back, which must be intact, and exits."""
        (self.site.work / f"gate{self.id}").touch()
        view = self.await_end()
        assert (view["state"], view["attempt"], "ok" in self.lines()) == ("done", attempt, True), self.lines()
        return view


class Run(Job):
    def __init__(self, site, id, uid, process):
        super().__init__(site, id, uid)
        self.process = process

    def tell(self, order):
        self.process.stdin.write(f"{order}\n")
        self.process.stdin.flush()

    def answer(self):
        return line_from(self.process.stdout)

    def ask(self, order):
        self.tell(order)
        return self.answer()

    def finish(self):
        """Its GPU memory must be intact. Returns what gpuctl said."""
        assert self.ask("check") == "ok"
        _, said = self.process.communicate("exit\n", timeout=PATIENCE)
        assert self.process.returncode == 0, said
        return said
