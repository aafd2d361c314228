"""The file that keeps the GPUs' past readings through a restart. docs/state.md has its format."""

import struct
import zlib
from array import array
from dataclasses import dataclass
from typing import Any

from gpud.store import frames
from gpud.store.folder import Folder


class Unreadable(Exception):
    pass


@dataclass(frozen=True)
class Series:
    """One figure of one GPU, in slots of `step` seconds."""

    uuid: str
    name: str
    step: int
    newest: int  # the number of the newest slot
    count: int  # the readings in that slot
    values: "array[float]"


def write(folder: Folder, all_series: list[Series]) -> None:
    marker = frames.new_marker()
    folder.replace(folder.trends, frames.header(marker) + frames.frame(marker, 0, list(map(_packed, all_series))))


def read(folder: Folder) -> list[Series]:
    """Empty if there is no file."""
    try:
        data = folder.read(folder.trends)
        if data is None:
            return []
        (frame,) = frames.scan(data)
        if isinstance(frame, frames.Gap):
            raise Unreadable("it is damaged")
        return list(map(_unpacked, frame.body))
    except OSError as error:
        raise Unreadable(error.strerror) from None
    except frames.NewerFormat as error:
        raise Unreadable(str(error)) from None
    except (TypeError, ValueError, struct.error, zlib.error):
        raise Unreadable("it is damaged") from None


def _packed(series: Series) -> list[object]:
    values = zlib.compress(struct.pack(f">{len(series.values)}f", *series.values))
    return [series.uuid, series.name, series.step, series.newest, series.count, values]


def _unpacked(items: Any) -> Series:
    uuid, name, step, newest, count, compressed = items
    if list(map(type, items)) != [str, str, int, int, int, bytes] or step <= 0 or count < 0:
        raise ValueError
    data = zlib.decompress(compressed)
    return Series(uuid, name, step, newest, count, array("f", struct.unpack(f">{len(data) // 4}f", data)))
