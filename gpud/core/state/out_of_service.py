"""Which GPUs are out of service, and why. It is part of the state, and of its snapshot."""

from dataclasses import dataclass, field

from gpud.core.state.model import Gpu
from gpud.core.state.records import Booted, Drained, Faulted, Identified, Restored


def drain_reason(record: Drained) -> str:
    return f"by {record.user}" + (f": {record.reason}" if record.reason else "")


@dataclass
class OutOfService:
    faults: dict[str, str] = field(default_factory=dict)  # reasons by UUID, as are the drains
    drains: dict[str, str] = field(default_factory=dict)
    machine_drain: str | None = None
    exempt: tuple[str, ...] = ()  # from the drain of the machine
    let_go: bool = False  # NVML stays closed, so that an admin can reset the GPUs

    def drain_of(self, gpu: Gpu) -> str | None:
        """A MIG slice is drained with its GPU."""
        whole = gpu.parent or gpu.uuid
        machine = None if whole in self.exempt else self.machine_drain
        return self.drains.get(gpu.uuid) or self.drains.get(whole) or machine

    def apply(self, record: Booted | Faulted | Drained | Restored | Identified) -> None:
        match record:
            case Booted():
                self.faults, self.let_go = {}, False
            case Faulted():
                self.faults[record.uuid] = record.reason
            case Drained():
                self.drains |= dict.fromkeys(record.uuids, drain_reason(record))
                if not record.uuids:
                    self.machine_drain, self.exempt, self.let_go = drain_reason(record), (), True
            case Restored():
                for uuid in record.uuids:
                    self.drains.pop(uuid, None)
                    self.faults.pop(uuid, None)
                if record.machine:
                    self.machine_drain = None
                self.exempt = tuple(sorted({*self.exempt, *record.uuids})) if self.machine_drain else ()
                self.let_go = False
            case Identified():
                if record.made_up in self.drains:
                    self.drains[record.uuid] = self.drains.pop(record.made_up)
                if record.made_up in self.exempt:
                    self.exempt = tuple(sorted({*self.exempt, record.uuid} - {record.made_up}))
