"""SIGKILL of the daemon and of its helpers, again and again, under a mixed load. `make soak` makes it a thousand."""

import os
import signal
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import pytest

from gpuctl.client.options import job_id
from tests.crashes.storm import STATUS, Crowd, Witness
from tests.support.chance import seeded
from tests.support.cuda_site import Site
from tests.support.driver import ILLEGAL_STATE
from tests.support.effort import SOAK
from tests.support.harness import command_line, process_state, until

KILLS = 1000 if SOAK else 40
GPUS = 4
# By a word of its command line.
HELPERS = {
    "probe": b"gpud.devices.probe",
    "fork server": b"gpud-nursery",
    "courier": b"gpu-courier",
    "caller": b"gpud.devices.checkpoint",
}


def descendants(pid):
    found = []
    with suppress(OSError):
        for file in list(Path(f"/proc/{pid}/task").glob("*/children")):
            for child in map(int, file.read_text().split()):
                found += [child, *descendants(child)]
    return found


def kill_if_it_is(word, pid):
    """It is stopped first, since a child of the fork server may be about to become a keeper."""
    if word not in command_line(pid):
        return False
    try:
        os.kill(pid, signal.SIGSTOP)
        until(lambda: process_state(pid) not in ("R", "S"), "it to stop")
        is_it = word in command_line(pid)
        os.kill(pid, signal.SIGKILL if is_it else signal.SIGCONT)
    except ProcessLookupError:
        return False
    return is_it


class Killer:
    def __init__(self, gpud, witness):
        self._gpud, self._witness = gpud, witness
        self.orphans = set()  # the names of the jobs whose keepers it has killed

    def kill(self, role):
        """False if no such process runs just now."""
        if role == "daemon":
            self._gpud.kill()
            self._gpud.start()
            return True
        if role == "keeper":
            return self._kill_a_keeper()
        return any(kill_if_it_is(HELPERS[role], pid) for pid in descendants(self._gpud.daemon.pid))

    def _kill_a_keeper(self):
        for pid, name in self._witness.parents_of_running_jobs().items():
            if name not in self.orphans and kill_if_it_is(b"gpu-keeper", pid):
                self.orphans.add(name)
                return True
        return False


def test_the_witness_sees_two_jobs_on_one_gpu(gpud):
    witness = Witness(gpud.folder, GPUS)
    gpud.popen(["sh", "job.sh", "first", "600"], env=gpud.env | {"GPUS": "1,2"})
    until(lambda: gpud.run(["flock", "--nonblock", "--shared", "lock2", "true"]).returncode or witness.saw("overlap"))
    gpud.run(["sh", "job.sh", "second", "0"], env=gpud.env | {"GPUS": "1,3"})
    assert witness.saw("overlap")["second"] == ["1"]


@pytest.mark.timeout(3600 if SOAK else 400)
def test_no_job_overlaps_another_is_lost_or_runs_twice(gpud, make_driver):
    site = Site(gpud, make_driver(GPUS), GPUS)
    site.driver.set(0, name="NVIDIA A100")
    for call in ("Checkpoint", "Restore"):
        site.driver.delay(call, 0.1)
    site.start()
    chance, witness, kills = seeded(), Witness(gpud.folder, GPUS), Counter()
    killer, roles = Killer(gpud, witness), ["daemon"] * 4 + ["keeper", *HELPERS]

    with Crowd(site, chance) as crowd:
        while kills.total() < KILLS or len(kills) < len(set(roles)):
            assert not crowd.failures
            time.sleep(chance.uniform(0, 0.4))
            if killer.kill(role := chance.choice(roles)):
                kills[role] += 1
    assert not crowd.failures, crowd.failures[0]
    assert set(site.driver.results("Restore")) <= {0, ILLEGAL_STATE, None}
    crowd.trainer.finish()  # its memory is intact, and it never started again
    site.await_empty()

    starts, ends = witness.saw("start"), witness.saw("end")
    print(f"\n{kills.total()} kills, {dict(kills)}; {len(starts)} jobs; {crowd.suspensions} suspensions")
    assert not witness.saw("overlap")
    assert {name: len(lines) for name, lines in starts.items()} == dict.fromkeys([*crowd.results, *crowd.submitted], 1)
    assert starts.keys() - killer.orphans <= ends.keys()
    for name, result in crowd.results.items():
        assert result.returncode == STATUS or name in killer.orphans, (name, result.stderr)
    for name, id in crowd.submitted.items():
        job = gpud.call("show", **job_id(id))["ok"]["job"]
        assert (job["state"], job["exit_code"]) == ("failed", STATUS) or name in killer.orphans, (name, job["reason"])
    assert [result.stderr for result in crowd.borrowers if result.returncode not in (0, 75)] == []
    assert len(ends) > KILLS, "the load was too light"
    assert any(result.returncode == 0 for result in crowd.borrowers), "the trainer's GPU was never lent"
    assert "Traceback" not in gpud.log.read_text()
