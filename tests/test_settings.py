"""The files that people write."""

import re
from dataclasses import fields, replace
from pathlib import Path

import pytest

from gpuctl.protocol.units import MIB
from gpuctl.protocol.wire import Refusal
from gpud import settings
from gpud.core.gpus.health import FATAL_XIDS
from gpud.core.state.policy import BookingRules, Idle, Limits, Sharing, ShortLane, SuspendRules
from gpud.devices import simulated

CLEAN = '# The lab\'s server\nsocket_mode = "0666"\ngpus = [0, "GPU-ab"]\n\npoll = "5s"\n'


@pytest.mark.parametrize(
    "data",
    [
        CLEAN.encode(),
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.replace("\n", "\r").encode(),
        CLEAN.encode("utf-16"),
        CLEAN.replace("lab", "läb").encode("cp1252"),
        CLEAN.replace("5s", "5 S").replace("[0", '["0"').rstrip().encode(),
    ],
)
def test_settings_as_people_save_them(tmp_path, data):
    (tmp_path / "f").write_bytes(data)
    assert settings.load(tmp_path / "f") == settings.Settings(socket_mode=0o666, gpus=("0", "GPU-ab"), poll=5)


@pytest.mark.parametrize(
    ("line", "message", "hint"),
    [
        ('Grace = "1s"', "unknown key 'Grace'", "did you mean 'grace'"),
        ("[zzz]", "unknown key 'zzz'", "the keys are"),
        ("grace = 30", "it has no unit", "30s"),
        ("grace = 30s", "not valid TOML", "quotes"),
        ("grace = “30s”", "not valid TOML", "straight quotes"),
        ('grace\u00a0= "30s"', "not valid TOML", "U+00A0"),
        ("gpus = [0,", "not valid TOML", ""),
        ('poll = "0"', "at least 10ms", ""),
        ("socket_mode = 660", "octal", '"0660"'),
        ("gpus = 2", "must be a list", "[0, 1"),
        ("gpus = [-1]", "neither an index nor a UUID", "nvidia-smi"),
        ("admin_group = true", "text", "quotes"),
        ('admin_group = "gpu\\u00a0admins"', "U+00A0", "type it again"),
    ],
)
def test_a_mistake_is_named_with_its_line(tmp_path, line, message, hint):
    (tmp_path / "f").write_text(f'# grace = "1s"\nmax_grace = "1h"\n{line}\n')
    with pytest.raises(Refusal, match="line 3") as refusal:
        settings.load(tmp_path / "f")
    assert message in refusal.value.message
    assert hint in refusal.value.hint


def test_the_packaged_file_shows_every_key_with_its_default(tmp_path):
    packaged = Path(__file__).parents[1] / "packaging/gpud.toml"
    assert settings.load(packaged) == settings.Settings()
    text = packaged.read_text()
    tables = (settings.Settings, Sharing, Idle, Limits, BookingRules, ShortLane, SuspendRules)
    keys = {field.name for table in tables for field in fields(table)} - {"user_limits", "group_limits"}
    assert set(re.findall(r"^(?:# *|\[)(\w+)(?: = |\])", text, re.M)) == keys | {"licence"}
    (tmp_path / "f").write_text(re.sub(r"^#(?=\w)", "", text, flags=re.M))
    assert settings.load(tmp_path / "f") == replace(settings.Settings(), fatal_xids=tuple(FATAL_XIDS), overtake=86400)


def test_ready_made_machines():
    read = {name: simulated.Simulated(simulated.resolve(name)).read().samples for name in simulated.ready_made()}
    assert [sample.gpu.memory_total for sample in read["h100x8"]] == [81559 * MIB] * 8
    assert (read["spark"][0].gpu.memory_total, read["spark"][0].memory_used) == (None, None)
    assert [process.compute for process in read["desktop"][0].processes] == [False, False]
    assert all(samples and all("simulated" in s.gpu.name for s in samples) for samples in read.values())


def test_a_mistake_in_a_later_gpu_has_its_own_line(tmp_path):
    (tmp_path / "f").write_text('[[gpu]]\nmemory = "1G"\n\n[[gpu]]\nmemory = "1"\n')
    with pytest.raises(Refusal, match="line 5: memory"):
        simulated.resolve(str(tmp_path / "f"))


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("\n\n\nlimits = 2", "must be a table"),
        ('[limits]\nmax_time = "1d"\n[limits.user.ada]\nmax_time = 7', "no unit"),
        ('[limits.user.ada]\nmax_time = "1d"\n[limits]\nmax_tim = "1d"', "unknown key"),
        ("[idle]\n\n[share]\nmemory = 150", "percentage"),
        ('[resources]\n\n\n"--cpus" = 1', "no name"),
        ("[suspend]\n\n\nram = 50", "a percentage or a size"),
        ('[suspend]\n\n\nram = "150%"', "percentage"),
        ("[suspend]\n\n\njobs = true", "not one of its values"),
        ('[idle]\n\n\npoll = "1s"', "unknown key"),
    ],
)
def test_a_mistake_in_a_table(tmp_path, text, words):
    (tmp_path / "f").write_text(text)
    with pytest.raises(Refusal, match=f"line 4: .*{words}"):
        settings.load(tmp_path / "f")


@pytest.mark.parametrize("written", ['"96h"', '"4d"', "96", '"96"', "96.0", '"96 GPU-hours"', '"96 gpu hours"'])
def test_reserve_is_in_gpu_hours(tmp_path, written):
    (file := tmp_path / "gpud.toml").write_text(f"[limits]\nreserve = {written}\n")
    assert settings.load(file).limits.reserve == 96 * 3600


def test_the_ram_for_suspended_jobs_is_a_size_or_a_part_of_the_machines(tmp_path):
    def read(written):
        (file := tmp_path / "gpud.toml").write_text(f'[suspend]\nram = "{written}"\n')
        return settings.load(file).policy

    assert read("200 M").suspend.ram == 200 * MIB
    assert read("25 %").suspend.ram == read("0").capacity["--ram"] // 4
