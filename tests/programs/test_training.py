"""A training run on a real server, with the package, systemd and sshd, through all that a week can bring."""

import platform
import shutil

import pytest

from tests.programs.support import LAYER, TRAIN, need_programs
from tests.support import images
from tests.support.harness import finish, line_from, need, until
from tests.system.conftest import booted, installed, package  # noqa: F401 (fixtures)

pytestmark = pytest.mark.programs

IN_ENV = ". /opt/env/bin/activate; export WORKERS=spawn"


@pytest.fixture(scope="session")
def release():
    """This machine's own, whose Python the environment was made with."""
    need_programs()
    own = platform.freedesktop_os_release().get("VERSION_CODENAME")
    names = [name for name, suite in images.SUITES.items() if suite == own]
    need(names, "Debian 12 or 13")
    return names[0]


@pytest.fixture
def box(installed, folder, nvml_library):  # noqa: F811
    with booted([LAYER, *installed], folder, nvml_library) as box:
        box.ok("python3 -m venv --without-pip /opt/env")  # its activate script names the folder
        shutil.copy(TRAIN, box.path("/opt/train.py"))
        box.ok("chmod 644 /opt/train.py")
        yield box


def undisturbed(box):
    return box.ssh(f"{IN_ENV}; mkdir plain; python /opt/train.py plain", "bob").splitlines()[-1]


def test_a_submitted_run_comes_through_logout_preemption_and_a_restart(box):
    weights = undisturbed(box)
    id = int(box.ssh(f"{IN_ENV}; mkdir run; gpuctl submit -n 4 --preemptible -- python /opt/train.py run 10 20"))

    def await_log(*lines):
        """Read from outside, since a login of its owner's would hide what a logout does."""
        log = box.path(f"/home/alice/.local/state/gpud/logs/box-{id}.log")

        def of_the_trainer():
            lines = [line for line in log.read_text().splitlines() if not line.startswith("gpuctl: ")]
            # Python may exit while a queue's thread has removed a lock, but has not yet told the resource tracker.
            return [line for line in lines if "resource_tracker" not in line]

        until(lambda: log.exists() and len(of_the_trainer()) >= len(lines), lines)
        assert of_the_trainer() == list(lines)

    said = ["waiting at step 10"]
    await_log(*said)
    locks = sorted(box.path("/dev/shm").glob("sem.mp-*"))
    box.await_logout("alice")
    assert locks
    assert all(lock.exists() for lock in locks)

    urgent = box.hold(user="bob")
    await_log(*(said := [*said, "saved at step 10 after 1 SIGTERM"]))
    assert (box.job(id)["state"], box.job(id)["attempt"]) == ("queued", 2)
    box.ok("systemctl restart gpud; touch /home/alice/run/go-10")
    finish(urgent)
    await_log(*(said := [*said, "resumed at step 10", "waiting at step 10", "waiting at step 20"]))
    box.ok("systemctl kill --signal KILL gpud; touch /home/alice/run/go-20")
    await_log(*said, weights)
    box.ok(f"gpuctl wait {id}")
    assert (box.job(id)["state"], box.job(id)["attempt"]) == ("done", 2)


def test_a_run_under_nohup_does_too_and_its_loop_starts_it_again(box):
    weights = undisturbed(box)
    again = (
        "until gpuctl run -n 4 --preemptible -- python -u /opt/train.py run 10 | tee -a log | grep ^weights; do :; done"
    )
    box.ssh(f"{IN_ENV}; mkdir run; touch log; nohup sh -c '{again}' >/dev/null 2>&1 &")
    follower = box.start("tail -n +1 -f /home/alice/log")
    assert line_from(follower.stdout) == "waiting at step 10"
    box.await_logout("alice")
    box.ok("systemctl restart gpud")
    urgent = box.hold(user="bob")
    assert line_from(follower.stdout) == "saved at step 10 after 1 SIGTERM"
    box.ok("touch /home/alice/run/go-10")
    finish(urgent)
    assert [line_from(follower.stdout) for _ in range(3)] == ["resumed at step 10", "waiting at step 10", weights]
