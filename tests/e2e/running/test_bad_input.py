"""Bad input gets one clear error, and harms nothing."""

import os
import random
import socket

import msgpack
import pytest

from tests.support.harness import GPUD, Wire, assert_refused, finish

BAD_DEMANDS = [
    (["-n", "6"], 125, "cannot grant 6 GPUs: this machine has 4", "at most 4"),
    (["-n", "9" * 18], 125, "this machine has 4"),
    (["-n", "9" * 30], 2, "whole number"),
    (["-n", "-1"], 2, "whole number"),
    (["-n", "two"], 2, "--gpus"),
    (["--type", "h100"], 125, "none found", "1 x Tesla T4"),
    (["--type", "a100", "-n", "3"], 125, "2 found"),
    (["--type", ","], 2, "empty"),
    (["--gpu-ids", "4"], 125, "0,1,2,3"),
    (["--gpu-ids", "GPU-"], 125, "several"),
    (["--gpu-ids", "0,0"], 2, "twice"),
    (["--gpu-ids", "0,1", "-n", "1"], 2, "leave out -n"),
    (["--gpu-ids", "first"], 2, "as a GPU"),
    (["--gpu-ids", "3", "--type", "a100"], 125, "Tesla T4"),
    (["--gpu-mem", "80G"], 125, "45G", "46068M"),
    (["--gpu-mem", "20"], 2, "20G or 20M"),
    (["--gpu-mem", "lots"], 2, "as a size"),
    (["--time", "12:00"], 2, "12h00m or 12m00s"),
    (["--time", "30"], 2, "30s, 30m or 30h"),
    (["--time", "0"], 2, "above 0"),
    (["--max-wait", "soon"], 2, "--max-wait"),
    (["--grace", "2h"], 125, "max_grace"),
    (["--name", "x" * 300], 2, "256"),
]


def test_bad_demands_are_refused_at_once(gpud):
    held = gpud.start("mixed").hold("-n", "4")
    for demand, status, *words in BAD_DEMANDS:
        assert_refused(gpud.ctl("run", *demand, "--", "touch", "ran"), status, *words)
    assert_refused(gpud.ctl("request", "-n", "6"), 1, "this machine has 4")
    assert not (gpud.folder / "ran").exists()
    assert gpud.job(2) is None
    finish(held)


def test_bad_usage(gpud):
    gpud.start(1)
    assert_refused(gpud.ctl("run"), 2, "name a command")
    assert_refused(gpud.ctl("show", "abc"), 2, "job id")
    assert_refused(gpud.ctl("show", "7"), 1, "cannot find job 7")
    assert_refused(gpud.ctl("release", "x"), 2)
    assert_refused(gpud.ctl("events", "--since", "whenever"), 2, "--since")
    for arguments in (["run", "--gups", "1", "true"], ["run", "-n"], ["lst"], ["ls", "extra"], ["show"]):
        result = gpud.ctl(*arguments)
        assert (result.returncode, result.stdout) == (2, "")
        assert "Error: " in result.stderr
        assert "Traceback" not in result.stderr


def test_asking_from_inside_a_job(gpud):
    gpud.start(2)
    assert_refused(gpud.ctl("run", "gpuctl", "run", "true"), 125, "inside job 1")
    assert_refused(gpud.ctl("run", "sh", "-c", "unset GPUD_JOB_ID; gpuctl request"), 1, "inside job 2")
    assert gpud.ok("run", "-n", "0", "gpuctl", "run", "printenv", "GPUD_GPUS") == "0\n"


def test_a_missing_daemon(gpud):
    assert_refused(gpud.ctl("run", "touch", "ran"), 125, "no daemon is running", "GPUD_SOCKET")
    assert_refused(gpud.ctl("ls"), 1, "no daemon is running")
    gpud.start(1).kill()
    waiting = gpud.spawn("run", "touch", "ran")
    assert_refused(gpud.ctl("ls"), 1, "not running")
    assert (waiting.wait(), "not running" in waiting.stderr.read()) == (125, True)
    assert not (gpud.folder / "ran").exists()


def frame(body):
    return len(body).to_bytes(4, "big") + body


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (b"\xff\xff\xff\xff", "the limit is"),
        (b"GET / HTTP/1.1\r\n\r\n", "the limit is"),
        (frame(b""), "not valid msgpack"),
        (frame(b"\xc1garbage"), "not valid msgpack"),
        (frame(b"\x91" * 100_000), "not valid msgpack"),
        (frame(b"\xdd\xff\xff\xff\xff"), "not valid msgpack"),
        (frame(b"\x81\x91\x01\x01"), "not valid msgpack"),
        (frame(msgpack.packb([1, 2])), "not a map"),
        (b"\x00\x00\x00\x20half", "not complete"),
        (b"", "not complete"),
    ],
    ids=lambda value: repr(value)[:24],
)
def test_a_bad_frame_ends_only_its_own_connection(gpud, data, words):
    held = gpud.start(2).hold()
    with Wire(gpud.socket) as wire:
        wire.socket.sendall(data)
        gpud.ok("run", "true")
        assert words in wire.receive()["error"]["message"]
        assert wire.receive() is None
    finish(held)


def test_requests_of_the_wrong_shape(gpud):
    gpud.start(1)
    ask = {"v": 1, "verb": "ask", "key": "k", "kind": "run"}
    with Wire(gpud.socket) as wire:
        for request in [
            {},
            {"v": 99, "verb": "ls"},
            {"v": 1, "verb": "frobnicate"},
            {"v": 1, "verb": ["ls"]},
            {"v": 1, "verb": "show"},
            {"v": 1, "verb": "show", "job": "1"},
            {"v": 1, "verb": "show", "job": (1 << 64) - 1},
            {"v": 1, "verb": "ls", b"mine": True},
            ask | {"kind": "other"},
            ask | {"demand": {"time": float("nan")}},
            ask | {"demand": {"gpus": -1}},
            ask | {"demand": {"from_a_later_release": 1}},
            ask | {"command": [b"x" * 200_000]},
            ask | {"key": ""},
            ask | {"kind": "request"},
            ask | {"kind": "request", "script": [-1]},
            ask | {"kind": "request", "script": [1 << 40]},
        ]:
            wire.send(request)
            error = wire.receive()["error"]
            assert (error["code"] != "internal", error["message"][:6], bool(error["hint"])) == (True, "cannot", True)
        assert wire.call("ls")["ok"]["jobs"] == []


def test_garbled_requests_never_fault(gpud):
    held, chance = gpud.start(2).hold(), random.Random(1)
    requests = [
        {"verb": "ask", "key": "k", "kind": "request", "script": [os.getpid()], "demand": {"gpu_ids": ["1"]}},
        {"verb": "take", "job": 2, "key": "k", "keeper": 1, "command": 1},
        {"verb": "report", "job": 2, "key": "k", "exit_code": 1, "empty": True},
        {"verb": "events", "since": 1.5, "tail": 3, "after": 1, "user": "x"},
        {"verb": "held", "gpus": [1], "script": [os.getpid()]},
        {"verb": "release", "job": 1, "gpus": [1]},
        {"verb": "ls", "limit": 3, "after": 1},
    ]
    for _ in range(1500):
        body = bytearray(msgpack.packb({"v": 1, **chance.choice(requests)}))
        body[chance.randrange(len(body))] = chance.randrange(256)
        with Wire(gpud.socket) as wire:
            wire.socket.sendall(frame(body))
            assert wire.receive().get("error", {}).get("code") != "internal", body
    finish(held)


def test_a_client_that_never_reads_holds_up_nobody(gpud):
    with Wire(gpud.start(1).socket) as wire:
        wire.socket.settimeout(0.5)
        flood = frame(msgpack.packb({"v": 1, "verb": "show", "job": 1})) * 500_000
        with pytest.raises(socket.timeout):
            wire.socket.sendall(flood)
        gpud.ok("run", "true")


def test_connections_are_capped(gpud):
    gpud.prefix = [*gpud.prefix, "sh", "-c", 'ulimit -n 240; exec "$@"', "sh"]
    wires = [Wire(gpud.start(1).socket)] + [Wire(gpud.socket) for _ in range(19)]
    assert all("ok" in wire.call("ls") for wire in wires)
    assert_refused(gpud.ctl("ls"), 1, "20 open already")
    for wire in wires:
        wire.__exit__()
    gpud.ok("ls")


def test_what_the_daemon_is_started_with(gpud):
    (gpud.folder / "file").write_text("precious")
    (gpud.folder / "bad.toml").write_text('# ours\npol = "2s"\n')
    serve = [GPUD, "serve", "--socket", "sock", "--state-dir", "state", "--simulate", "1"]
    for options, status, *words in [
        (["--config", "bad.toml"], 1, "bad.toml, line 2", "did you mean 'poll'"),
        (["--config", "absent.toml"], 1, "No such file"),
        (["--simulate", "many"], 2, "h100x8"),
        (["--simulate", "bad.toml"], 1, "line 2"),
        (["--socket", "file"], 1, "no socket"),
        (["--state-dir", "file"], 1, "--state-dir"),
    ]:
        assert_refused(gpud.run([*serve, *options]), status, *words)
    assert_refused(gpud.run([GPUD, "journal", "--state-dir", "absent"]), 1, "cannot find a journal")
    assert (gpud.folder / "file").read_text() == "precious"
