"""Settings that are valid TOML, but stand in the wrong place or name nobody."""

import grp
import pwd
from pathlib import Path

import pytest

from gpuctl.protocol.wire import Refusal
from gpud import settings
from gpud.devices import simulated
from gpud.tools import check, settings_review

PACKAGED = (Path(__file__).parents[1] / "packaging/gpud.toml").read_text()
APPENDED_AT = f"line {len(PACKAGED.splitlines()) + 1}"
ONLY_A_GROUP = min({group.gr_name for group in grp.getgrall()} - {user.pw_name for user in pwd.getpwall()})


def findings(tmp_path, appended):
    (tmp_path / "f").write_text(PACKAGED + appended)
    return list(check.findings(tmp_path / "f", tmp_path / "no-socket", only_settings=True))


@pytest.mark.parametrize(
    ("line", "level", "home"),
    [
        ("gpus_per_user = 2", "FAULT", "under [limits]"),
        ("tenants = 2", "FAULT", "under [share]"),
        ("cpus = 60", "FAULT", "at the top"),
        ("gpu-per-user = 2", "note", "under [limits]"),
    ],
)
def test_an_appended_number_is_named_and_the_daemon_still_starts(tmp_path, line, level, home):
    (finding,) = findings(tmp_path, line)
    assert (finding.level, APPENDED_AT in finding.text) == (level, True)
    assert f"belongs {home}" in finding.hint
    assert list(settings.load(tmp_path / "f").resources) == [line.split()[0]]


@pytest.mark.parametrize(
    ("lines", "hint"),
    [
        ('enforce = "lock"', "belongs at the top"),
        ('max_time = "7d"', "belongs under [limits]"),
        ('ignore_processes = ["x"]', "belongs at the top"),
        ("[limits]", "has that table or key already"),
        ('[limits.user.root]\nreclaim = "1h"', "belongs under [idle]"),
        ("[limits.user]\ngpus_per_user = 1", "[limits.user.NAME]"),
        ("[limits.user.ada.king]\ngpus_per_user = 1", '[limits.user."ada.king"]'),
    ],
)
def test_a_refused_line_is_told_where_it_belongs(tmp_path, lines, hint):
    (finding,) = findings(tmp_path, lines)
    assert finding.level == "FAULT"
    assert hint in finding.hint


@pytest.mark.parametrize(
    ("table", "hint"),
    [
        ("user.rooot", "did you mean 'root'?"),
        ("user.0", "as the system does: root"),
        ("group.rooot", "did you mean 'root'?"),
        ("group.zzzzqq", "getent group"),
        (f"user.{ONLY_A_GROUP}", f"belong under [limits.group.{ONLY_A_GROUP}]"),
    ],
)
def test_limits_for_nobody_are_named(tmp_path, table, hint):
    (finding,) = findings(tmp_path, f"[limits.{table}]\ngpus_per_user = 2")
    assert finding.level == "note"
    assert f"{APPENDED_AT}: there is no " in finding.text
    assert hint in finding.hint


def test_what_is_in_its_place_is_ok(tmp_path):
    lines = "licence = 2\n[limits.user.root]\n[limits.user.64002]\n[limits.group.root]\n[limits.group.64002]"
    assert [finding.level for finding in findings(tmp_path, lines)] == ["ok"]


@pytest.mark.parametrize(
    ("text", "hint"),
    [
        ('[[gpu]]\nlinks = ["0-1 NV4"]', "at the top"),
        ("[[gpu]]\n[[gpu.process]]\npid = 1\nutilization = 5", "under [[gpu]]"),
    ],
)
def test_a_misplaced_key_of_a_simulated_machine(tmp_path, text, hint):
    (tmp_path / "f").write_text(text)
    with pytest.raises(Refusal) as refusal:
        simulated.resolve(str(tmp_path / "f"))
    assert f"belongs {hint}" in refusal.value.hint


def test_a_resource_may_keep_a_name_that_became_a_setting_later(tmp_path):
    (file := tmp_path / "gpud.toml").write_text("[resources]\njobs = 4\nslice = 2\n")
    assert settings_review.doubts(file, settings.load(file)) == []


@pytest.mark.parametrize(
    ("line", "words"), [('ram = "900T"', "more than this machine's"), ('slice = "9h"', "longer than max_wait")]
)
def test_suspend_rules_that_can_hardly_be_meant_get_a_note(tmp_path, line, words):
    (file := tmp_path / "gpud.toml").write_text(f"[suspend]\n{line}\n")
    (doubt,) = settings_review.doubts(file, settings.load(file))
    assert (doubt.level, words in doubt.text, "line 2" in doubt.text) == ("note", True, True)
