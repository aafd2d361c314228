"""Where a shape has to be written out again, it agrees with its one description."""

import inspect
import re
from dataclasses import fields
from pathlib import Path
from typing import get_type_hints

import pytest

import gpuctl
from gpuctl import keywords
from gpuctl.client import options
from gpuctl.client.job_request import JobRequest
from gpuctl.protocol import replies

JSON_DOC = (Path(__file__).parents[2] / "docs/json.md").read_text()
OPTION_NAMES = {verb: {option.name for option in table} for verb, table in options.OPTIONS.items()}


@pytest.mark.parametrize(("result", "reply"), [(gpuctl.JobInfo, replies.Job), (gpuctl.GpuInfo, replies.Gpu)])
def test_the_apis_results_have_only_fields_of_the_replies(result, reply):
    theirs = get_type_hints(reply)
    for field in fields(result):
        is_plain_dict = "dict" in str(field.type)  # the API does not publish the inner types
        assert is_plain_dict or field.type in (theirs[field.name], theirs[field.name] | None), field.name
        assert field.name in reply.__required_keys__ or field.default is None


@pytest.mark.parametrize("heading", ["JOB", "GPU", "SUSPENSION", "EVENT", "RESERVATION", "LIMITS"])
def test_the_manual_lists_the_fields(heading):
    reply = getattr(replies, heading.title())
    section = JSON_DOC.partition(f"\n## {heading}\n")[2].partition("\n## ")[0]
    first_cells = " ".join(re.findall(r"^\| (`.*?) \|", section, re.MULTILINE))
    described_elsewhere = {"access", "mentions", "target", "nodes"}
    assert set(re.findall(r"`(\w+)`", first_cells)) == get_type_hints(reply).keys() - described_elsewhere


def test_a_daemon_sends_what_the_types_say(gpud):
    def ask(verb, **fields):
        return gpud.call(verb, **fields)["ok"]

    sweep = gpud.start(1).submit("--array", "0-1", "true")
    gpud.ok("wait", sweep)
    listing, job = ask("ls"), ask("show", job=sweep, task=0)["job"]
    for reply, sent in (
        (replies.Listing, listing),
        (replies.Gpu, listing["gpus"][0]),
        (replies.Job, job),
        (replies.Demand, job["demand"]),
        (replies.Stint, job["stints"][0]),
        (replies.Event, job["events"][0]),
        (replies.Tasks, ask("show", job=sweep)["job"]["tasks"]),
        (replies.Stats, ask("stats")),
        (replies.Cancelled, ask("cancel", job=sweep)),
    ):
        assert reply.__required_keys__ <= sent.keys() <= get_type_hints(reply).keys(), reply


def test_a_job_request_has_every_option():
    assert JobRequest.__annotations__.keys() == OPTION_NAMES["submit"] | OPTION_NAMES["request"]


def test_every_keyword_of_the_api_is_an_option():
    assert inspect.signature(gpuctl.submit).parameters.keys() - {"argv"} <= OPTION_NAMES["submit"]
    assert inspect.signature(gpuctl.lease).parameters.keys() <= OPTION_NAMES["request"]


@pytest.mark.parametrize(
    ("name", "value", "text"),
    [
        ("gpus", 2, "2"),
        ("gpus", (2, 8), "2-8"),
        ("gpu_ids", [0, "GPU-ab"], "0,GPU-ab"),
        ("gpu_ids", 0, "0"),
        ("gpu_mem", 3 << 29, "1.5G"),
        ("res", {"a": 2}, "a=2"),
        ("priority", -3, "-3"),
        ("time", 90, "1.5m"),
        ("name", 7, "7"),
        ("output", Path("a b"), "a b"),
        ("array", range(1, 10, 2), "1-9:2"),
        ("array", [4, 1], "1,4"),
        ("env", {"A": 1}, "A=1"),
    ],
)
def test_a_keyword_means_what_its_text_does(name, value, text):
    assert keywords.read("submit", {name: value}) == keywords.read("submit", {name: text}) != {}
