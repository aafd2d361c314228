"""The same #SBATCH scripts mean the same to gpud as to a real Slurm."""

import json
import re
import time
from datetime import datetime, timezone
from pathlib import Path

import pytest

from gpuctl.client.job_request import JobRequest
from gpuctl.client.scripts.translation import translate
from gpuctl.protocol.units import MIB, parse_size, parse_time
from gpuctl.protocol.wire import Refusal
from tests.cluster import slurm
from tests.support.harness import assert_refused, until

pytestmark = pytest.mark.cluster

SCRIPTS = sorted(Path(__file__).with_name("scripts").iterdir())
ARGUMENTS = ["--time", "two words", "-n"]
WORK = "/home/alice/work"
RESOURCES = """
    --gres=gpu; --gres=gpu:2; --gres gpu:a100; --gres=gpu:a100:3; --gres=gpu:0; --gres=none; -G2; -G a100:2; --gpus=1
    --gpus-per-node=a100:2; --gpus-per-node=1 --gres=gpu:2; --gpus-per-task=2 -n2; --gpus-per-task=1 -G3
    --gpus-per-task=1 -N1 -n2 --ntasks-per-node=2; -G2 --gres=gpu:2; --gpus-per-socket=1 --sockets-per-node=1
    -G2 --ntasks-per-gpu=2; -n4 --ntasks-per-gpu=2; -G2 --cpus-per-gpu=3; -n3; -n2 -c3; --tasks-per-node=2 -c2
    --mincpus=3; -N1-2 -c2; --cpus-per-t 2; -c4 -c2; --gres=gpu:1 # --gres=gpu:2
    --mem=300; --mem=1g; --mem=1GB; --mem=2000K; --mem=100mb; -c3 --mem-per-cpu=200M; -n2 -c2 --mem-per-cpu=1G
    --mem-per-cpu=300; -G2 --mem-per-gpu=1G
"""
SETTINGS = r"""
    -t5; -t 5:30; --time=1:2:3; --time=1-2; --time=1-2:3; --time=1-2:3:4; --time=1-; --time=0; --time=00:00:00; -t -1
    --time=infinite; --time=UNLIMITED; --time=90:00:00; --time=1:90:00; --time "10"; --time=5 --time=6
    -J a#b; -J "a#b"; -J 'a b'; -J"a\"b"; --job=x; -Hn1 -Jx; --nice; --nice=7; --no-requeue; --requeue
    -a 3; -a 0-9:4; --array=1,3,5-7; --array=3,1,1-2; --array=0-9:2,3-4; --array=[1-3]; --array=1-9%2; --array=1-3%0
    -b now+90; -b now+2hours; -b now+1week; -b now+2Days; -b now+5minutes; -b 16:00; -b 4:00PM; -b "4:00 am"; -b noon
    -b teatime; -b fika; -b tomorrow; -b tomorrowT09:00; -b 2099-01-20; -b 2099-01-20T12:34:56; -b 01/20/68; -b 012068
    -b 01.20.68; -b 01/20/68-10:00; -b 2020-01-01; -b now
"""
MISTAKES = """
    --time=1h; --time=1.5; --time=1:2:3:4; --time=:30; --time = 5; --time; --mem=1.5G; --mem=1GiB; --mem=1B; --mem=lots
    --mem=1G --mem-per-cpu=1G; -G2 --cpus-per-gpu=2 -c3; -c0; -n0; -c=2; -c $CPUS; -c 2 cores; --nice 5; --gpu=1
    --me=1G; --bogus; -z; --hold=yes; --array=3-1; --array=a; --open-mode=x; --begin=4pm; --begin=now+1h
    --signal=NOPE@5; -J "open; --dependency=afterok:x; --workdir=/tmp
"""


def each(listed):
    return [item.strip() for item in re.split("[;\n]", listed) if item.strip()]


def start_slurm(lab):
    """The prolog notes each job's GPUs, which Slurm itself keeps only with accounting."""
    lab.write("/run/lab/prolog", '#!/bin/sh\necho "$SLURM_JOB_GPUS" >/run/lab/gpus-of-$SLURM_JOB_ID\n')
    lab.ok("chmod +x /run/lab/prolog")
    slurm.start(lab, settings="FirstJobId=7001\nProlog=/run/lab/prolog\n", nodes={"n3": "a100"}, gpus=4)


def gpus_of(lab, job):
    return len(re.findall(r"\d+", lab.path(f"/run/lab/gpus-of-{job['JobId']}").read_text()))


def start_gpud(lab):
    """On Slurm's node, with as much as that has."""
    lab.write("/run/lab/n3/gpus.toml", '[[gpu]]\nname = "NVIDIA A100-SXM4-40GB"\nmemory = "40G"\ncount = 4\n')
    settings = 'cgroups = false\nsocket_mode = "0666"\nsocket_group = "root"\ncpus = 8\nram = "8000M"\n'
    settings += 'sendmail = "/bin/true"\n'  # a mail that fails is told of in the job's log
    lab.write("/run/lab/n3/gpud.toml", settings)
    paths = "--socket $PWD/sock --state-dir state --config gpud.toml --simulate gpus.toml"
    lab.serve(f"cd /run/lab/n3; exec gpud serve {paths}", "n3", "gpud")
    until(lambda: lab.ctl("ls", on="n3").returncode == 0, "gpud")


def text_of(directive):
    return f"#!/bin/bash\n#SBATCH {directive}\ntrue\n"


def read_by_gpuctl(tmp_path, directive):
    (tmp_path / "sbatch").write_text(text_of(directive))  # Slurm gives that name to a script from stdin
    return translate(JobRequest([bytes(tmp_path / "sbatch")], {}, {"script": True}), lambda note: None)


def sbatch(lab, *arguments, **options):
    return lab.run(["sbatch", "--parsable", *arguments], user="alice", on="login", **options)


def slurm_jobs(lab, id):
    """What scontrol says of a job, or of each task of an array."""
    lines = lab.ok(["scontrol", "-o", "show", "job", id.strip()]).splitlines()
    return [dict(re.findall(r"(\S+?)=(.*?)(?= +[\w:/]+=| *$)", line)) for line in lines]


def await_slurm(lab):
    until(lambda: not lab.ok("squeue -h"), "Slurm's jobs to end")


def seconds(limit):
    return None if limit == "UNLIMITED" else parse_time(limit)


def memory(job):
    return parse_size(re.search(r"mem=([\d.]+\w)", job.get("AllocTRES") or job["TRES"])[1])


def numbers(array):
    spans = [re.fullmatch(r"(\d+)(?:-(\d+))?(?::(\d+))?", span).groups() for span in array.split("%")[0].split(",")]
    return [n for first, last, step in spans for n in range(int(first), int(last or first) + 1, int(step or 1))]


def test_each_spelling_means_what_it_does_to_sbatch(slurm_lab, tmp_path, monkeypatch, request):
    lab = slurm_lab
    start_slurm(lab)
    request.addfinalizer(time.tzset)
    monkeypatch.setenv("TZ", "UTC0")
    time.tzset()

    ids = {line: sbatch(lab, input=text_of(line)) for line in each(RESOURCES)}
    await_slurm(lab)
    for line, result in ids.items():
        assert result.returncode == 0, line + result.stderr
        ours, (job,) = read_by_gpuctl(tmp_path, line), slurm_jobs(lab, result.stdout)
        theirs = gpus_of(lab, job), int(job["NumCPUs"]), int(job["NumTasks"])
        assert (ours.gpus[0], ours.cpus or 1, ours.script_content["tasks"]) == theirs, line
        assert ours.ram == (memory(job) if "mem" in line else None), line

    for line in each(SETTINGS):
        id = lab.ok(["env", "TZ=UTC0", "sbatch", "--parsable", "--hold"], user="alice", input=text_of(line))
        ours, (job,) = read_by_gpuctl(tmp_path, line), slurm_jobs(lab, id)
        assert (ours.name, ours.time) == (job["JobName"], seconds(job["TimeLimit"])), line
        assert (-ours.priority, ours.no_restart) == (int(job["Nice"]), job["Requeue"] == "0"), line
        tasks = [n for first, last, step in ours.spans or () for n in range(first, last + 1, step)]
        assert tasks == (numbers(job["ArrayTaskId"]) if "ArrayTaskId" in job else []), line
        assert ours.task_limit == (int(job.get("ArrayTaskThrottle", 0)) or None), line
        start = lab.ok(["env", "TZ=UTC0", "squeue", "-h", "-j", id.strip(), "-o", "%S"]).strip()
        if start == "N/A":
            assert ours.begin is None, line
        else:
            theirs = datetime.fromisoformat(start).replace(tzinfo=timezone.utc).timestamp()
            assert ours.begin == pytest.approx(theirs, abs=30 if "now" in line else 0), line

    for line in each(MISTAKES):
        assert sbatch(lab, "--hold", input=text_of(line)).returncode != 0, line
        with pytest.raises(Refusal, match="line 2"):
            read_by_gpuctl(tmp_path, line)


def fresh_folder(lab, script):
    lab.ok(f"rm -rf {WORK}; mkdir -p {WORK}/logs; cd {WORK}; seq 10 20 >inputs.txt; echo old >old.log", user="alice")
    lab.write(f"{WORK}/{script.name}", script.read_text(), "alice")


def files_in(lab):
    folder = lab.path(WORK)
    return {str(file.relative_to(folder)): file.read_text() for file in folder.rglob("*") if file.is_file()}


def run_on_slurm(lab, script):
    result = sbatch(lab, script.name, *ARGUMENTS, cwd=WORK)
    assert result.returncode == 0, result.stderr
    await_slurm(lab)
    tasks = {}
    for job in slurm_jobs(lab, result.stdout):
        tasks[int(job["ArrayTaskId"]) if "ArrayTaskId" in job else None] = {
            "name": job["JobName"],
            "folder": job["WorkDir"],
            "gpus": gpus_of(lab, job),
            "cpus": int(job["NumCPUs"]),
            "ram": memory(job) // MIB if "--mem" in script.read_text() else None,
            "time": seconds(job["TimeLimit"]),
            "status": int(job["ExitCode"].partition(":")[0]),
        }
    return int(result.stdout), tasks


def run_on_gpud(lab, script):
    id = lab.out("submit", "--script", script.name, *ARGUMENTS, on="n3", cwd=WORK)
    lab.ctl("wait", id, on="n3")
    whole = lab.job(id, on="n3")
    jobs = json.loads(lab.out("history", id, "--json", on="n3"))["jobs"] if whole["tasks"] else [whole]
    tasks = {}
    for job in jobs:
        tasks[job["task"]] = {
            "name": job["name"],
            "folder": job["cwd"],
            "gpus": job["demand"]["gpus"],
            "cpus": job["demand"]["cpus"],
            "ram": job["demand"]["ram"] and job["demand"]["ram"] // MIB,
            "time": job["demand"]["time"],
            "status": job["exit_code"],
        }
    return int(id), tasks


def test_scripts_give_the_same_demand_tasks_folder_and_files(lab):
    start_slurm(lab)
    start_gpud(lab)
    for script in SCRIPTS:
        fresh_folder(lab, script)
        before = files_in(lab)
        their_id, their_tasks = run_on_slurm(lab, script)
        their_files = json.dumps(files_in(lab))
        fresh_folder(lab, script)
        our_id, our_tasks = run_on_gpud(lab, script)

        assert our_tasks == their_tasks, script.name
        renumbered = their_files.replace(f"{their_id:06}", f"{our_id:06}").replace(str(their_id), str(our_id))
        assert files_in(lab) == json.loads(renumbered) != before, script.name


def test_a_script_travels_to_each_host_of_a_pool(pool):
    tells = 'echo "$SLURM_ARRAY_TASK_ID/$SLURM_ARRAY_TASK_COUNT $SLURM_SUBMIT_DIR $PWD $1"'
    script = f"#!/bin/bash\n#SBATCH -G1 -a 0-4 -D sub -o %N-%a.out\n#GPUD --on lab\n{tells}\n"
    pool.ok("mkdir sub", user="alice")
    ids = pool.out("submit", "--script", "-", "-{task}", input=script)
    pool.out("wait", ids)

    logs = sorted(pool.path("/home/alice/sub").iterdir(), key=lambda log: log.name[2:])
    assert [log.read_text() for log in logs] == [f"{n}/5 /home/alice /home/alice/sub -{n}\n" for n in range(5)]
    assert {log.name[0] for log in logs} == set("abc")
    assert_refused(pool.ctl("submit", "--on", "hpc", "--script", "-", input=script), 2, "ssh login sbatch < FILE")
