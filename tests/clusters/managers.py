"""Starts Slurm and Ray. Only `python -m tests.clusters` may, from inside its namespaces."""

import os
import subprocess
import sys
import time

_START_SECONDS = 120

_SLURM_CONF = """
ClusterName=farhand
SlurmctldHost=node01
SlurmUser=root
AuthType=auth/munge
AuthInfo=socket={folder}/munge.socket
StateSaveLocation={folder}/state
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdSpoolDir={folder}/spool-%n
SlurmdPidFile={folder}/%n.pid
MailProg=/bin/true
MpiDefault=none
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU_Memory
DefMemPerCPU=512
SlurmdParameters=config_overrides
PartitionName=all Nodes=ALL Default=YES
"""


def start_slurm(folder, nodes):
    for address in nodes.values():
        # Slurm resolves no name at all on a machine whose one address is 127.0.0.1.
        subprocess.run(["ip", "address", "add", f"{address}/8", "dev", "lo"], check=True)
    lines = [
        f"NodeName={name} Port={6820 + index} CPUs=4 RealMemory=8192\n"
        for index, name in enumerate(nodes)
    ]
    (folder / "slurm.conf").write_text(_SLURM_CONF.format(folder=folder) + "".join(lines))
    # No cgroups are used. Left to choose, slurmd would ask systemd for some all the same.
    (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
    os.environ["SLURM_CONF"] = str(folder / "slurm.conf")
    os.environ["SBATCH_OUTPUT"] = str(folder / "job-%j.out")

    daemons = _Daemons(folder)
    subprocess.run(["mungekey", "--create", f"--keyfile={folder}/munge.key"], check=True)
    daemons.start(
        # It would rather not have its socket in a folder that only its owner can enter.
        *("munged", "--foreground", "--force", f"--socket={folder}/munge.socket"),
        *(f"--{kind}-file={folder}/munge.{kind}" for kind in ("key", "pid", "seed")),
    )
    daemons.wait_for((folder / "munge.socket").exists)
    daemons.start("slurmctld", "-D")
    for name in nodes:
        daemons.start("slurmd", "-D", "-N", name)

    def all_are_idle():
        states = subprocess.run(["sinfo", "-hN", "-o", "%t"], capture_output=True, text=True)
        return states.stdout.split() == ["idle"] * len(nodes)

    daemons.wait_for(all_are_idle)


def start_ray(folder):
    os.environ |= {
        "RAY_AUTH_MODE": "token",
        "RAY_TMPDIR": str(folder),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system, this means "use 127.0.0.1"
        "RAY_enable_worker_prestart": "0",
    }
    # Without this file Ray asks the clouds' metadata servers where it is, statistics or not.
    (folder / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    # It goes in the temporary home folder, where every process here finds it.
    subprocess.run(["ray", "get-auth-token", "--generate"], stdout=subprocess.DEVNULL, check=True)
    subprocess.run(
        [
            *("ray", "start", "--head", "--disable-usage-stats", "--include-dashboard=false"),
            *("--node-ip-address=127.0.0.1", "--num-cpus=4", "--num-gpus=1"),
            "--object-store-memory=100000000",
        ],
        stdout=subprocess.DEVNULL,
        check=True,
        timeout=_START_SECONDS,
    )


class _Daemons:
    """Processes that end with the namespace. Their log is shown if they fail to come up."""

    def __init__(self, folder):
        self._log = folder / "daemons.log"
        self._started = []

    def start(self, *command):
        with self._log.open("a") as log:
            self._started.append(
                subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
            )

    def wait_for(self, is_ready):
        deadline = time.monotonic() + _START_SECONDS
        while not is_ready():
            if time.monotonic() > deadline or any(p.poll() is not None for p in self._started):
                sys.exit(f"Slurm didn't start:\n{self._log.read_text()}")
            time.sleep(0.2)
