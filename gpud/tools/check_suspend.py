"""`gpud check --suspend`: suspends and resumes a job on each free GPU, and tells the daemon where that worked.

The daemon keeps the proof by driver version and GPU model. One GPU that passes proves its model, unless another of
that model fails. A GPU that could not be tried changes nothing.
"""

from collections.abc import Iterator
from pathlib import Path

from gpuctl.protocol import replies
from gpuctl.protocol.wire import Refusal
from gpud.tools import check_cycle, daemon_client
from gpud.tools.check import Finding

_AGAIN = "run `sudo gpud check --suspend` again when it is free"
_FAILED_HINT = "see `journalctl -u gpud` and `journalctl -k | grep NVRM`; another driver version may pass"


def findings(path: Path) -> Iterator[Finding]:
    try:
        listing: replies.Listing = daemon_client.ask(path, "ls", limit=0, fresh=True)
        check = _Check(path, _driver(listing))
        check.record(passed=[], failed=[])  # refused unless the caller is an admin
        for gpu in listing["gpus"]:
            if gpu["slice"] is None:
                yield check.try_gpu(gpu)
            if gpu in check.failed:
                check.record(passed=[], failed=[gpu])  # at once, in case the check is interrupted
        check.record(check.passed, check.failed)
    except Refusal as refusal:
        yield Finding("FAULT", "suspend", refusal.message, refusal.hint)
        return
    for model in dict.fromkeys(gpu["name"] for gpu in listing["gpus"] if gpu["slice"] is None):
        yield check.verdict(model)
    if not check.passed and not check.failed:
        yield Finding("FAULT", "suspend", "nothing was proved this time, since no GPU could be tried")


def _driver(listing: replies.Listing) -> str:
    """Its version. A Refusal if no GPU is worth trying."""
    rules = listing.get("suspend")
    if rules is None:
        raise Refusal("the running daemon is too old to suspend jobs", "`systemctl restart gpud` starts the new one")
    if rules["jobs"] == "none":
        hint = 'set `jobs = "marked"` there, then `systemctl reload gpud`'
        raise Refusal('suspending is turned off, by `jobs = "none"` under [suspend]', hint)
    if rules["driver"] is None:
        raise Refusal(rules["problem"] or "the driver's version is not known", "`gpud check` looks at the driver")
    return rules["driver"]


class _Check:
    def __init__(self, path: Path, driver: str) -> None:
        self._path, self._driver = path, driver
        self.passed: list[replies.Gpu] = []
        self.failed: list[replies.Gpu] = []

    def record(self, passed: list[replies.Gpu], failed: list[replies.Gpu]) -> None:
        uuids = {"passed": [gpu["uuid"] for gpu in passed], "failed": [gpu["uuid"] for gpu in failed]}
        try:
            daemon_client.ask(self._path, "prove_suspend", driver=self._driver, **uuids)
        except Refusal as refusal:
            if refusal.code == "denied":
                raise Refusal("only an admin may check suspending", "run `sudo gpud check --suspend`") from None
            raise

    def try_gpu(self, gpu: replies.Gpu) -> Finding:
        topic = f"GPU {gpu['index']}"
        if gpu["sliced"]:
            return Finding("note", topic, "skipped: a job on a MIG slice cannot be suspended")
        if gpu["state"] != "free":
            return Finding("note", topic, f"skipped: it is {gpu['state']}", _AGAIN)
        if gpu.get("suspended"):
            return Finding("note", topic, f"skipped: job {gpu['suspended'][0]} is suspended there", _AGAIN)
        assert gpu["uuid"]
        try:
            out, back = check_cycle.run(self._path, gpu["uuid"])
        except check_cycle.Disturbed as disturbance:
            return Finding("note", topic, f"could not be tried: {disturbance}", _AGAIN)
        except Refusal as refusal:
            return Finding("FAULT", topic, f"could not be tried: {refusal.message}", refusal.hint)
        except check_cycle.Failed as failure:
            self.failed.append(gpu)
            return Finding("FAULT", topic, str(failure), _FAILED_HINT)
        self.passed.append(gpu)
        return Finding("ok", topic, f"suspended in {out:.1f}s and resumed in {back:.1f}s, with its memory intact")

    def verdict(self, model: str) -> Finding:
        subject = f"{model} with driver {self._driver}"
        if any(gpu["name"] == model for gpu in self.failed):
            return Finding("FAULT", "suspend", f"{subject} failed, so gpud suspends nothing by itself on that model")
        if any(gpu["name"] == model for gpu in self.passed):
            return Finding("ok", "suspend", f"{subject} is proved")
        text = f"{subject} was not tried this time, and any earlier result stands"
        return Finding("note", "suspend", text, "`gpud check` says whether gpud may suspend jobs by itself")
