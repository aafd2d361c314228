"""Reads what a browser sends, and refuses what is malformed."""

from collections.abc import Iterable
from typing import Any, TypeVar

from aiohttp import web

from gpuctl.client import options
from gpuctl.client.job_request import LAST, JobRef
from gpuctl.protocol.replies import Message
from gpuctl.protocol.units import valid_text
from gpuctl.protocol.wire import Refusal
from gpuctl.web import assignments

T = TypeVar("T")


def number(request: web.Request, name: str) -> int | None:
    return options.whole(request.query[name]) if name in request.query else None


def job_ref(request: web.Request) -> JobRef:
    text = request.match_info["id"]
    refs = options.job_refs(text)
    if len(refs) != 1 or refs[0].job == LAST:
        raise Refusal(f"cannot read {text!r} as a job id", "give one job's number", "usage")
    return refs[0]


def field(fields: Message, name: str, kind: type[T]) -> T:
    """One that is missing is empty."""
    value = fields.get(name, kind())
    if not isinstance(value, kind) or (isinstance(value, str) and not _is_text(value)):
        raise Refusal(f"cannot read the request's {name}", "type it again", "usage")
    return value


def _is_text(text: str) -> bool:
    return "\0" not in text and valid_text(text) == text


async def body(request: web.Request) -> Message:
    try:
        if isinstance(fields := await request.json(), dict):
            return fields
    except (ValueError, LookupError, RecursionError):
        pass
    raise Refusal("cannot read the request: it is not a JSON object", "reload the page", "usage")


def option_values(offered: Iterable[options.Option], fields: Message) -> dict[str, Any]:
    """A form's fields, read as the options of their names. One that may be repeated has a value on each line."""
    by_name = {option.name: option for option in offered}
    if unknown := fields.keys() - by_name.keys():
        raise Refusal(f"cannot use the option {min(unknown)!r} here", "use gpuctl in a terminal", "usage")
    given: Message = {}
    for name, value in fields.items():
        if by_name[name].read is None:
            given[name] = True if value else None
        elif name == "env":
            given[name] = assignments.read(field(fields, name, str)) or None
        elif text := field(fields, name, str).strip():
            lines = [line.strip() for line in text.splitlines() if line.strip()]
            given[name] = lines if by_name[name].many else text
    return options.read_options(tuple(by_name.values()), given)
