"""What --help shows."""

import re
import shlex

import pytest
from typer.testing import CliRunner

from gpuctl.cli import app
from gpuctl.cli.verbs import layout
from gpuctl.cli.words import scanning

VERBS = [*app.VERBS, "kernel install"]


def help_of(verb):
    return CliRunner().invoke(app.app, [*verb.split(), "--help"], prog_name="gpuctl").output


@pytest.mark.parametrize("verb", VERBS)
def test_a_verb_has_examples_that_it_accepts(verb):
    examples = re.findall(rf"^  (?:\w+=\$\()?gpuctl {verb} ([^)\n]*)", help_of(verb), re.MULTILINE)
    assert examples
    for example in examples:
        # The command keeps the help option of its first context, and later tests get the same command.
        scanning.typer_command(verb).make_context(verb, shlex.split(example), **app.app.info.context_settings)


@pytest.mark.parametrize("verb", VERBS)
def test_each_option_is_listed_once_and_no_python_shows(verb):
    text = help_of(verb)
    sections = re.split(r"\n\n\w.*:\n", text, maxsplit=1)[1]
    listed = re.findall(r"^  ((?:-[\w-]+,? ?)+)", sections, re.MULTILINE)
    flags = [flag for row in listed for flag in re.findall(r"-[\w-]+", row)]
    assert sorted(flags) == sorted([*scanning.flags_of(verb), "-h", "--help"])
    assert not re.search(r"<\w+(\[\w+\])?>|\[\[", text)


def test_few_options_and_verbs_are_under_no_heading():
    for verb in VERBS:
        assert help_of(verb).partition("Other options:")[2].count("\n  -") <= 3, verb
    assert {*app.VERBS, "kernel"} - {*" ".join(layout.VERB_GROUPS.values()).split()} == {"help"}
    assert "..." not in help_of("").partition("\n")[2]
