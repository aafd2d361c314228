"""What a stand-in makes of an engine's arguments. The job has the machine's GPUs 1 and 2."""

import os
import shlex

import pytest

from gpuctl.client.variables import with_stand_ins, without_job
from gpuctl.protocol.wire import Refusal
from gpuctl.runner.containers import creating, daemonless, existing, services, words
from gpuctl.runner.containers.engine import Engine
from gpuctl.runner.containers.image import Image
from gpuctl.runner.containers.job import Job

VARIABLES = {"GPUD_JOB_ID": "7", "GPUD_JOB_KEY": "secret", "GPUD_GPUS": "1,2", "GPUD_GPU_UUIDS": "GPU-a,GPU-b"}
BOTH = """--gpus='"device=GPU-a,GPU-b"'"""


def adapted(line, by_cdi=False, can_give_gpus=True, **variables):
    options, operands = words.split(shlex.split(line), words.RUN_SWITCHES)
    creating.refuse_escapes(options)
    job, engine = Job.from_variables(VARIABLES | variables), Engine("docker", b"/usr/bin/docker", {})
    options = creating.for_job(engine, job, options, Image(), can_give_gpus=can_give_gpus, by_cdi=by_cdi)
    return [word for word in words.join(options) if not word.startswith(("--env=GPUD_", "--label=gpud."))] + operands


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("--gpus all image", f"{BOTH} image"),
        ("image --gpus 9", f"{BOTH} image --gpus 9"),
        ("--gpus=-1 image", f"{BOTH} image"),
        ("--gpus count=1 image", "--gpus=device=GPU-a image"),
        ("--gpus 0 image", "--gpus=device=none image"),
        ("--gpus device=2 image", "--gpus=device=GPU-b image"),
        ("""--gpus '"device=1,2"' image""", f"{BOTH} image"),
        ("""--gpus '"device=0,1"' image""", f"{BOTH} image"),
        ("--gpus device=gpu-B image", "--gpus=device=GPU-b image"),
        (
            """--gpus '1,"capabilities=a,b"' i""",
            """--gpus='device=GPU-a,"capabilities=a,b"' i""",
        ),
        ("-e NVIDIA_VISIBLE_DEVICES=all image", "--env=NVIDIA_VISIBLE_DEVICES=GPU-a,GPU-b image"),
        ("-eNVIDIA_VISIBLE_DEVICES=void image", "--env=NVIDIA_VISIBLE_DEVICES=void image"),
        ("--device nvidia.com/gpu=all i", "--device=nvidia.com/gpu=GPU-a --device=nvidia.com/gpu=GPU-b i"),
        ("--device /dev/nvidia0 image", "--device=/dev/nvidia0 image"),
        ("--restart=no --gpus all -- -image", f"--restart=no {BOTH} -- -image"),
        ("-itv a:b -t=false --rm=true -e '' --gpus 2 i", f"-i -t -v a:b -t=false --rm=true -e '' {BOTH} i"),
        ("--name --gpus -p80:80 image", f"{BOTH} --name=--gpus -p 80:80 image"),
    ],
)
def test_gpus_become_the_jobs_and_nothing_else_changes_its_meaning(typed, meant, capfd):
    assert adapted(typed) == shlex.split(meant)
    assert capfd.readouterr().err == ""


def test_a_number_that_could_mean_two_gpus_is_the_machines_and_is_warned_of(capfd):
    assert adapted("--gpus device=1 image") == ["--gpus=device=GPU-a", "image"]
    assert "is taken as the machine's GPU number" in capfd.readouterr().err


@pytest.mark.parametrize(
    ("typed", "said"),
    [
        ("--gpus 3", "job 7 has 2"),
        ("--gpus device=3", "job 7 has GPU 1,2"),
        ("--gpus device=GPU-c", "job 7 has GPU 1,2"),
        ("--gpus device=1,2", "cannot read --gpus"),
        ("--gpus both", "as a number of GPUs"),
        ("-e NVIDIA_VISIBLE_DEVICES=5", "job 7 has GPU 1,2"),
        ("-d --restart=on-failure:3", "--restart on-failure:3"),
        ("--cgroup-parent /mine", "--cgroup-parent"),
    ],
)
def test_refusals(typed, said):
    with pytest.raises(Refusal, match=said):
        adapted(f"{typed} image")


def test_each_way_to_give_gpus():
    assert adapted("--gpus 1 image", by_cdi=True) == ["--device=nvidia.com/gpu=GPU-a", "image"]
    assert adapted("image", can_give_gpus=False) == ["--env=NVIDIA_VISIBLE_DEVICES=GPU-a,GPU-b", "image"]
    assert adapted("image", GPUD_GPUS="", GPUD_GPU_UUIDS="") == ["--env=NVIDIA_VISIBLE_DEVICES=void", "image"]


def test_a_sharers_variables_go_into_its_container_unless_that_has_its_own():
    fraction = "XLA_PYTHON_CLIENT_MEM_FRACTION"
    sharer = {fraction: "0.1", "GPUD_SHARE_DEFAULTS": f"{fraction}=0.1"}
    assert adapted("--gpus 2 image", **sharer)[0] == f"--env={fraction}=0.1"
    assert f"--env={fraction}=0.1" not in adapted("-e XLA_CLIENT_MEM_FRACTION=0.2 image", **sharer)
    assert "secret" not in Job.from_variables(VARIABLES).variables.values()


@pytest.mark.parametrize(
    ("verb", "typed", "names"),
    [("exec", "-it -u me a b", ["a"]), ("start", "-ai a b", ["a", "b"]), ("restart", "-t 5 a", ["a"])],
)
def test_which_containers_a_command_names(verb, typed, names):
    assert existing.named_by(verb, typed.split()) == names


def test_each_way_that_a_service_asks_for_gpus():
    other = {"driver": "other", "count": 3}
    service = {
        "gpus": [{"count": -1}],
        "devices": [{"source": "nvidia.com/gpu=2", "target": "nvidia.com/gpu=2"}, "/dev/fuse"],
        "deploy": {"resources": {"reservations": {"devices": [{"capabilities": ["gpu"], "count": 1}, dict(other)]}}},
    }
    services.put_in_job(Job.from_variables(VARIABLES), "train", service)
    assert service["gpus"] == [{"device_ids": ["GPU-a", "GPU-b"]}]
    assert service["devices"] == ["nvidia.com/gpu=GPU-b", "/dev/fuse"]
    requests = service["deploy"]["resources"]["reservations"]["devices"]
    assert requests == [{"capabilities": ["gpu"], "device_ids": ["GPU-a"]}, other]


def test_enroot_is_told_the_jobs_gpus():
    for given in ({}, {b"NVIDIA_VISIBLE_DEVICES": b"all"}):
        engine = Engine("enroot", b"enroot", given)
        daemonless.adapt_enroot(engine, Job.from_variables(VARIABLES), ["start", "image"])
        assert engine.get("NVIDIA_VISIBLE_DEVICES") == "GPU-a,GPU-b"


def test_only_an_engine_that_is_there_gets_a_stand_in_and_an_inner_job_does_not_inherit_it(tmp_path):
    outer = {b"PATH": bytes(tmp_path)}
    assert with_stand_ins(outer) == outer
    (tmp_path / "podman").touch(0o755)
    first, second = with_stand_ins(outer)[b"PATH"].split(b":")
    assert (os.listdir(first), second) == ([b"podman"], bytes(tmp_path))
    assert without_job(with_stand_ins(outer)) == outer
