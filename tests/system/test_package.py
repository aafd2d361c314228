"""Installing, removing and purging."""

import re
import subprocess

import pytest

from tests.support.harness import assert_refused, finish, line_from, need_program, until

pytestmark = pytest.mark.system


def test_install_and_run(bare, package):
    assert "usermod -aG gpud" in bare.dpkg_install(package).stdout
    assert bare.ok("stat -c '%a %U %G' /run/gpud/gpud.sock") == "660 root gpud\n"
    assert_refused(bare.run("gpuctl ls", "alice"), 1, "usermod -aG gpud alice")
    bare.ok("usermod -aG gpud alice && usermod -aG gpud bob")
    assert bare.ok("gpuctl run -n 1 -- whoami", "alice") == "alice\n"

    held, waiter = bare.hold("-n 3"), bare.queue("-n 2 true")
    assert bare.ok("gpuctl ls", "bob").count("leased  alice #2") == 3
    until(lambda: "3/4 GPUs leased, 1 waiting" in bare.ok("systemctl status gpud", "bob"))
    finish(held)
    assert waiter.wait() == 0
    assert "job 2 (alice): started on GPU 0,1,2" in bare.ok("journalctl --unit gpud")
    findings = bare.ok("gpud check")
    assert [line.split()[0] for line in findings.splitlines()] == ["ok"] * 4 + ["note", "hint:"]
    assert "`sudo gpud check --suspend`" in findings
    assert bare.ok("systemctl is-enabled gpud.service gpud.socket").split() == ["enabled"] * 2


def test_it_installs_without_a_driver(bare, package):
    bare.path("/usr/lib/libnvidia-ml.so.1").unlink()
    assert bare.dpkg_install(package).returncode == 0
    assert "no NVIDIA driver is installed" in bare.service("StatusText")


def test_lintian(package):
    need_program("lintian")
    result = subprocess.run(["lintian", "--fail-on", "error,warning", package], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


def test_units_manuals_and_completion(box):
    # Without --recursive-errors, a misspelt key would pass.
    units = "gpud.service gpud.socket gpud.slice gpud-shutdown.service gpud-session@1000.service"
    assert box.ok(f"systemd-analyze verify --recursive-errors=no {units} 2>&1") == ""
    assert "--max-wait" in box.ok("man gpuctl", "alice")
    assert "--simulate" in box.ok("man gpud", "alice")
    complete = """. /usr/share/bash-completion/completions/gpuctl; COMP_WORDS=(gpuctl ru) COMP_CWORD=1
    $(complete -p gpuctl | grep -o '_gpuctl\\w*') gpuctl; echo ${COMPREPLY[@]}"""
    assert box.ok(complete, "alice") == "run\n"


def test_the_shipped_wheel_installs_in_a_users_environment_as_the_manual_says(box):
    manual = box.path("/usr/share/doc/gpud/docs/python.md").read_text()
    install = next(line for line in manual.splitlines() if line.startswith("pip install /usr/share/gpud/"))
    # The box has no package index, so the package's own copies stand in for the wheel's dependencies.
    box.ok("cp -r /usr/lib/gpud lib && rm -r lib/gpud lib/gpuctl && python3 -m venv env", "alice")
    activate = ". env/bin/activate; export PYTHONPATH=$PWD/lib PIP_NO_INDEX=1"
    assert "No module named 'gpuctl'" in box.run(f"{activate}; python -c 'import gpuctl'", "alice").stderr
    box.ok(f"{activate}; {install}", "alice")
    script = 'import gpuctl; print(gpuctl.submit(["true"]).wait().state, flush=True); gpuctl.Executor()'
    result = box.run(f"{activate}; python -c '{script}'", "alice")
    assert result.stdout == "done\n"
    wheel = box.ok("ls /usr/share/gpud/*.whl").strip()
    assert f"pip install '{wheel}[executor]'" in result.stderr
    assert box.ok("ls env/lib/*/site-packages/hydra_plugins/*.py", "alice").endswith("/gpud_launcher.py\n")


def test_the_callers_python_does_not_matter(box):
    poison = "echo 'raise SystemExit(9)' | tee msgpack.py select.py >/dev/null; export PYTHONPATH=$PWD PYTHONHOME=/no"
    assert box.ok(f"{poison}; gpuctl run printenv PYTHONHOME", "alice") == "/no\n"


def test_a_private_daemon_leaves_the_real_gpus_alone(box):
    assert_refused(box.run("gpud try -- true", "alice"), 1, "--simulate")
    assert box.ok("gpud try --simulate 2 -- gpuctl run printenv GPUD_GPUS", "alice") == "0\n"


def test_remove_keeps_the_state_and_purge_deletes_it(box, package):
    held = box.hold()
    box.ok("dpkg --remove gpud")
    assert not box.path("/usr/lib/gpud").exists()
    assert box.dpkg_install(package).returncode == 0
    assert box.states() == ["leased", "free", "free", "free"]
    finish(held, 3)
    until(lambda: "status 3" in box.ok("gpuctl show 1"))
    box.ok("dpkg --purge gpud")
    assert box.ok("find /etc /run/gpud* /usr /var/lib -name '*gpud*' -o -name '*gpuctl*' 2>/dev/null; true") == ""


@pytest.mark.parametrize("theirs", ["/usr/local/bin/gpud", "/etc/systemd/system/gpud.service"])
def test_the_other_gpud_is_detected_and_nothing_is_touched(bare, package, theirs):
    bare.write(theirs, "# theirs\n")
    result = bare.dpkg_install(package)
    assert result.returncode != 0
    assert f"another program of that name is on this machine: {theirs}" in result.stderr
    assert bare.ok("find /etc /usr /var/lib -name '*gpud*' -o -name '*gpuctl*'; ! getent group gpud") == theirs + "\n"
    assert bare.path(theirs).read_text() == "# theirs\n"


def test_the_metrics_service_of_the_manual_and_the_page(box):
    unit = box.path("/usr/share/doc/gpud/docs/monitoring.md").read_text().partition("```ini\n")[2].partition("```")[0]
    box.write("/etc/systemd/system/gpud-metrics.service", unit)
    box.ok("systemctl enable --now gpud-metrics")
    opener = "import sys, urllib.request as u; opener = u.build_opener(u.HTTPCookieProcessor)"
    fetch = f"python3 -c '{opener}; print(opener.open(sys.argv[1]).read())'"
    until(lambda: "gpud_up 1" in box.run(f"{fetch} http://127.0.0.1:18935/metrics").stdout, "the metrics")
    address = line_from(box.start("gpuctl web", "alice").stdout)
    assert "main.js" in box.ok(f"{fetch} '{address}'")


def test_an_admins_first_hour_works_as_written_beside_running_work(bare, package):
    stranger = bare.start("echo $$; exec sleep 600", "alice")
    bare.driver.use(1, int(line_from(stranger.stdout)))
    assert bare.dpkg_install(package).returncode == 0
    bare.write("/etc/sudoers.d/bob", "bob ALL=(ALL) NOPASSWD: ALL\n")
    page = bare.path("/usr/share/doc/gpud/docs/first-hour.md").read_text()
    settings, said = "", ""
    for kind, text in re.findall(r"```(\w+)\n(.*?)```", page, re.DOTALL):
        if kind == "toml":
            settings = text.replace("mail.example.org", "127.0.0.1") + settings
            bare.write("/etc/gpud/gpud.toml", settings)
        else:
            said += bare.ok(f"set -e; {text}", "bob")
    assert all(words in said for words in ("sleep by alice", "7d", "UNLEASED"))
    assert (stranger.poll(), bare.ok("opens", "alice")) == (None, "")
    assert bare.ok("gpuctl run --gpu-ids 0 opens", "alice") == "2"
