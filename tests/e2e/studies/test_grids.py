"""--param and --params, with a real daemon."""

import csv
import io
import json

import gpuctl
from tests.support.harness import assert_refused, until

AWKWARD = ["two words", "it's", 'a"b', "$(touch made)", "*", "a;b", "../../up", "..", "{task}", "x\ny", "é", ""]


def tasks_of(gpud, sweep):
    return json.loads(gpud.ok("history", sweep, "--json"))["jobs"]


def test_a_grids_values_are_in_commands_names_logs_and_listings(gpud):
    grid = ["--param", "lr=1e-3,-0.5", "--param", "seed=08-10", "--name", "lr{lr}"]
    sweep = gpud.start(2).gated(*grid, script="echo {lr} $GPUD_PARAM_SEED {task}")
    until(lambda: gpud.job(sweep)["tasks"]["running"] == 2)
    assert f"{sweep}.1" in next(line for line in gpud.ok("ls").splitlines() if "[lr=1e-3 seed=09] lr1e-3" in line)
    gpud.kill()
    gpud.start()
    for id in range(sweep + 1, sweep + 7):
        gpud.open_gate(id)
    gpud.ok("wait", "last")

    expected = [(lr, seed) for lr in ("1e-3", "-0.5") for seed in ("08", "09", "10")]
    for number, (task, (lr, seed)) in enumerate(zip(tasks_of(gpud, sweep), expected, strict=True)):
        assert (task["params"], task["name"]) == ({"lr": lr, "seed": seed}, f"lr{lr}")
        assert task["log"].endswith(f"-{sweep}.{number}.lr={lr},seed={seed}.log")
        assert (gpud.folder / task["log"]).read_text().startswith(f"{lr} {seed} {number}\n")
    rows = csv.DictReader(io.StringIO(gpud.ok("history", sweep, "--csv")))
    assert [(row["param_lr"], row["param_seed"]) for row in rows] == expected
    assert f"==> {sweep}.5 lr=-0.5 seed=10 <==" in gpud.ok("logs", sweep)


def test_a_value_stays_one_argument_and_its_log_stays_in_its_folder(gpud):
    with (gpud.folder / "rows.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("n", "v"), *enumerate(AWKWARD)])
    text = """printf '[%s]' "$1" {v} "{v}" '{v}' "$(printf %s {v})" "$GPUD_PARAM_V\""""
    command = ["sh", "-c", text, "sh", "{v}"]
    gpud.start(4).ok("submit", "--wait", "--params", "rows.csv", "-o", "runs/deep/{v}/{n:2}.log", *command)

    logs = sorted((gpud.folder / "runs/deep").glob("*/*.log"), key=lambda log: log.name)
    assert [log.read_text() for log in logs] == [f"[{value}]" * 6 for value in AWKWARD]
    assert logs[3].name == "03.log"
    assert len(list(gpud.folder.rglob("[0-9][0-9].log"))) == len(AWKWARD)
    assert not (gpud.folder / "made").exists()
    assert gpud.ok("show", "last.1", "--command").endswith(" sh 'it'\\''s'\n")


def test_a_million_combinations_cost_what_an_array_does(gpud):
    def journal_size():
        return sum(file.stat().st_size for file in gpud.state.glob("journal*"))

    gpud.start(1)
    before = journal_size()
    grid = gpud.submit("--hold", "--param", "a=0-999", "--param", "b=1-2000:2", "echo", "{a}", "{b}")
    assert 0 < journal_size() - before < 4096
    assert (gpud.job(grid)["tasks"]["total"], gpud.job(grid)["state"]) == (1_000_000, "held")
    assert json.loads(gpud.ok("show", f"{grid}.999999", "--json"))["command"] == ["echo", "999", "1999"]
    too_large = gpud.ctl("submit", "--param", "a=0-1000", "--param", "b=0-999", "echo", "{a}{b}")
    assert_refused(too_large, 2, "1001 x 1000")
    assert_refused(gpud.ctl("submit", "--param", "a=1,2", "--array", "0-2", "echo", "{a}"), 2, "2 combinations")


def test_logs_may_be_named_by_id_and_name_and_be_apart(gpud):
    (gpud.folder / "a_b-1.out").write_text("from an earlier run\n")
    logs = ["-o", "{name}-{id}.out", "-e", "{name}-{id}.err", "--overwrite"]
    result = gpud.start(1).ctl(
        "submit", "--wait", "--json", "--name", "a/b", *logs, "sh", "-c", "echo 1; echo 2 >&2; exit 3"
    )
    assert (result.returncode, json.loads(result.stdout)["exit_code"]) == (3, 3)
    assert [(gpud.folder / f"a_b-1.{end}").read_text() for end in ("out", "err")] == ["1\n", "2\n"]
    assert gpud.ok("logs", 1) == "1\n2\n"


def test_a_misspelt_parameter_gets_a_warning(gpud):
    said = gpud.start(1).ctl("submit", "--hold", "--param", "lr=1,2\xa03", "echo", "{rl}").stderr
    assert "{rl} in the command is not replaced" in said
    assert "the command has no {lr}" in said
    assert "'2\\xa03' has an invisible character" in said


def test_the_api_takes_values_as_they_are(gpud, monkeypatch):
    gpud.start(2)
    for name in ("GPUD_SOCKET", "XDG_STATE_HOME"):
        monkeypatch.setenv(name, gpud.env[name])
    job = gpuctl.submit(["echo", "{a}", "{b}"], param={"a": ["0-4", "x,y"], "b": range(3, 5)}, chdir=gpud.folder)
    assert job.wait().ok
    assert gpuctl.Job("last.3").info().params == {"a": "x,y", "b": "4"}
