"""`gpud replay`."""

import json

import pytest

from gpuctl.protocol.wire import Refusal
from gpud.tools import workload
from tests.support.harness import GPUD, assert_refused

CLEAN = "submit,user,gpus,duration,limit\n10,zoë,2,50,\n0,ada,1,3600.5,7200\n20,bob,1,9000,100\n"


def replay(gpud, text, *options):
    (gpud.folder / "w.csv").write_text(text)
    return gpud.run([GPUD, "replay", "w.csv", "--gpus", "2", *options])


def test_each_row_gets_its_start_and_gpus_in_the_files_order(gpud):
    jobs = json.loads(replay(gpud, CLEAN, "--json").stdout)["jobs"]
    for job in jobs:
        assert job.pop("stints") == [{"begun": job["start"], "ended": job["end"], "gpus": job["gpus"]}]
    assert jobs == [
        {"start": 3600.5, "end": 3650.5, "gpus": [0, 1]},
        {"start": 0, "end": 3600.5, "gpus": [0]},
        {"start": 20, "end": 120, "gpus": [1]},
    ]
    assert replay(gpud, CLEAN).stdout.splitlines()[-1].split() == ["(all)", "3", "1.1", "19m56s", "0s", "59m50s"]


def test_settings_are_tried_and_a_row_that_cannot_run_is_named(gpud):
    gpud.configure(overtake="0")
    result = replay(gpud, CLEAN.replace(",100", ","), "--json", "--config", gpud.config)
    assert json.loads(result.stdout)["jobs"][2]["start"] == 3650.5
    assert_refused(replay(gpud, CLEAN + "0,ada,3,1,\n"), 2, "line 5", "has 2")


@pytest.mark.parametrize(
    "data",
    [
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.replace(",", "\t").encode("utf-16"),
        ("sep=;\nOur jobs;;\n\n" + CLEAN.replace(",", ";").replace(".", ",") + ";;;;\n").encode("cp1252"),
        CLEAN.replace("submit,user", ' Submit ,"USER"')
        .replace("7200", "02:00:00")
        .replace("2,50,", "2.0,5e1,NA")
        .encode(),
        "".join(f"{n},{line},\n" for n, line in enumerate(CLEAN.splitlines())).encode(),
    ],
)
def test_as_spreadsheets_save_it(tmp_path, data):
    (tmp_path / "w").write_bytes(data)
    rows = [(row.submit, row.user, row.gpus, row.duration, row.limit) for row in workload.read(tmp_path / "w")]
    assert rows == [(10, "zoë", 2, 50, None), (0, "ada", 1, 3600.5, 7200), (20, "bob", 1, 9000, 100)]


@pytest.mark.parametrize(
    ("row", "words"),
    [
        ('0,a,1,"3,600",', "thousands"),
        ("0,a,1.5,1,", "whole"),
        ("0,a,1,,", "no duration"),
        ("-1,a,1,1,", "number"),
        ("#VALUE!,a,1,1,", "number"),
        ("0,a,1,3,600,5", "more cells"),
    ],
)
def test_a_doubtful_row_is_refused_with_its_line(tmp_path, row, words):
    (tmp_path / "w").write_text(CLEAN + row)
    with pytest.raises(Refusal, match=f"line 5: .*{words}"):
        workload.read(tmp_path / "w")
