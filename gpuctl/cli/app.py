"""gpuctl as typer sees it: help, completion, words for mistakes, and the verbs that have no short path."""

from collections.abc import Callable
from typing import Annotated

import typer

from gpuctl.cli.verbs import changing, helping, jobs, kernel, layout, machine, records, starting
from gpuctl.client import options
from gpuctl.protocol.wire import RELEASE

app = typer.Typer(
    cls=layout.Verbs,
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"gpuctl {RELEASE}")
        raise typer.Exit


@app.callback()
def _gpuctl(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Use this machine's GPUs, taking turns with others.

    \b
    gpuctl run -n 1 -- python train.py    wait for a GPU, and run on it
    gpuctl submit -- python train.py      queue it, and walk away
    gpuctl ls                             see the GPUs and the queue
    """


# In the order of the man page.
VERBS: dict[str, Callable[..., None]] = {
    "run": starting.run,
    "shell": starting.shell,
    "submit": starting.submit,
    "request": starting.request,
    "release": starting.release,
    "ls": starting.ls,
    "exec": starting.exec_,
    "adopt": starting.adopt,
    "show": jobs.show,
    "cancel": jobs.cancel,
    "suspend": jobs.suspend,
    "resume": jobs.resume,
    "logs": jobs.logs,
    "attach": jobs.attach,
    "wait": jobs.wait,
    "update": changing.update,
    "retry": changing.retry,
    "history": records.history_,
    "report": records.report,
    "events": records.events,
    "reserve": machine.reserve,
    "limits": machine.limits,
    "drain": machine.drain,
    "web": machine.web,
    "metrics": machine.metrics,
    "help": helping.help_,
}
_TAKE_COMMAND = (*options.TAKE_COMMAND, "exec")  # their options end at the command's first word

for _name, _verb in VERBS.items():
    _settings = {"allow_interspersed_args": _name not in _TAKE_COMMAND}
    app.command(_name, cls=layout.Verb, context_settings=_settings)(_verb)
app.add_typer(kernel.app, name="kernel")
