"""`gpuctl run` connects, and sends the first byte of its `ask`, before it has read its own arguments."""

import asyncio
import select
import socket

import pytest

from gpuctl.client import connection
from gpuctl.client.asking import Ask
from gpuctl.client.job_request import JobRequest
from gpuctl.protocol import wire
from gpud.server.transport import peer
from gpud.server.transport.connection import Connection
from gpud.server.transport.quota import Quota
from tests.support.harness import PATIENCE

REQUEST = wire.encode({"v": 1, "verb": "ask"})


async def what_the_daemon_sees(pieces):
    seen = []

    async def answer(_, request):
        seen.append(request["verb"])
        return {}

    ours, theirs = socket.socketpair()
    with ours, theirs:
        theirs.setblocking(False)
        served = Connection(theirs, peer.identify(theirs.fileno()), Quota(), lambda: seen.append("announcement"))
        serving = asyncio.create_task(served.serve(answer))
        for piece in pieces:
            ours.sendall(piece)
            while select.select([theirs], [], [], 0)[0]:
                await asyncio.sleep(0)
        ours.shutdown(socket.SHUT_WR)
        await serving
    return seen


@pytest.mark.parametrize(
    ("pieces", "expected"),
    [
        ([REQUEST[:1], REQUEST[1:]], ["announcement", "ask"]),
        ([REQUEST], ["ask"]),
        ([REQUEST[:2], REQUEST[2:]], ["ask"]),
        ([REQUEST, REQUEST[:1], REQUEST[1:]], ["ask", "ask"]),
    ],
)
def test_only_a_first_byte_alone_is_an_announcement(pieces, expected):
    assert asyncio.run(what_the_daemon_sees(pieces)) == expected


def test_a_run_announces_itself_before_it_reads_its_arguments(gpud):
    with socket.socket(socket.AF_UNIX) as listening:
        listening.bind(str(gpud.socket))
        listening.listen()
        listening.settimeout(PATIENCE)
        assert gpud.ctl("run", "-n", "many", "true").returncode == 2
        with listening.accept()[0] as caller:
            assert caller.recv(100) == wire.FIRST_BYTE


def test_a_run_that_was_held_up_after_its_announcement_connects_anew(gpud, monkeypatch):
    monkeypatch.setenv("GPUD_SOCKET", str(gpud.start(1).socket))
    early = connection.connect_early()
    with pytest.raises(connection.Away, match="not complete"):
        early.receive(PATIENCE)
    link = Ask("run", JobRequest([b"true"], {}, {}), [], early).link
    assert link.reply()["state"] == "queued"
    link.close()


def test_a_run_that_is_refused_after_its_announcement_leaves_no_trace(gpud):
    assert gpud.start(1).ctl("run", "no-such-program").returncode == 127
    assert gpud.ok("run", "printenv", "GPUD_JOB_ID") == "1\n"
