"""Strategies: data that fits a class, and ways to spoil data or bytes."""

import dataclasses
import functools
import types
from typing import Literal, Union, get_args, get_origin, get_type_hints

from hypothesis import strategies as st

_SCALARS = {
    bool: st.booleans(),
    bytes: st.binary(max_size=4),
    float: st.floats(allow_nan=False, allow_infinity=False),
    int: st.integers(-1, 6) | st.integers(-(1 << 40), 1 << 40),  # small ones name jobs that exist
    str: st.sampled_from(["GPU-0", "GPU-1"]) | st.text(max_size=4),
    type(None): st.none(),
}
_EDGES = st.sampled_from([1 << 63, (1 << 64) - 1, -(1 << 63), float("nan"), float("inf"), "run", "queued", [], {}])

anything = st.recursive(
    st.one_of(_EDGES, *_SCALARS.values()),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(_SCALARS[str] | _SCALARS[bytes], inner, max_size=3),
    max_leaves=4,
)


@functools.cache
def fitting(kind):
    """Plain data for a `kind`, with or without the fields that have defaults."""
    origin, arguments = get_origin(kind), get_args(kind)
    if dataclasses.is_dataclass(kind):
        fields = {name: fitting(hint) for name, hint in get_type_hints(kind).items()}
        missing = dataclasses.MISSING
        needed = [field.name for field in dataclasses.fields(kind) if field.default is missing is field.default_factory]
        return st.fixed_dictionaries({name: fields.pop(name) for name in needed}, optional=fields)
    if origin is Literal:
        return st.sampled_from(arguments)
    if origin in (Union, types.UnionType):
        return st.one_of(*map(fitting, arguments))
    if origin in (tuple, list):
        return st.lists(fitting(arguments[0]), max_size=2)
    if origin is dict:
        return st.dictionaries(*map(fitting, arguments), max_size=2)
    return _SCALARS[kind]


def _places(data):
    keys = data if isinstance(data, dict) else range(len(data)) if isinstance(data, list) else ()
    for key in keys:
        yield data, key
        yield from _places(data[key])


def _copy(data):
    if isinstance(data, dict):
        return {key: _copy(item) for key, item in data.items()}
    return list(map(_copy, data)) if isinstance(data, list) else data


@st.composite
def spoilt(draw, data):
    """`data` with one of its parts, at any depth, replaced, removed or given a neighbour."""
    whole = [_copy(data)]
    places = list(_places(whole))
    holder, key = places[draw(st.integers(0, len(places) - 1))]
    how = draw(st.sampled_from(["replace", "alike", "remove", "add"]))
    if how == "remove" and holder is not whole:
        del holder[key]
    elif how == "add" and isinstance(holder, dict):
        holder[draw(_SCALARS[str] | _SCALARS[bytes])] = draw(anything)
    else:
        holder[key] = draw(_SCALARS.get(type(holder[key]), st.just([])) if how == "alike" else anything)
    return whole[0]


@st.composite
def damaged(draw, data):
    """`data` with a few stretches overwritten, zeroed, cut out or repeated, or its end lost."""
    data = bytearray(data)
    for _ in range(draw(st.integers(1, 3))):
        at, size = draw(st.integers(0, len(data))), draw(st.integers(1, 4) | st.integers(1, 600))
        how = draw(st.sampled_from(["overwrite", "overwrite", "zero", "cut out", "repeat", "end"]))
        if how == "overwrite":
            noise = draw(st.binary(min_size=1, max_size=4))
            data[at : at + len(noise)] = noise
        elif how == "end":
            del data[at:]
        else:
            data[at : at + size] = {"zero": bytes(size), "cut out": b"", "repeat": 2 * data[at : at + size]}[how]
    return bytes(data)
