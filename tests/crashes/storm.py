"""People who keep a real daemon busy, and a witness that learns what ran from the jobs themselves.

GPU 0 is for CUDA jobs, and has room for one. On the others, each job holds a file lock for each of its GPUs.
"""

import itertools
import subprocess
import threading
import time
from collections import defaultdict
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.support.cuda_site import ALICE, BOB
from tests.support.harness import GPUCTL, PATIENCE, as_user

STATUS = 7  # of every job that runs to its end
# The kernel gives a lock back only when the last process that has its file open has gone.
JOB = f"""
name=$1${{GPUD_TASK_ID:+.$GPUD_TASK_ID}}
echo start $name $PPID >> witness
descriptor=3
for gpu in $(echo ${{GPUS:-$GPUD_GPUS}} | tr , ' '); do
    eval "exec $descriptor< lock$gpu"
    flock --nonblock $descriptor || echo overlap $name $gpu >> witness
    descriptor=$((descriptor + 1))
done
sleep $2
echo end $name - >> witness
exit {STATUS}
"""
SCRIPT = 'GPUS=$(gpuctl request --type h100) || exit; export GPUS; sh job.sh "$@"; exit'


class Witness:
    def __init__(self, folder, gpus):
        self._file = folder / "witness"
        self._file.touch()
        self._file.chmod(0o666)
        (folder / "job.sh").write_text(JOB)
        for gpu in range(gpus):
            (folder / f"lock{gpu}").touch()

    def saw(self, kind):
        """For each job's name, the last word of each line of this kind."""
        found = defaultdict(list)
        for line in self._file.read_text().splitlines():
            words = line.split()
            if words[0] == kind:
                found[words[1]].append(words[2])
        return found

    def parents_of_running_jobs(self):
        ended = self.saw("end")
        return {int(pids[0]): name for name, pids in self.saw("start").items() if name not in ended}


class _SlowWebhook(BaseHTTPRequestHandler):
    """It keeps a courier alive for long enough to be killed."""

    def do_POST(self):
        time.sleep(0.2)
        self.send_response(204)
        self.end_headers()

    def log_message(self, *_):
        pass


class Crowd:
    def __init__(self, site, chance):
        self._site, self._gpud, self._chance = site, site.gpud, chance
        self._names = (f"job{number}" for number in itertools.count())
        self._naming, self._is_over = threading.Lock(), threading.Event()
        self._webhook = ThreadingHTTPServer(("127.0.0.1", 0), _SlowWebhook)
        self._webhook.handle_error = lambda *_: None  # a courier was killed
        self.results = {}  # by name: what a `run` or a script gave
        self.submitted = {}  # by name: the id that `submit` gave
        self.borrowers = []  # what each run on the trainer's GPU gave
        self.suspensions = 0
        self.failures = []  # of the crowd's own threads
        self.trainer = site.submit("--suspendable", "--gpu-ids", 0)
        errands = (self._run, self._run, self._request, self._submit, self._sweep, self._lend)
        self._threads = [threading.Thread(target=self._repeat, args=[errand]) for errand in errands]

    def __enter__(self):
        threading.Thread(target=self._webhook.serve_forever).start()
        for thread in self._threads:
            thread.start()
        return self

    def __exit__(self, *_):
        self._is_over.set()
        for thread in self._threads:
            thread.join()
        self._webhook.shutdown()
        self._webhook.server_close()

    def _repeat(self, errand):
        try:
            while not self._is_over.is_set():
                with self._naming:
                    name = next(self._names)
                errand(name, self._chance.choice((ALICE, BOB)))
        except Exception as error:
            self.failures.append(error)

    def _finish(self, uid, *command):
        """The storm may hold a command up for any time. Once that is over, it must end."""
        process = self._gpud.popen([*as_user(uid), *map(str, command)])
        while True:
            was_over = self._is_over.is_set()
            try:
                output = process.communicate(timeout=PATIENCE)
            except subprocess.TimeoutExpired:
                assert not was_over, f"{command} hangs:\n{self._gpud.ok('ls')}{self._gpud.ok('show', 1)[-3000:]}"
            else:
                return subprocess.CompletedProcess(command, process.returncode, *output)

    def _ctl(self, uid, *arguments):
        return self._finish(uid, GPUCTL, *arguments)

    def _job(self, name):
        return ["--type", "h100", "--name", name, "--", "sh", "job.sh", name, f"{self._chance.uniform(0, 0.5):.2f}"]

    def _run(self, name, uid):
        self.results[name] = self._ctl(uid, "run", "-n", self._chance.choice((1, 1, 2)), *self._job(name))

    def _request(self, name, uid):
        self.results[name] = self._finish(uid, "sh", "-c", SCRIPT, "script", name, "0.2")

    def _queue(self, uid, *arguments):
        result = self._ctl(uid, "submit", "-o", "/dev/null", *arguments)
        assert result.returncode == 0, result.stderr
        return result.stdout.strip()

    def _submit(self, name, uid):
        notify = ["--notify", "end", "--webhook", f"http://127.0.0.1:{self._webhook.server_port}/"]
        first = self.submitted[name] = self._queue(uid, *notify, *self._job(name))
        second = self.submitted[f"{name}b"] = self._queue(uid, "--after-any", first, *self._job(f"{name}b"))
        self._ctl(uid, "wait", second)

    def _sweep(self, name, uid):
        sweep = self._queue(uid, "--array", "0-3", *self._job(name))
        self.submitted.update({f"{name}.{task}": f"{sweep}.{task}" for task in range(4)})
        self._ctl(uid, "wait", sweep)

    def _lend(self, name, uid):
        """A borrower cannot fill its memory while the trainer's is on the GPU."""
        if self._ctl(ALICE, "suspend", "--wait", self.trainer.id).returncode == 0:
            self.suspensions += 1
            demand = ["--gpu-ids", 0, "--time", "10m", "--max-wait", "5s"]
            self.borrowers.append(self._ctl(BOB, "run", *demand, "--", *self._site.command()))
            # The stand-in driver would list whatever process gets that pid next.
            for pid in self.borrowers[-1].stdout.split():
                self._site.driver.set("0/compute", **{pid: None})
        self._ctl(ALICE, "resume", "--wait", self.trainer.id)
