"""`gpuctl kernel`, as typer sees it. `kernel start` is Jupyter's to run, and main.py reads that."""

from typing import Any

import typer

from gpuctl.cli.kernel import installing
from gpuctl.cli.verbs import layout
from gpuctl.cli.verbs.parameters import with_options

app = typer.Typer(
    no_args_is_help=True,
    help="""Run Jupyter's kernels as jobs.

    `jupyter kernelspec list` shows what is installed, and `jupyter kernelspec remove NAME` removes one.""",
)


@app.command("install", cls=layout.Verb)
@with_options(installing.OPTIONS)
def install(given: dict[str, Any]) -> None:
    """Install a Jupyter kernel for the active Python environment, and print its name.

    Each notebook that uses it is a job with this demand. Why a cell waits is shown below it. A kernel with one whole
    GPU is --suspendable where the machine allows that, so it makes way when it is idle.

    \b
    gpuctl kernel install --gpu-mem 20G
    """
    installing.install(given)
