"""Writes the man pages into a folder, from the commands' own help and the commented settings file."""

import inspect
import sys
from pathlib import Path

from typer.main import get_command

from gpuctl import __version__
from gpuctl.cli.app import app as gpuctl
from gpud.tools.commands import app as gpud


def escape(text):
    lines = text.replace("\\", "\\e").replace("-", "\\-").replace("'", "\\(aq").replace("`", "\\(ga").splitlines()
    return "\n".join("\\&" + line if line.startswith(".") else line for line in lines)


def paragraphs(text):
    for paragraph in inspect.cleandoc(text).split("\n\n"):
        # A paragraph that begins with \b keeps its line breaks.
        kept = paragraph.startswith("\b")
        yield ".PP\n" + (f".nf\n{escape(paragraph[2:])}\n.fi" if kept else escape(paragraph))


def verbs(group):
    """Each command by its whole name, such as "kernel install"."""
    for name, command in group.commands.items():
        if hasattr(command, "commands"):
            yield from ((f"{name} {inner_name}", inner) for inner_name, inner in verbs(command))
        else:
            yield name, command


def commands(program, app):
    group = get_command(app)
    yield f".SH SYNOPSIS\n.B {program}\nCOMMAND [OPTION]...\n.SH DESCRIPTION"
    yield from paragraphs(group.help)
    yield ".SH COMMANDS"
    for name, command in verbs(group):
        options = [parameter for parameter in command.params if parameter.opts[0].startswith("-")]
        words = [parameter.metavar for parameter in command.params if parameter not in options]
        if options:
            words.insert(0, "[OPTION]...")
        yield ".SS " + escape(" ".join([program, name, *words]))
        yield from paragraphs(command.help)
        for option in options:
            yield f".TP\n\\fB{escape(', '.join(option.opts))}\\fR {escape(option.metavar or '')}".rstrip()
            yield escape(option.help)


def write(folder, name, section, summary, body):
    others = [page for page in ("gpuctl (1)", "gpud (8)", "gpud.toml (5)") if not page.startswith(f"{name} ")]
    lines = [
        f'.TH {name.upper()} {section} "" "gpud {__version__}"\n.ad l\n.SH NAME\n{name} \\- {summary}',
        *body,
        ".SH SEE ALSO\n" + ",\n".join(f".BR {page}" for page in others),
        ".PP\nThe manual is in /usr/share/doc/gpud.",
    ]
    (folder / f"{name}.{section}").write_text("\n".join(lines) + "\n")


def settings():
    yield ".SH SYNOPSIS\n/etc/gpud/gpud.toml\n.SH DESCRIPTION"
    for block in Path(__file__).with_name("gpud.toml").read_text().strip().split("\n\n"):
        yield ".PP"
        for line in block.splitlines():
            if line.startswith("# "):
                yield escape(line[2:].strip()) + "\n.br"
            else:
                yield f"\\fB{escape(line.removeprefix('#'))}\\fR\n.br"


if __name__ == "__main__":
    out = Path(sys.argv[1])
    out.mkdir(parents=True, exist_ok=True)
    write(out, "gpuctl", 1, "run commands on a shared machine's GPUs", commands("gpuctl", gpuctl))
    write(out, "gpud", 8, "the daemon that leases a shared machine's GPUs", commands("gpud", gpud))
    write(out, "gpud.toml", 5, "the settings of gpud", settings())
