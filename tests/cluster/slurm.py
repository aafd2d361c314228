"""Debian's Slurm in a lab: a login node, and three nodes with two dummy GPUs each."""

from tests.cluster.lab import SYSTEM_PATH
from tests.support.harness import need_program, until

NODES = {"n1": "a100", "n2": "a100", "n3": "h100"}
CONF = """
ClusterName=lab
SlurmctldHost=login
SlurmUser=root
StateSaveLocation=/run/lab/login/state
SlurmdSpoolDir=/run/lab/%n/spool
SlurmctldPidFile=/run/lab/login/pid
SlurmdPidFile=/run/lab/%n/pid
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU_Memory
DefMemPerCPU=100
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_min_interval=0
MailProg=/run/lab/mail
MpiDefault=none
GresTypes=gpu
ReturnToService=2
PartitionName=main Nodes=ALL Default=YES
PartitionName=hidden Nodes=n3 Hidden=YES
PartitionName=short Nodes=n3 MaxTime=10
"""
DATABASE = """
DbdHost=login
SlurmUser=root
PidFile=/run/lab/login/dbd.pid
StorageType=accounting_storage/mysql
StorageHost=127.0.0.1
StorageUser=root
"""


def _start_accounting(lab):
    for program in ("slurmdbd", "mariadbd"):
        need_program(program)
    data = "--no-defaults --user=root --datadir=/run/lab/login/sql --innodb-log-file-size=8M"
    lab.ok(f"mariadb-install-db {data} --skip-test-db", on="login")
    lab.serve(f"exec mariadbd {data} --skip-grant-tables --socket=/run/lab/login/sql.sock", "login", "sql")
    until(lambda: "ready for connections" in lab.log("login", "sql"), "the database")
    lab.write("/etc/slurm/slurmdbd.conf", DATABASE)
    lab.ok("chmod 600 /etc/slurm/slurmdbd.conf")
    lab.serve("exec slurmdbd -D", "login", "slurmdbd")
    until(lambda: "started" in lab.log("login", "slurmdbd"), "slurmdbd")


def start(lab, accounting=False, settings="", nodes=NODES, gpus=2):
    for program in ("slurmctld", "slurmd", "munged"):
        need_program(program)
    for name in ("login", *nodes):
        lab.add_machine(name)
    lines = "".join(
        f"NodeName={name} CPUs=8 RealMemory=8000 Gres=gpu:{model}:{gpus}\n" for name, model in nodes.items()
    )
    storage = "AccountingStorageType=accounting_storage/slurmdbd\nAccountingStorageHost=login\n" * accounting
    lab.write("/etc/slurm/slurm.conf", lines + CONF + storage + settings)
    gres = (f"NodeName={name} Name=gpu Type={model} File=/run/lab/gpu[0-{gpus - 1}]\n" for name, model in nodes.items())
    lab.write("/etc/slurm/gres.conf", "".join(gres))
    lab.write("/etc/slurm/cgroup.conf", "CgroupPlugin=cgroup/v1\nCgroupMountpoint=/run/lab/cgroup\n")
    lab.write("/run/lab/mail", '#!/bin/sh\necho "$@" >>/tmp/mail\n')
    lab.ok(f"""set -e
        chmod +x /run/lab/mail; mkdir /run/lab/cgroup /run/munge
        for n in $(seq 0 {gpus - 1}); do mknod /run/lab/gpu$n c 240 $n; done
        head -c 128 /dev/urandom >/run/lab/munge.key; chmod 400 /run/lab/munge.key""")
    lab.serve("exec munged -Ff --key-file /run/lab/munge.key --seed-file /run/lab/seed", "login", "munged")
    until(lab.path("/run/munge/munge.socket.2").exists, "munged")
    if accounting:
        _start_accounting(lab)
    lab.serve("exec slurmctld -D", "login", "slurmctld")
    until(lambda: "Running as primary" in lab.log("login", "slurmctld"), "slurmctld")
    for name in nodes:
        lab.serve(f"exec slurmd -D -N {name}", name, "slurmd")
    lab.start_sshd("login", path=SYSTEM_PATH)  # it has no gpuctl
    until(lambda: lab.run("sinfo -hN -p main -o %t").stdout.split() == ["idle"] * len(nodes), "the nodes")
