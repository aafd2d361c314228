"""The kernel's controller for device memory, from Linux 6.14.

Where the driver keeps its limits there, a cgroup can have one only if each ancestor hands the controller down.
gpud does that in its own cgroups, and leaves those above them to their owners. Only the driver writes `dmem.*`.
"""

from contextlib import suppress
from pathlib import Path


def _has_controller(folder: Path) -> bool:
    try:
        return "dmem" in (folder / "cgroup.controllers").read_text().split()
    except OSError:
        return False


def hand_down(base: Path, folder: Path) -> None:
    """Turn it on for `folder`, from gpud's own cgroup `base` downwards."""
    for ancestor in reversed(folder.parents):
        if ancestor.is_relative_to(base) and _has_controller(ancestor):
            with suppress(OSError):
                (ancestor / "cgroup.subtree_control").write_text("+dmem")


def withheld_by(folder: Path) -> Path | None:
    """The nearest ancestor that has the controller, if `folder` does not."""
    if _has_controller(folder):
        return None
    return next(filter(_has_controller, folder.parents), None)
