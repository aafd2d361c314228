"""The verbs that give a process GPUs, and `release` and `ls`."""

from typing import Annotated, Any

import typer

from gpuctl import terminal
from gpuctl.cli import ids as job_ids
from gpuctl.cli.dispatch import dispatch
from gpuctl.cli.verbs.parameters import Id, On, with_options
from gpuctl.client import linux, options
from gpuctl.client.daemons import LocalBackend
from gpuctl.runner import joining

Command = Annotated[list[str] | None, typer.Argument(metavar="[--] CMD...")]


@with_options(options.OPTIONS["run"])
def run(given: dict[str, Any], words: Command = None) -> None:
    """Wait for GPUs, run CMD on them here, and give them back.

    Options end at CMD's first word. The exit status is CMD's own, or else 2 for bad usage, 75 when --max-wait
    runs out, 124 at the time limit, 125 when gpud refuses or is missing, and 126 or 127 as in a shell.

    \b
    gpuctl run -n 2 --time 8h -- torchrun --nproc-per-node 2 train.py
    """
    dispatch("run", given, words or [])


@with_options(options.OPTIONS["shell"])
def shell(given: dict[str, Any]) -> None:
    """Wait for GPUs, and start your shell on them.

    If the shell leaves background processes, the lease lasts until they end.

    \b
    gpuctl shell --time 2h
    """
    dispatch("shell", given, [])


@with_options(options.OPTIONS["submit"])
def submit(
    given: dict[str, Any], words: Annotated[list[str] | None, typer.Argument(metavar="[--] [CMD]...")] = None
) -> None:
    """Queue CMD to run without a terminal, and print its id.

    It runs as if typed here: with this folder, environment, umask and limits. In a sweep, made by --param, --params,
    --array or --file, {task} in CMD and in -o becomes the task's number, and task 3 of sweep 12 has the id 12.3.

    \b
    gpuctl submit --name big --notify end -- python train.py
    gpuctl submit --snapshot --param lr=1e-3,3e-4 -- python train.py --lr {lr}
    """
    dispatch("submit", given, words or [])


@with_options(options.OPTIONS["request"])
def request(given: dict[str, Any]) -> None:
    """Wait for GPUs, and print their numbers for a script.

    The calling script holds them until it ends or runs `gpuctl release`:

    \b
    GPUS=$(gpuctl request -n 2) || exit
    CUDA_DEVICE_ORDER=PCI_BUS_ID CUDA_VISIBLE_DEVICES=$GPUS python train.py
    """
    dispatch("request", given, [])


@with_options(options.OPTIONS["release"])
def release(
    given: dict[str, Any], words: Annotated[list[str] | None, typer.Argument(metavar="[GPU[,GPU]...]")] = None
) -> None:
    """Give back GPUs that the calling script holds.

    With no GPU named, it gives back the script's one lease.

    \b
    gpuctl release $GPUS
    """
    dispatch("release", given, words or [])


@with_options(options.OPTIONS["ls"])
def ls(given: dict[str, Any]) -> None:
    """List the GPUs, who is on them, and the queue.

    \b
    gpuctl ls --mine --watch
    """
    dispatch("ls", given, [])


def exec_(
    id: Id,
    words: Annotated[list[str] | None, typer.Argument(metavar="[--] [CMD]...")] = None,
    on: On = None,
) -> None:
    """Run CMD, or your shell, inside a running job of yours, with its GPUs. It is ended when the job is.

    \b
    gpuctl exec 12 nvidia-smi
    """
    words, ref = words or [], job_ids.one_ref(id, on)
    if words[:1] == ["--"]:
        words = words[1:]
    if ref.target:
        from gpuctl.cli.remote import ssh_run

        ssh_run.visit("exec", ref, words)
    joining.run(ref, words, linux.original_environment())


def adopt(pid: Annotated[str, typer.Argument(metavar="PID")], on: On = None) -> None:
    """Put a process of yours that is already on a GPU under a lease, and print the job's id.

    The lease ends with the process. gpud never signals it.

    \b
    gpuctl adopt 5120
    """
    options.refuse_elsewhere("adopt", on)
    terminal.emit(f"{LocalBackend().adopt(options.whole(pid))['job']}\n")
