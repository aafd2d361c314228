"""What gpuctl has in place of the verbs and options of Slurm, PBS, LSF, task-spooler, pueue, docker and kubectl."""

import re
import shlex


def _each(table: dict[str, str]) -> dict[str, str]:
    return {word: hint for words, hint in table.items() for word in words.split()}


VERBS = _each(
    {
        "squeue qstat bjobs ps list jobs queue q get": "see the GPUs and the queue with `gpuctl ls`",
        "status stat state": "see everything with `gpuctl ls`, or one job with `gpuctl show ID`",
        "sinfo pbsnodes bhosts nodes gpus free smi nvidia-smi gpustat": "see the GPUs with `gpuctl ls`",
        "top watch stats monitor nvtop nvitop": "watch the GPUs and the queue with `gpuctl ls --watch`",
        "sbatch qsub bsub": "queue a script with `gpuctl submit --script FILE`, or a command with `gpuctl submit CMD`",
        "add enqueue batch create apply tsp ts": "queue a command with `gpuctl submit -- CMD`",
        "srun launch": "run a command here with `gpuctl run -- CMD`, or inside a running job with `gpuctl exec ID CMD`",
        "start": "queue a command with `gpuctl submit -- CMD`, or let a held job go with `gpuctl update ID --unhold`",
        "salloc qlogin qrsh alloc allocate interactive sh bash": "get a shell on a GPU with `gpuctl shell`",
        "scancel qdel bkill kill stop rm remove delete del abort terminate": "end a job with `gpuctl cancel ID`",
        "sacct qacct bhist": "list ended jobs with `gpuctl history`",
        "sreport usage": "add up each user's GPU-hours with `gpuctl report`",
        "sshare sprio quota": "see your limits and your standing in fair share with `gpuctl limits`",
        "scontrol": "see a job with `gpuctl show ID`; change, hold or let go of one with `gpuctl update ID`",
        "info inspect describe sstat seff why": "see one job with `gpuctl show ID`",
        "log output cat bpeek qpeek": "print a job's output with `gpuctl logs ID`",
        "tail follow": "follow a job's output with `gpuctl logs -f ID`, and begin near its end with `--tail N`",
        "sattach send": "reach a job's terminal with `gpuctl attach ID`",
        "hold qhold stash": "keep a waiting job from starting with `gpuctl update ID --hold`",
        "unhold qrls unstash": "let a held job start with `gpuctl update ID --unhold`",
        "pause bstop freeze": "free a running job's GPU with `gpuctl suspend ID`, or hold a waiting one with "
        "`gpuctl update ID --hold`",
        "unsuspend unpause bresume continue unfreeze thaw": "let a suspended job go on with `gpuctl resume ID`",
        "rerun restart requeue resubmit redo qrerun brequeue": "submit an ended job again with `gpuctl retry ID`",
        "qalter bmod edit modify change extend patch": "change a job with `gpuctl update ID`, as in `--time 12h`",
        "switch urgent renice priority": "move a job ahead of your others with `gpuctl update ID --priority 1`",
        "parallel": "limit a sweep as in `gpuctl submit --array 0-99%4`; other jobs run as GPUs come free",
        "clean clear prune": "nothing needs clearing: ended jobs leave `gpuctl ls` for `gpuctl history`",
        "cordon": "take GPUs out of service with `gpuctl drain GPU`",
        "uncordon undrain": "put GPUs back in service with `gpuctl drain GPU --off`",
        "book booking bookings reservation reservations": "book GPUs with `gpuctl reserve`; "
        "`gpuctl reserve --list` shows the bookings",
        "unreserve unbook": "give a booking back with `gpuctl cancel ID`, as in `gpuctl cancel R3`",
        "jupyter notebook kernels": "make each notebook a job with `gpuctl kernel install`",
        "completion": "set up Tab for your shell with `gpuctl --install-completion`",
        "version": "print the version with `gpuctl --version`",
    }
)

KERNEL_VERBS = _each(
    {
        "list ls": "list kernels with `jupyter kernelspec list`; those that run are in `gpuctl ls`",
        "remove rm uninstall delete": "remove a kernel with `jupyter kernelspec remove NAME`",
        "add create": "install a kernel with `gpuctl kernel install`",
    }
)

# For the verbs that describe a job.
_OF_JOBS = _each(
    {
        "--mem --memory -m": "give RAM with --ram, as in `--ram 64G`, and each GPU's memory with --gpu-mem",
        "--mem-per-cpu --mem-per-gpu": "give the whole job's RAM with --ram, as in `--ram 64G`",
        "--vram --gpu-memory": "give each GPU's memory with --gpu-mem, as in `--gpu-mem 20G`",
        "--gres": "give the number of GPUs with -n, and their model with --type, as in `-n 2 --type a100`",
        "--gpu -g -G --ngpus --num-gpus --gpus-per-node --gpus-per-task": "give how many GPUs with -n, as in `-n 2`, "
        "or which with --gpu-ids, as in `--gpu-ids 0,2`",
        "--device --devices --gpu-id --gpu_indices": "name GPUs with --gpu-ids, as in `--gpu-ids 0,2`",
        "--constraint -C --gpu-type --model": "choose a model with --type, as in `--type a100`",
        "--cpus-per-task --cpus-per-gpu -c --cpu --cores --ncpus": "give the whole job's processors with --cpus",
        "--ntasks --ntasks-per-node": "a job is one command; give its GPUs with -n, and let torchrun start the rest",
        "-t --walltime --time-limit -W": "give the limit with --time and a unit, as in `--time 90m`",
        "--timeout": "limit the job with --time, as in `--time 2h`, and its wait in the queue with --max-wait",
        "-J --job-name --label -L": "name the job with --name",
        "-N": "name the job with --name; on Slurm, give the number of nodes with --nodes",
        "-l": "give each thing its own option: -n, --cpus, --ram and --time",
        "--partition -p --queue -q --qos --account -A --group": "leave it out: a machine has one queue; --type picks "
        "a model, and on Slurm `--slurm-arg=--partition=NAME` is passed on",
        "--nodelist --host -w": "name another machine with --on; --chdir gives the job's folder",
        "--workdir --working-directory --cwd -D": "give the job's folder with --chdir",
        "--export -V": "leave it out: your variables are passed on, and `--env K=V` adds one",
        "--dependency --depends-on --depend": "queue it with `gpuctl submit --after ID`, or --after-any ID",
        "--immediate -I --no-wait": "give up if nothing is free with `--max-wait 0`",
        "--exclusive": "leave it out: a job has its GPUs to itself unless it has --share",
        "--oversubscribe": "sit beside other jobs with --share",
        "--nice": "order your own jobs with --priority; higher goes first",
        "--mail-user": "give the address with --mail",
        "--mail-type": "choose when with --notify, as in `--notify start,end,fail`",
        "--wrap": "put the command last, as in `gpuctl submit -- sh -c '...'`",
        "--pty -i --interactive": "`gpuctl run` and `gpuctl shell` have your terminal already; `gpuctl submit --tty` "
        "gives a job one of its own",
        "--rm": "leave it out: a job leaves nothing to remove",
        "--parsable": "leave it out: `gpuctl submit` prints only the id",
        "--requeue --restart": "run a failed job again with `gpuctl submit --retries N`",
        "--no-requeue": "keep it from starting again after a reboot with `gpuctl submit --no-restart`",
        "--stashed -H": "queue it without starting it with `gpuctl submit --hold`",
        "--delay": "queue a job for later with `gpuctl submit --begin WHEN`",
        "-a": "make a sweep with `gpuctl submit --array 0-99`, or follow a job with `gpuctl submit --after ID`",
        "--reservation --booking": "leave it out: your jobs use your booking without being told to",
    }
)

_FORMAT = "get every field with --json"
_OF_VERBS = {
    "ls": _each(
        {
            "--me": "list your own jobs with --mine",
            "-u": "list one user's jobs with --user NAME, or your own with --mine",
            "-a -A": "list the whole queue with --all; ended jobs are in `gpuctl history`",
            "-w -i --iterate -f --follow": "keep the screen up to date with --watch",
            "-j --job --jobs -l --long": "see one job in full with `gpuctl show ID`",
            "-o --output --format": _FORMAT,
        }
    ),
    "show": _each({"-o --output --format": _FORMAT}),
    "history": _each(
        {
            "--me": "list your own jobs with --mine",
            "-u": "list one user's jobs with --user NAME",
            "-S --starttime": "give the start with --since",
            "-j --job --jobs": "see one job with `gpuctl show ID`",
            "-o --output --format": _FORMAT,
        }
    ),
    "cancel": _each(
        {
            "--me --all -a": "end all of your own jobs with --mine",
            "-u": "end one user's jobs with --user NAME, or your own with --mine",
            "-9 -f -K": "skip the grace period with --force",
            "-s --signal": "a job gets SIGTERM, then SIGKILL; send another with `gpuctl exec ID kill -USR1 PID`",
            "-n": "pick jobs by name with `--mine --name TEXT`",
        }
    ),
    "logs": _each({"-n --lines -l": "begin with the last lines with --tail N", "-F": "follow it with -f"}),
    "wait": _each({"-t --time --max-wait": "stop waiting after a time with --timeout"}),
    "exec": _each({"-i -t --pty --tty --interactive": "leave it out: the command has your terminal already"}),
    "update": _each(
        {
            "--release": "let a held job start with --unhold",
            "-t": "give the new limit with --time",
            "--snapshot --env": "cancel the job, and give it to `gpuctl retry ID`",
            "--max-failures": "that cannot change; --unhold lets a held sweep go, and begins the count anew",
        }
    ),
    "retry": _each(
        {
            "--failed": "leave it out: only what did not succeed runs again; --cause picks among that",
            "--param --params": "tasks keep their values; submit a new grid with `gpuctl submit --param`",
        }
    ),
}


def hint_for_option(verb: str, flag: str, values: list[str], describes_job: bool) -> str | None:
    if hint := _OF_VERBS.get(verb, {}).get(flag):
        return hint
    if not describes_job:
        return None
    if flag in ("--detach", "-d", "--background") and not (values and values[0].startswith("after")):
        if verb == "submit":
            return "leave it out: a submitted job is detached already"
        return "queue it and walk away with `gpuctl submit`"
    if flag == "-d":
        flag = "--dependency"
    if values and (same := _translated(flag, values[0])):
        return f"write `{same}`" if verb == "submit" or flag != "--dependency" else f"use `gpuctl submit {same}`"
    return _OF_JOBS.get(flag)


def _translated(flag: str, value: str) -> str | None:
    """The same in gpuctl's options, where it has one meaning."""
    if flag == "--gres" and (gres := re.fullmatch(r"gpu(?::([a-zA-Z0-9_.]*[a-zA-Z][\w.]*))?(?::(\d+))?", value)):
        model, number = gres.groups()
        return f"-n {number or 1}" + (f" --type {model}" if model else "")
    if flag == "--dependency" and (earlier := re.fullmatch(r"(afterok|afterany)((?::\d+)+)", value)):
        option = "--after" if earlier[1] == "afterok" else "--after-any"
        return f"{option} {earlier[2][1:].replace(':', ',')}"
    if flag in ("--cpus-per-task", "-c") and value.isdecimal():
        return f"--cpus {value}"
    if flag in ("-J", "--job-name"):
        return f"--name {shlex.quote(value)}"
    return None
