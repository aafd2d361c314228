"""`gpuctl metrics`, and the example alerts."""

import json
import re
import socket
import urllib.request
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

from tests.support.harness import assert_refused, line_from, need_program, until

ALERTS = Path(__file__).parents[3] / "packaging/prometheus/alerts.yml"
MODEL = 'odd "name"\\\n'


def value(text, name, **labels):
    samples = (sample for family in text_string_to_metric_families(text) for sample in family.samples)
    found = [s.value for s in samples if s.name == f"gpud_{name}" and labels.items() <= s.labels.items()]
    return sum(found) if found else None


def busy_machine(gpud):
    machine = gpud.folder / "machine.toml"
    machine.write_text(
        f'[[gpu]]\n[[gpu]]\nfault = "gone"\n[[gpu]]\nname = {json.dumps(MODEL)}\nutilization = "unknown"\n'
    )
    gpud.tables = '[idle]\nwarn = "50ms"\n'
    gpud.start(machine, poll="100ms")
    gpud.ctl("run", "false")
    held = gpud.hold("--gpu-ids", "0")
    gpud.submit("-n", "2", "--array", "0-99", "true")
    gpud.submit("--after", held.job, "true")
    until(lambda: gpud.job(held.job)["idle"])
    return gpud.ok("metrics")


def test_the_figures_are_those_of_the_machine(gpud):
    text = busy_machine(gpud)
    user = gpud.job(1)["user"]
    assert [value(text, "gpus", state=state) for state in ("leased", "faulty", "free", "busy")] == [1, 1, 1, 0]
    assert value(text, "gpu_state", gpu="1", state="faulty") == 1
    assert [value(text, "gpu_utilization_ratio", gpu=gpu) for gpu in "02"] == [0, None]
    assert value(text, "gpu_memory_size_bytes", gpu="0") == gpud.listing()["gpus"][0]["memory_total"]
    assert [value(text, name, user=user) for name in ("leases", "leased_gpus", "idle_leases", "idle_gpus")] == [1] * 4
    assert value(text, "queue_length") == value(text, "waiting_jobs", user=user) == 101
    assert value(text, "longest_wait_seconds", user=user) > 0
    assert value(text, "wait_seconds_count") == value(text, "wait_seconds_bucket", le="300.0") == 2
    assert [value(text, "jobs_ended_total", state=state) for state in ("failed", "done")] == [1, 0]
    assert value(text, "gpu_troubles_total", kind="faulty") == value(text, "up") == 1


def test_slices_are_counted_and_their_gpu_is_not(gpud):
    text = gpud.start("mig").ok("metrics")
    assert [value(text, "gpus"), value(text, "gpus", state="free"), value(text, "gpu_state")] == [5, 5, 5]


def test_promtool_accepts_the_metrics_and_the_alerts_fire_on_them(gpud):
    need_program("promtool")
    text = busy_machine(gpud)
    assert set(re.findall(r"gpud_\w+", ALERTS.read_text())) <= set(re.findall(r"gpud_\w+", text))
    lines = (line.rsplit(" ", 1) for line in text.splitlines() if not line.startswith("#"))
    series = [{"series": name, "values": f"{number}+0x40"} for name, number in lines]
    firing = [
        {"labels": f'{{alertname="{name}"}}', "value": 1} for name in ("GpudGpuFaulty", "GpudIdleWhileOthersWait")
    ]
    check = {"expr": "count by (alertname) (ALERTS{alertstate='firing'})", "eval_time": "35m", "exp_samples": firing}
    case = {"interval": "1m", "input_series": series, "promql_expr_test": [check]}
    (gpud.folder / "case.yml").write_text(json.dumps({"rule_files": [str(ALERTS)], "tests": [case]}))
    for words in (["check", "metrics"], ["check", "rules", ALERTS], ["test", "rules", "case.yml"]):
        result = gpud.run(["promtool", *words], input=text)
        assert result.returncode == 0, result.stdout + result.stderr


def test_it_is_served_through_a_restart(gpud):
    gpud.start(2)
    url = line_from(gpud.spawn("metrics", "--listen", "0").stderr).split()[-1]
    assert url.startswith("http://127.0.0.1:")

    def scrape():
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url) as response:
            return response.read().decode()

    assert value(scrape(), "gpus", state="free") == 2
    assert_refused(gpud.ctl("metrics", "--listen", url.split("/")[2]), 1, "in use")
    assert_refused(gpud.ctl("metrics", "--listen", "localhost"), 2, "as a port")
    gpud.kill()
    assert (value(scrape(), "up"), value(scrape(), "gpus")) == (0, None)
    once = gpud.ctl("metrics")
    assert (once.returncode, value(once.stdout, "up")) == (1, 0)
    gpud.start()
    assert value(scrape(), "up") == 1


def test_the_hint_for_a_taken_metrics_port_is_not_another_exporters(gpud):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "--listen 18935" in gpud.ctl("metrics", "--listen", taken.getsockname()[1]).stderr
