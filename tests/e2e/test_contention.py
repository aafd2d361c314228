"""Many clients on few GPUs: never two on one, and each command exactly once."""

import random
import time

import pytest

from tests.support.harness import until

pytestmark = pytest.mark.usefixtures("both_ways")

CLIENTS = 50
# Making a folder is atomic, so a second job on the same GPU would fail here. The job appears to the driver
# only late, as one that first imports its framework does.
JOB = """
echo ran >> ran-$1
for gpu in $(echo $GPUD_GPUS | tr , ' '); do mkdir gpu-$gpu || echo $1 >> double-booked; done
sleep $2
for gpu in $(echo $GPUD_GPUS | tr , ' '); do echo 1024 > nvml/$gpu/compute/$$; done
sleep 0.05
for gpu in $(echo $GPUD_GPUS | tr , ' '); do rmdir gpu-$gpu; done
exit $1
"""


def start_clients(gpud, slowness):
    return {
        number: gpud.spawn("run", "-n", 2 if number % 10 == 0 else 1, "sh", "-c", JOB, "job", number, slowness)
        for number in range(CLIENTS)
    }


def check_all_ran_once(gpud, clients):
    assert {number: client.wait() for number, client in clients.items()} == {number: number for number in clients}
    assert not (gpud.folder / "double-booked").exists()
    assert [(gpud.folder / f"ran-{number}").read_text() for number in clients] == ["ran\n"] * CLIENTS
    until(lambda: not gpud.listing()["jobs"], "the last statuses")
    jobs = [gpud.job(id) for id in range(1, CLIENTS + 1)]
    assert sorted((job["exit_code"], job["command"][4]) for job in jobs) == [(n, str(n)) for n in range(CLIENTS)]
    assert gpud.job(CLIENTS + 1) is None
    gpud.await_gpus(*["free"] * 4)
    return jobs


def test_fifty_clients_on_four_gpus(gpud, make_driver):
    gpud.start(driver=make_driver(4), poll="20ms")
    jobs = check_all_ran_once(gpud, start_clients(gpud, 0.2))
    assert {gpu for job in jobs for gpu in job["gpus"]} == {0, 1, 2, 3}


@pytest.mark.timeout(400)
def test_fifty_clients_through_ten_kills_of_the_daemon(gpud, make_driver):
    gpud.start(driver=make_driver(4), poll="20ms")
    clients = start_clients(gpud, 0.3)
    for kill in range(10):
        # Soon after a job has started or ended is when most is in flight.
        until(lambda kill=kill: len(list(gpud.folder.glob("ran-*"))) > 3 * kill)
        time.sleep(random.uniform(0, 0.02))
        assert any(client.poll() is None for client in clients.values())
        gpud.kill()
        gpud.start()
    check_all_ran_once(gpud, clients)
