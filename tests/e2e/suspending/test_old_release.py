"""Keepers and clients of release 0.1.0, which knows nothing of suspending."""

import json
import subprocess

from tests.releases import source
from tests.releases.source import use_code
from tests.support.harness import PATIENCE, line_from


def test_a_run_of_the_old_client(site):
    gpud = site.gpud
    use_code(gpud, client=source.get(), daemon=source.ROOT)
    job = site.start().run("--time", "1h")
    waiter = gpud.spawn("wait", job.id, stderr=subprocess.STDOUT)
    line_from(waiter.stdout)
    job.suspend()
    assert json.loads(gpud.ok("ls", "--json"))["jobs"][0]["state"] == "running"
    assert "running" in gpud.ok("ls")
    assert f"gpuctl resume {job.id}" in gpud.ok("show", job.id)

    gpud.kill()  # the keeper comes back to a job that has no GPU
    gpud.start()
    site.queue_borrower().await_start().finish()
    assert (job.step(), job.process.poll(), waiter.poll()) == ("suspended", None, None)
    job.resume()
    assert "Traceback" not in job.finish()
    assert waiter.wait(PATIENCE) == 0
    assert gpud.await_state(job.id, "done")["exit_code"] == 0


def test_a_job_that_the_old_daemon_started(site):
    gpud = site.gpud
    use_code(gpud, client=source.get(), daemon=source.get())
    job = site.start(proved=False).submit("--time", "1h")
    gpud.stop()
    use_code(gpud, client=source.get(), daemon=source.ROOT)
    site.start(tables='[suspend]\njobs = "all"\nslice = "10ms"')

    borrower = site.queue_borrower().await_start()
    borrower.finish()
    job.await_work()
    assert job.events("continued")
    job.finish()
    assert gpud.ctl("wait", job.id).returncode == 0
    site.await_empty()
