"""The arguments and options that several verbs share."""

import inspect
from collections.abc import Callable, Sequence
from typing import Annotated, Any

import typer

from gpuctl.client import options

Json = Annotated[bool, typer.Option("--json", help=options.JSON.help)]
Csv = Annotated[bool, typer.Option("--csv", help="Print CSV.")]
Id = Annotated[str, typer.Argument(metavar="ID")]
Since = Annotated[str | None, typer.Option(metavar="WHEN", help='Such as 2h (ago), yesterday, "mon 09:00" or a date.')]
User = Annotated[str | None, typer.Option(metavar="NAME", help="Only this user's jobs.")]
On = Annotated[str | None, typer.Option("--on", metavar="TARGET", help=options.ON.help)]
# Those that describe a booking.
From = Annotated[
    str | None, typer.Option("--from", metavar="WHEN", help='The start: now, +2h, "thu 09:00" or "2027-01-07 09:00".')
]
Until = Annotated[str | None, typer.Option(metavar="WHEN", help="The end. 17:00 or fri is the first after the start.")]
Length = Annotated[str | None, typer.Option(metavar="TIME", help="How long, in place of --until.")]
BookedGpus = Annotated[str | None, typer.Option("-n", "--gpus", metavar="N", help="How many GPUs to book.")]
BookedIds = Annotated[str | None, typer.Option(metavar="0,2", help="Book these GPUs, by index or UUID.")]
BookedType = Annotated[str | None, typer.Option(metavar="TEXT", help="Book only models that contain TEXT.")]
BookedReason = Annotated[str | None, typer.Option(metavar="TEXT", help="What the booking is for. Everyone sees it.")]


def _parameter(option: options.Option) -> inspect.Parameter:
    kind: Any = bool
    default = typer.Option(False, *option.flags, help=option.help)
    if option.read is not None:
        kind = list[str] | None if option.many else str | None
        default = typer.Option(None, *option.flags, metavar=option.metavar, help=option.help)
    return inspect.Parameter(option.name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=kind)


def with_options(table: Sequence[options.Option]) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Give a verb these options too. It gets their texts, as the short parser finds them, in its argument `given`."""

    def decorate(verb: Callable[..., None]) -> Callable[..., None]:
        def command(**arguments: Any) -> None:
            texts = {option.name: arguments.pop(option.name) for option in table}
            verb(given={name: text for name, text in texts.items() if text not in (None, False, [])}, **arguments)

        own = [each for each in inspect.signature(verb).parameters.values() if each.name != "given"]
        parameters = [*own, *map(_parameter, table)]
        command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        command.__annotations__ = {each.name: each.annotation for each in parameters}
        command.__doc__ = verb.__doc__
        return command

    return decorate
