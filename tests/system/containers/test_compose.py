"""Compose in a job. Debian 13 has version 2, and Debian 12 only version 1."""

import pytest

from tests.support.harness import assert_refused, line_from, until
from tests.system.containers import support

pytestmark = pytest.mark.system
with_version_2 = pytest.mark.parametrize("release", ["debian13"], indirect=True)

PROJECT = """
x-base: &base
  image: box
  network_mode: none
  stop_grace_period: 1s
services:
  train:
    <<: *base
    command: train
    restart: unless-stopped
    volumes: [/srv/out:/out]
    depends_on: [store]
    environment: {PRICE: "$$5 ${NOTE}"}
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: all, capabilities: [gpu]}]
  store:
    <<: *base
    command: idles
  probe:
    <<: *base
    profiles: [tools]
    command: sh -c 'opens; cat /here/.env'
    volumes: [.:/here]
    devices: [/dev/nvidia0, /dev/nvidia1, /dev/nvidia2, /dev/nvidia3]
"""


@pytest.fixture
def compose(docker):
    docker.write("/srv/lab/compose.yaml", PROJECT)
    docker.write("/srv/lab/.env", "NOTE=a\N{EURO SIGN}b\n")
    docker.write("/srv/lab/compose.override.yaml", "services: {train: {environment: {MORE: merged}}}\n")
    docker.ok("mkdir /srv/lab/below")
    return docker


def in_job(box, command, demand="--gpu-ids 2,3"):
    return box.run(f"cd /srv/lab/below && gpuctl run {demand} -- {command}", "alice")


@with_version_2
def test_up_in_the_background(compose):
    for gpus, minors in (("2,3", "13"), ("0", "2")):
        compose.write("/srv/out/log", "")
        id = int(compose.ok(f"cd /srv/lab && gpuctl submit --gpu-ids {gpus} -o ~/log docker compose up -d", "alice"))
        until(lambda id=id: compose.job(id)["lingering"], "the containers")
        inside = "docker exec lab-train-1 sh -c 'sees; opens; echo $PRICE $MORE $GPUD_JOB_ID'"
        assert compose.ok(inside) == f"{minors}\n{minors}\n$5 a\N{EURO SIGN}b merged {id}\n"
        assert compose.ok("docker exec lab-store-1 sees") == "\n"
        assert "restart policy of the service train is off" in compose.ok("cat log", "alice")
        assert_refused(in_job(compose, "docker compose up", "--gpu-ids 1"), 125, f"runs in job {id}")
        compose.ok(f"gpuctl cancel {id}; gpuctl wait {id} || true", "alice")
        until(lambda: not support.running(compose), "Docker to notice")
        assert compose.path("/srv/out/log").read_text() == "term\nsaved\n"
    assert_refused(in_job(compose, "docker compose start"), 125, "it was made for job")


@with_version_2
def test_a_cancel_of_up_gives_the_jobs_grace_and_not_composes(compose):
    process = compose.start("cd /srv/lab && gpuctl run -- docker-compose up", "alice")
    until(lambda: "train-1  | ready" in line_from(process.stdout), "the container")
    compose.ok("gpuctl cancel 1", "alice")
    process.wait(timeout=60)
    assert compose.path("/srv/out/log").read_text() == "term\nsaved\n"


@with_version_2
def test_run_with_a_profile_beside_a_service_that_runs_outside(compose):
    compose.ok("cd /srv/lab && docker compose up -d store", "alice")
    store = support.pid_of(compose, "lab-store-1")
    result = in_job(compose, "docker compose run --rm probe")
    assert (result.returncode, result.stdout) == (0, "13\nNOTE=a\N{EURO SIGN}b\n")
    result = in_job(compose, "docker compose -f ../compose.yaml run --rm train opens")
    assert (result.returncode, result.stdout) == (0, "13\n")
    assert "stay outside the job: store" in result.stderr
    assert support.pid_of(compose, "lab-store-1") == store
    compose.ok("docker rm --force lab-store-1")
    result = in_job(compose, "sh -c 'docker compose run --rm train true; docker compose down'")
    assert (result.returncode, "keep the job and its GPUs: store" in result.stderr) == (0, True)

    compose.write("/srv/lab/compose.override.yaml", "services: {train: {cgroup_parent: mine.slice}}\n")
    assert "its cgroup_parent would leave the job" in in_job(compose, "docker compose up").stderr
    compose.write("/srv/lab/compose.override.yaml", "services: [\n")
    assert_refused(in_job(compose, "docker compose up"), 125, "cannot read the Compose project")


@pytest.mark.parametrize("release", ["debian12"], indirect=True)
def test_version_1_is_warned_of(compose):
    result = in_job(compose, "docker-compose run --rm -T probe opens")
    assert result.stdout == "0123\n", result.stderr
    assert "docker-compose 1 starts its containers outside" in result.stderr
