"""cloudpickle, with each function's file name and source kept. Tracebacks and `inspect.getsource` need them."""

import io
import linecache
import marshal
import os
import pickle
from types import CodeType
from typing import Any

import cloudpickle


class _Pickler(cloudpickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.file_names: set[str] = set()

    def reducer_override(self, value: Any) -> Any:
        if not isinstance(value, CodeType):
            return super().reducer_override(value)
        # cloudpickle would leave out the file's name. The job has the same Python, so `marshal` will do.
        self.file_names.add(value.co_filename)
        return marshal.loads, (marshal.dumps(value),)


def with_sources(value: Any) -> bytes:
    """Two pickles: entries for `linecache` of the sources that are no files, as a notebook's cells, and the value."""
    file = io.BytesIO()
    pickler = _Pickler(file)
    pickler.dump(value)
    cells = {name: linecache.getlines(name) for name in pickler.file_names if not os.path.exists(name)}
    return pickle.dumps({name: (0, None, lines, name) for name, lines in cells.items()}) + file.getvalue()
