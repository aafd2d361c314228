"""The plots' readings outlast the daemon, and their file can never stop it."""

import asyncio
import os
import random
import time

import pytest

from gpud.core.state.model import Sample
from gpud.server import trend_saver
from gpud.server.trends import Trends
from gpud.store import frames
from gpud.store import trends as stored
from gpud.store.folder import Folder
from tests.support.harness import until
from tests.test_trends import START, read, uses


def restarted(trends, folder, at):
    stored.write(Folder(folder), trends.copy_as_series())
    later = Trends()
    later.restore(stored.read(Folder(folder)), START + at)
    return later


def test_every_tier_comes_back_and_the_time_away_is_a_gap(folder):
    before, day = Trends(), 86400
    for at in range(0, day + 1, 100):
        read(before, at, at // 1000)
    after = restarted(before, folder, day + 6)
    for since in (0, day - 7200, day - 600):
        assert uses(after, since, day) == uses(before, since, day)
    read(after, day + 6, 5)
    assert uses(after, day, day + 6) == [86, None, None, 5]


def test_a_gpu_that_has_long_been_gone_is_forgotten(folder):
    trends = Trends()
    read(trends, 0, 50)
    assert restarted(trends, folder, 7 * 86400).copy_as_series()
    assert not restarted(trends, folder, 9 * 86400).copy_as_series()


def test_any_damage_is_noticed(folder):
    trends, file, chance = Trends(), folder / "trends", random.Random(0)
    read(trends, 0, 50)
    restarted(trends, folder, 0)
    whole, marker = file.read_bytes(), frames.new_marker()
    cases = [whole[:size] for size in range(len(whole))]
    cases += [whole[:at] + bytes([whole[at] ^ chance.randint(1, 255)]) + whole[at + 1 :] for at in range(len(whole))]
    bodies = (None, [7], [["a", "utilization", 0, 0, 0, b""]], [["a", "utilization", 2, 0, 0, b"not zlib"]])
    cases += [frames.header(marker) + frames.frame(marker, 0, body) for body in bodies]
    for data in cases:
        file.write_bytes(data)
        with pytest.raises(stored.Unreadable):
            stored.read(Folder(folder))


def test_they_are_saved_while_the_daemon_runs(folder, monkeypatch):
    monkeypatch.setattr(trend_saver, "SAVE_SECONDS", 0.01)
    # The daemon's own threads would stay idle here, and the daemons that later tests fork would wait for them.
    monkeypatch.setattr(trend_saver, "in_thread", asyncio.to_thread)
    trends = Trends()
    trends.take_in({"a": Sample(0, None, utilization=5)}, time.time())

    async def run_until_saved():
        saving = asyncio.create_task(trend_saver.TrendSaver(trends, Folder(folder)).run())
        await asyncio.to_thread(until, (folder / "trends").exists)
        saving.cancel()

    asyncio.run(run_until_saved())
    assert {series.uuid for series in stored.read(Folder(folder))} == {"a"}


def known_uses(gpud):
    gpus = gpud.call("trends", since=time.time() - 600, points=1000)["ok"]["gpus"]
    return {use for series in gpus.values() for use in series["utilization"]}


def test_a_new_daemon_has_the_readings_of_the_last(gpud):
    machine = gpud.folder / "machine.toml"
    machine.write_text("[[gpu]]\nutilization = 77\n")
    gpud.start(machine)
    until(lambda: 77 in known_uses(gpud))
    assert gpud.stop() == 0
    slot = time.time() // 2
    machine.write_text("[[gpu]]\nutilization = 11\n")
    until(lambda: time.time() // 2 > slot, "the next slot")
    gpud.start()
    until(lambda: {11, 77} <= known_uses(gpud))


@pytest.mark.parametrize(
    ("spoil", "said"),
    [
        (lambda file: file.write_bytes(b"GPUD and rubbish"), "it is damaged; the plots begin anew"),
        (os.mkdir, "a restart will clear the plots"),
        (os.mkfifo, "serving"),  # reading it hangs for ever
    ],
)
def test_the_daemon_serves_and_stops_whatever_the_file_is(gpud, spoil, said):
    gpud.state.mkdir()
    spoil(gpud.state / "trends")
    gpud.start(1)
    gpud.ok("run", "true")
    until(lambda: 0 in known_uses(gpud))
    assert gpud.stop() == 0
    assert said in gpud.log.read_text()
