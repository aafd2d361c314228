"""The measures that Slurm and task-spooler can be put to as well."""

import json
import os
import subprocess
import sys
import time
from functools import partial
from itertools import pairwise
from pathlib import Path

from benchmarks.rig import GPUS, Rig, disk_folder, interleaved, report, slurm_lab, spawn, submit, timed
from tests.cluster import slurm
from tests.support.harness import GPUCTL, Wire

TASKS, QUEUED, CHAIN = 1000, 10_000, 8
FILL_SLURM = f"""sbatch --gres=gpu:{GPUS} --wrap 'sleep 9999' &&
    seq {QUEUED} | xargs -P 2 -I N sbatch --gres=gpu:1 --wrap 'train N'"""


def spooler(rig, slots):
    return {**os.environ, "TS_SOCKET": str(rig.work / "ts"), "TMPDIR": str(rig.work), "TS_SLOTS": str(slots)}


def start(rig):
    plain, fenced, simulated = rig.gpud(), rig.gpud(fenced=True), rig.gpud(simulate=GPUS)

    def apart(command, env):
        time.sleep(0.05)  # what the last one left to do in the background is not this one's to pay for
        return timed(command, env)

    steps = {
        "python -I -S": partial(apart, [sys.executable, "-I", "-S", "-c", "pass"], plain.env),
        "srun": partial(apart, "srun --gres=gpu:1 true", plain.env),
        "run, simulated GPUs": partial(apart, "gpuctl run -- true", simulated.env),
        "run, no cgroups": partial(apart, "gpuctl run -- true", plain.env),
        "run, fenced": partial(apart, "gpuctl run -- true", fenced.env),
    }
    report("run -- true", rig.as_user(lambda: interleaved(steps, 150)), "srun", "python -I -S")


def hand_off(rig):
    """Jobs for the whole machine follow each other. The first gaps fall while the rest are still being queued."""
    gpud, stamp, stamps = rig.gpud(fenced=True), rig.folder / "stamp", rig.work / "stamps"
    subprocess.run(["cc", "-O", "-static", "-o", stamp, Path(__file__).with_name("stamp.c")], check=True)

    def chain(prefix, env, end="exit"):
        stamps.write_text("")
        clients = [spawn(f"{prefix} {stamp} {stamps} {end}", env) for _ in range(CHAIN)]
        for client in clients:
            os.waitpid(client, 0)
        while len(lines := stamps.read_text().splitlines()) < CHAIN:
            time.sleep(0.5)
        times = [tuple(map(float, line.split())) for line in lines]
        return [began - ended for (_, ended), (began, _) in pairwise(times)][2:]

    tsp = spooler(rig, 1)
    steps = {
        "task-spooler": partial(chain, "tsp", tsp),
        "attached": partial(chain, f"gpuctl run -n {GPUS}", gpud.env),
        "detached": partial(chain, f"gpuctl submit -n {GPUS}", gpud.env),
        "attached, after kill -9": partial(chain, f"gpuctl run -n {GPUS}", gpud.env, "kill"),
    }
    report("Hand-off, fenced", rig.as_user(lambda: interleaved(steps, 6)), "task-spooler")
    rig.as_user(lambda: timed("tsp -K", tsp))


def tasks(rig):
    gpud, tsp = rig.gpud(fenced=True), spooler(rig, GPUS)
    # `sbatch --wait` looks only every few seconds, and the spooler has no word for "all have ended".
    scripts = {
        "Slurm": f"""sbatch --gres=gpu:1 --array=1-{TASKS} -o slurm-%a.log --wrap true &&
            while [ -n "$(squeue -h)" ]; do sleep 0.2; done""",
        "task-spooler": f"for n in $(seq {TASKS}); do id=$(tsp true); done; tsp -w $id",
        "gpud": f"gpuctl wait $(gpuctl submit --array 1-{TASKS} true)",
    }
    steps = {name: partial(timed, ["sh", "-c", script], tsp | gpud.env) for name, script in scripts.items()}
    report(f"{TASKS} tasks of true, fenced", rig.as_user(lambda: interleaved(steps, 3)), "Slurm", "task-spooler")
    rig.as_user(lambda: timed("tsp -K", tsp))


def verbs(rig):
    gpud = rig.gpud()

    def measure():
        timed("gpuctl submit --wait echo hello", gpud.env)
        commands = ("gpuctl ls", "gpuctl show 1", "gpuctl logs 1", "gpuctl wait 1")
        steps = {command: partial(timed, command, gpud.env) for command in commands}
        return interleaved(steps | {"gpuctl cancel": cancel}, 50)

    def cancel():
        id = subprocess.check_output(["gpuctl", "submit", "--hold", "true"], env=gpud.env, text=True)
        return timed(f"gpuctl cancel {id}", gpud.env)

    report("The verbs that follow a job", rig.as_user(measure), "gpuctl ls")


def _fill_gpud(gpud):
    with Wire(gpud.socket) as wire:
        gpud.await_state(submit(wire, 0, (b"sleep", b"9999"), gpus=GPUS), "running")
        for number in range(QUEUED):
            submit(wire, number, (b"python", b"train.py", b"--seed=%d" % number))


def listing(rig):
    gpud = rig.gpud()

    def measure():
        _fill_gpud(gpud)
        timed(["sh", "-c", FILL_SLURM], gpud.env)
        commands = ("squeue", "gpuctl ls", "gpuctl ls --json")
        medians = interleaved({command: partial(timed, command, gpud.env) for command in commands}, 15)
        assert gpud.call("stats")["ok"]["waiting"]["alice"]["jobs"] == QUEUED
        timed("scancel --user alice", gpud.env)
        return medians

    report(f"Listing {QUEUED} queued jobs", rig.as_user(measure), "squeue")


def json_listing():
    """Slurm 24.11 has a lab of its own, with no gpud in it. Both rivals are started from outside that, as root."""
    with slurm_lab(slurm.debian13()) as lab, disk_folder() as folder, Rig(folder) as rig:
        gpud = rig.gpud()
        _fill_gpud(gpud)
        lab.ok(FILL_SLURM, user="alice", patience=1800)
        assert len(json.loads(lab.ok("squeue --json", patience=300))["jobs"]) == QUEUED + 1
        steps = {
            "entering the lab": partial(timed, lab.command(["true"], None, None), gpud.env),
            "squeue --json": partial(timed, lab.command(["squeue", "--json"], None, None), gpud.env),
            "gpuctl ls --json": partial(timed, [GPUCTL, "ls", "--json"], gpud.env),
        }
        report(f"Listing {QUEUED} queued jobs as JSON, beside Slurm 24.11", interleaved(steps, 7), "squeue --json")
