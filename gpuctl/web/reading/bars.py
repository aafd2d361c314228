"""The bars of the timeline. Jobs that are too short to see are put together, and still drawn to scale."""

from collections import Counter
from dataclasses import dataclass, field
from itertools import groupby


@dataclass(frozen=True)
class Bar:
    """A job's time on one GPU."""

    begun: float
    ended: float
    gpu: int
    user: str
    job: str
    what: str
    use: float | None = None
    is_running: bool = False
    time_left: float | None = None  # of one that runs, until its limit


@dataclass(frozen=True)
class Sliver:
    """As long as one user's short jobs in one column of the picture took together."""

    begun: float
    ended: float
    user: str


@dataclass
class Cluster:
    """Short jobs that follow each other closely on one GPU."""

    gpu: int
    bars: list[Bar] = field(default_factory=list)
    ended: float = 0

    def slivers(self, column: float) -> list[Sliver]:
        """Within a column they lie side by side. Sharers are narrowed, so that they stay in the time that they took."""
        found = []
        for _, in_column in groupby(self.bars, key=lambda bar: bar.begun // column):
            bars, held = list(in_column), dict[str, float]()
            for bar in bars:
                held[bar.user] = held.get(bar.user, 0) + bar.ended - bar.begun
            at, room = bars[0].begun, max(bar.ended for bar in bars) - bars[0].begun
            scale = min(1, room / (sum(held.values()) or 1))
            for user, seconds in held.items():
                found.append(Sliver(at, at + scale * seconds, user))
                at = found[-1].ended
        return found

    def jobs_by_user(self) -> Counter[str]:
        return Counter(bar.user for bar in self.bars)


def sort_out(bars: list[Bar], column: float) -> tuple[list[Bar], list[Cluster]]:
    """The bars that run or fill a column of `column` seconds, and clusters of the others."""
    wide: list[Bar] = []
    clusters: list[Cluster] = []
    growing: dict[int, Cluster] = {}  # by GPU
    for bar in sorted(bars, key=lambda bar: bar.begun):
        if bar.is_running or bar.ended - bar.begun >= column:
            wide.append(bar)
            growing.pop(bar.gpu, None)
            continue
        if bar.gpu not in growing or bar.begun - growing[bar.gpu].ended >= column:
            growing[bar.gpu] = Cluster(bar.gpu)
            clusters.append(growing[bar.gpu])
        cluster = growing[bar.gpu]
        cluster.bars.append(bar)
        cluster.ended = max(cluster.ended, bar.ended)
    return wide, clusters
