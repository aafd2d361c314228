"""The options of sbatch and srun, up to Slurm 25.05, and a parser that reads them as Slurm does.

Python's getopt would do, but for the options whose value may be left out, and for the need to know each one's line.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from gpuctl.protocol.wire import Refusal

# A letter may come before the name. A name that ends in = takes a value. One that ends in ? may have one joined to it.
_OF_BOTH = """
    A:account= acctg-freq= bb= bbf= b:begin= D:chdir= cluster-constraint= cluster= M:clusters= comment=
    consolidate-segments C:constraint= container= container-id= context= contiguous S:core-spec= cores-per-socket=
    cpu-freq= cpus-per-gpu= c:cpus-per-task= deadline= delay-boot= d:dependency= m:distribution= e:error= x:exclude=
    exclusive? export= extra= B:extra-node-info= gid= gpu-bind= gpu-freq= G:gpus= gpus-per-node= gpus-per-socket=
    gpus-per-task= gres= gres-flags= h:help hint= H:hold i:input= J:job-name= L:licenses= mail-type= mail-user=
    mcs-label= mem= mem-bind= mem-per-cpu= mem-per-gpu= mincpus= network= nice? k:no-kill? F:nodefile= w:nodelist=
    N:nodes= n:ntasks= ntasks-per-core= ntasks-per-gpu= ntasks-per-node= ntasks-per-socket= ntasks-per-tres=
    oom-kill-step? open-mode= o:output= O:overcommit s:oversubscribe p:partition= power= prefer= priority= profile=
    propagate? q:qos= Q:quiet reboot reservation= resv-ports? segment= signal= sockets-per-node= spread-job
    spread-segments stepmgr switches= tasks-per-node= test-only thread-spec= threads-per-core= t:time= time-min= tmp=
    tres-bind= tres-per-task= uid= usage use-min-nodes v:verbose V:version wckey=
"""
_OF_SBATCH = """
    a:array= batch= export-file= get-user-env? ignore-pbs kill-on-invalid-dep= no-requeue parsable requeue? W:wait
    wait-all-nodes= wrap=
"""
_OF_SRUN = """
    accel-bind= bcast? bcast-exclude= compress? cpu-bind= cpu_bind= X:disable-status epilog= exact het-group=
    I:immediate? jobid= K:kill-on-bad-exit? l:label mpi= msg-timeout= multi-prog Z:no-allocate overlap E:preserve-env
    prolog= pty? quit-on-interrupt r:relative= send-libs? slurmd-debug= task-epilog= task-prolog= T:threads=
    u:unbuffered W:wait= whole x11?
"""
_SAME_AS = {"tasks-per-node": "ntasks-per-node", "ntasks-per-tres": "ntasks-per-gpu", "cluster": "clusters"}


@dataclass(frozen=True)
class Given:
    name: str  # the option's whole long name
    value: str
    at: int  # the index of the word in which it begins

    def __str__(self) -> str:
        return f"--{self.name}={self.value}" if self.value else f"--{self.name}"


class BadOption(Refusal):
    def __init__(self, at: int, message: str, hint: str) -> None:
        super().__init__(message, hint, "usage")
        self.at = at


class Parser:
    def __init__(self, program: str, table: str) -> None:
        self._program = program
        self._names_by_letter: dict[str, str] = {}
        self._endings: dict[str, str] = {}  # by name
        for entry in table.split():
            letter, _, rest = entry.rpartition(":")
            name = rest.rstrip("=?")
            self._endings[name] = rest.removeprefix(name)
            if letter:
                self._names_by_letter[letter] = name

    def parse(self, words: Sequence[str]) -> tuple[list[Given], int]:
        """The options with which `words` begin, and the index of the first word after them."""
        found: list[Given] = []
        at = 0
        while at < len(words) and words[at].startswith("-") and words[at] != "-":
            start, at = at, at + 1
            if words[start] == "--":
                break
            options = self._long(words[start], start) if words[start][1] == "-" else self._short(words[start], start)
            for name, value in options:
                if value is None and self._endings[name] == "=":
                    if at == len(words):
                        raise BadOption(start, f"--{name} has no value", f"write --{name}=VALUE")
                    value, at = words[at], at + 1
                found.append(Given(_SAME_AS.get(name, name), value or "", start))
        return found, at

    def _long(self, word: str, at: int) -> list[tuple[str, str | None]]:
        """Any start of a name will do, if it fits only one."""
        typed, equals, value = word[2:].partition("=")
        names = [typed] if typed in self._endings else [name for name in self._endings if name.startswith(typed)]
        if not names:
            raise self._unknown(f"--{typed}", at)
        if len(names) > 1:
            raise BadOption(at, f"--{typed} could be --{names[0]} or --{names[1]}", "write the option's whole name")
        if equals and not self._endings[names[0]]:
            raise BadOption(at, f"--{names[0]} takes no value", f"write --{names[0]} alone")
        return [(names[0], value if equals else None)]

    def _short(self, word: str, at: int) -> list[tuple[str, str | None]]:
        """Letters may be joined, as in -Hn2."""
        options: list[tuple[str, str | None]] = []
        for position, letter in enumerate(word[1:], start=1):
            if letter not in self._names_by_letter:
                raise self._unknown(f"-{letter}", at)
            name = self._names_by_letter[letter]
            if self._endings[name]:
                return [*options, (name, word[position + 1 :] or None)]
            options.append((name, None))
        return options

    def _unknown(self, flag: str, at: int) -> BadOption:
        hint = "check its spelling; if it belongs to a cluster's plug-in, leave it out here"
        return BadOption(at, f"{self._program} has no option {flag}", hint)


SBATCH = Parser("sbatch", _OF_BOTH + _OF_SBATCH)
SRUN = Parser("srun", _OF_BOTH + _OF_SRUN)
