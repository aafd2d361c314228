"""Puts a function of ours in front of one of Python's."""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any


class Wrapped:
    """Calls `handler` with the original function, and then the arguments.

    It is an object and not a function, because a class may keep a built-in function as an attribute, and a plain
    function would become a method there.
    """

    def __init__(self, original: Any, module: str, handler: Callable[..., Any]) -> None:
        self.__wrapped__ = original
        self.__name__ = self.__qualname__ = original.__name__
        self.__module__ = module
        self.__doc__ = original.__doc__
        self._handler = handler

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        return self._handler(self.__wrapped__, *arguments, **keywords)

    def __repr__(self) -> str:
        return repr(self.__wrapped__)

    def __reduce__(self) -> str:
        return str(self.__name__)  # it is pickled by name, so another Python gets its own


def wrap(module: Any, name: str, handler: Callable[..., Any]) -> None:
    """Replace the function, also under the other names that the standard library has given it by now."""
    original = getattr(module, name, None)
    if original is None:
        return  # this Python is too old to have it
    wrapped = Wrapped(original, module.__name__, handler)
    accessor = getattr(sys.modules.get("pathlib"), "_NormalAccessor", None)  # until Python 3.10
    # Until Python 3.8, os.environ keeps putenv as an attribute.
    for holder in (module, sys.modules["builtins"], accessor, os.environ):
        if getattr(holder, name, None) is original:
            setattr(holder, name, wrapped)
    tokenize: Any = sys.modules.get("tokenize")  # tracebacks and `inspect` read source through it
    if getattr(tokenize, "_builtin_open", None) is original:
        tokenize._builtin_open = wrapped
    for functions in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks):
        if original in functions:
            functions.add(wrapped)
