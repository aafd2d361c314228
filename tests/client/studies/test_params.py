"""What --param and --params read, and how a value is filled in."""

import itertools
import subprocess

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpuctl.client.batch import filling, params
from gpuctl.protocol import grids, templates
from gpuctl.protocol.wire import Refusal

CLEAN = "lr,model\n0.1,résnet\n3e-4,big one\n"


def rows(axis):
    return [[cell.decode() for cell in axis.row(number)] for number in range(axis.size)]


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ("1e-3,3e-4", ["1e-3", "3e-4"]),
        ("0-2", ["0", "1", "2"]),
        ("0-4:2, 10", ["0", "2", "4", "10"]),
        ("09-11", ["09", "10", "11"]),
        ("-1,2026-12-01,a=b", ["-1", "2026-12-01", "a=b"]),
        ("[1,2],(3,[4,5])", ["[1,2]", "(3,[4,5])"]),
        (r"a\,b,0\-4,\d", ["a,b", "0-4", r"\d"]),
    ],
)
def test_the_values_of_an_option(text, values):
    assert rows(params.from_option(f"x={text}")) == [[value] for value in values]


@pytest.mark.parametrize(
    ("text", "why"),
    [
        ("x", "no ="),
        ("x=", "empty"),
        ("x=1,", "empty"),
        ("x=4-0", "counts up"),
        ("x=[1,2", "lacks a ]"),
        ("x=0-9999999,1", "1M"),
    ],
)
def test_a_bad_option(text, why):
    with pytest.raises(Refusal) as refusal:
        params.from_option(text)
    assert why in refusal.value.explain("")


@pytest.mark.parametrize("names", [["lr", "lr"], ["lr", "LR"], ["a.b", "a_b"], [""], ["a}"]])
def test_bad_names(names):
    with pytest.raises(Refusal, match="parameter"):
        grids.check([params.from_option(f"{name}=1") for name in names])


def test_tasks_are_numbered_as_nested_loops_would():
    axes = [params.from_file("f", CLEAN.encode(), print), params.from_option("a=1-3"), params.from_option("b=x,y")]
    found = [[value.decode() for value in grids.values(axes, task).values()] for task in range(grids.size(axes))]
    assert found == [[*row, a, b] for row, a, b in itertools.product(rows(axes[0]), "123", "xy")]


@pytest.mark.parametrize(
    "saved",
    [
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r").rstrip(),
        CLEAN.replace(",", ";"),
        "sep=;\n" + CLEAN.replace(",", ";"),
        CLEAN.replace(",", "\t"),
        "\n" + CLEAN.replace(",", " , ").replace("\n", " \n\n"),
        CLEAN.replace("\n", ",,\n") + ",,,\n",
        '"lr","model"\n"0.1", "résnet"\n3e-4,"big one"\n',
    ],
)
def test_a_file_as_people_save_it(saved):
    notes = []
    axis = params.from_file("f", saved.encode(), notes.append)
    assert (axis.names, rows(axis), notes) == (("lr", "model"), [["0.1", "résnet"], ["3e-4", "big one"]], [])


@pytest.mark.parametrize(
    ("saved", "why"),
    [
        (CLEAN.encode("cp1252"), "line 2: it is not UTF-8"),
        (b"", "no row of values"),
        (b"0.1,a\n0.2,b\n", "line 1: 0.1 is a value"),
        (b",lr\n0,0.1\n", "column 1 has no name"),
        (b"lr,m\n0.1\n", "line 2: the first row has 2 cells, and this has 1"),
        (b"lr\n0,1\n", "line 2: the first row has 1 cells"),
        (b'lr,m\n0.1,"a\n0.2,b\n', "line 2: it is not CSV"),
        (b"lr;m\n0,1;a\n", "decimal comma"),
        (CLEAN.encode() * 2, "line 4: it repeats the first row"),
        (b"lr\n# 0.1\n", "comment"),
    ],
)
def test_a_file_that_is_unclear(saved, why):
    with pytest.raises(Refusal, match=why):
        params.from_file("f", saved, print)


@settings(max_examples=40)
@given(st.text(st.sampled_from("a \t'\"\\$`(){}#*;&|!=\n~"), max_size=6).map(str.encode))
def test_a_shell_gets_a_value_as_one_word(value):
    text = b"""# it's a comment about {v}\nprintf '[%s]' {v} x{v} "{v}" '{v}' \\'{v} "$(printf %s. {v})\""""
    argv = filling.fill_command([b"env", b"-i", b"/bin/sh", b"-ec", text], {b"v": value})
    forms = (b"%s", b"x%s", b"%s", b"%s", b"'%s", b"%s.")
    assert subprocess.check_output(argv) == b"".join(b"[" + form % value + b"]" for form in forms)


@given(*[st.lists(st.sampled_from([b".", b"/", b"a", b"\n", b"{b}", b"x" * 99]), max_size=4).map(b"".join)] * 2)
def test_no_value_leads_a_log_to_another_folder(a, b):
    parts = templates.fill_path(b"/runs/{a}{b}/.{a}/{b}", {b"a": a, b"b": b}).split(b"/")
    assert len(parts) == 5
    assert all(part.strip(b".") and len(part) <= 255 for part in parts[1:])
