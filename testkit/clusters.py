"""Clusters on one machine: Ray, a one-node Slurm, a Kubernetes API server, Prefect workers and network namespaces."""

import getpass
import os
import secrets
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from rolleval.pipeline.cluster import ray_pool
from rolleval.processes.children import HOST, ChildServer, free_port
from testkit.servers import wait_for

# `ray start` either refuses to join a head or replaces 127.0.0.1 by the machine's outer address.
_JOIN_ON_LOOPBACK = f"""
from ray._private import ray_constants, services
from ray.scripts import scripts
ray_constants.ENABLE_RAY_CLUSTER = True
services.get_node_ip_address = lambda *_, **__: "{HOST}"
scripts.main()
"""


@contextmanager
def ray_node(*, head: str | None = None, gpus: int = 0) -> Iterator[ChildServer]:
    """The GPUs are Ray's logical ones."""
    with ChildServer() as server:
        options = ["--num-cpus=1", f"--num-gpus={gpus}", f"--object-store-memory={100 << 20}"]
        if head:
            ray_pool.start_node(server, ["-c", _JOIN_ON_LOOPBACK], [f"--address={head}", *options])
        else:
            ray_pool.start_head(server, options)
        wait_for(server, lambda: ray_pool.has_started(server))
        yield server


@contextmanager
def slurm_cluster() -> Iterator[str]:
    """Yields the value for SLURM_CONF. Its two GPUs are device files that Slurm only counts."""
    with ChildServer() as controller, ChildServer() as node:
        folder = controller.scratch
        user = getpass.getuser()
        (folder / "gres.conf").write_text("Name=gpu File=/dev/null\nName=gpu File=/dev/zero\n")
        settings = f"""
            ClusterName=test SlurmctldHost=localhost({HOST}) SlurmctldPort={controller.port} SlurmdPort={node.port}
            SlurmUser={user} SlurmdUser={user} AuthType=auth/none CredType=cred/none AuthInfo=cred_expire=5
            CommunicationParameters=NoCtldInAddrAny,NoInAddrAny SlurmdParameters=config_overrides
            StateSaveLocation={folder} SlurmdSpoolDir={node.scratch} SlurmctldPidFile={folder}/controller.pid
            SlurmdPidFile={folder}/node.pid ProctrackType=proctrack/linuxproc TaskPlugin=task/none MpiDefault=none
            SelectType=select/cons_tres SelectTypeParameters=CR_CPU GresTypes=gpu ReturnToService=2 MailProg=/bin/true
            SchedulerParameters=sched_interval=1,batch_sched_delay=0
            PreemptType=preempt/partition_prio PreemptMode=REQUEUE
        """.split()
        layout = [
            f"NodeName=localhost NodeAddr={HOST} CPUs=8 RealMemory=16000 Gres=gpu:2",
            "PartitionName=main Nodes=localhost Default=YES PriorityTier=1",
            "PartitionName=urgent Nodes=localhost PriorityTier=2",
        ]
        (folder / "slurm.conf").write_text("\n".join([*settings, *layout]) + "\n")
        environment = {**os.environ, "SLURM_CONF": str(folder / "slurm.conf")}
        for server, daemon in ((controller, "slurmctld"), (node, "slurmd")):
            # The daemons bind to their host name's address, so they get a host name that means loopback.
            server.start(["unshare", "--uts", "sh", "-c", f"hostname localhost && exec {daemon} -D"], environment)
        wait_for(node, lambda: _output(["sinfo", "--noheader", "--format=%t"], environment).strip() == "idle")
        try:
            yield environment["SLURM_CONF"]
        finally:
            _output(["scancel", "--user", user], environment)
            wait_for(node, lambda: not _output(["squeue", "--noheader"], environment).strip())


@contextmanager
def kubernetes_api() -> Iterator[list[str]]:
    """Yields the start of a kubectl command. Nothing schedules or runs pods."""
    with ExitStack() as stack:
        etcd = stack.enter_context(ChildServer())
        api = stack.enter_context(ChildServer())
        clients = f"http://{HOST}:{etcd.port}"
        peers = f"http://{HOST}:{free_port()}"
        urls = [f"--listen-client-urls={clients}", f"--advertise-client-urls={clients}", f"--listen-peer-urls={peers}"]
        etcd.start(["etcd", "--data-dir=data", "--unsafe-no-fsync", *urls], os.environ)
        wait_for(etcd, lambda: etcd.answers("/health"))
        token = secrets.token_hex(16)
        (api.scratch / "tokens.csv").write_text(f"{token},admin,admin,system:masters\n")
        subprocess.run(["openssl", "genrsa", "-out", api.scratch / "key.pem", "2048"], check=True, capture_output=True)
        api.start(
            [
                *("kube-apiserver", f"--etcd-servers={clients}", f"--secure-port={api.port}", "--cert-dir=."),
                *(f"--bind-address={HOST}", f"--advertise-address={HOST}", "--endpoint-reconciler-type=none"),
                *("--token-auth-file=tokens.csv", "--service-cluster-ip-range=10.0.0.0/24"),
                *("--service-account-key-file=key.pem", "--service-account-signing-key-file=key.pem"),
                f"--service-account-issuer=https://{HOST}",
            ],
            os.environ,
        )
        kubectl = ["kubectl", f"--server=https://{HOST}:{api.port}", f"--token={token}", f"--cache-dir={api.scratch}"]
        kubectl += [f"--certificate-authority={api.scratch}/apiserver.crt", f"--kubeconfig={os.devnull}"]
        wait_for(api, lambda: _output([*kubectl, "get", "--raw", "/readyz"], dict(os.environ)) == "ok")
        yield kubectl


@dataclass(frozen=True)
class Host:
    """A network namespace whose one link leads to this machine, and no further."""

    name: str
    gateway: str
    """This machine's address on that link. It is the same for all hosts of one network."""

    def wrap(self, command: Sequence[str]) -> list[str]:
        """Return a command line that runs `command` on this host, under the host's own name."""
        named = ["unshare", "--uts", "sh", "-c", f'hostname {self.name} && exec "$@"', "sh"]
        return ["ip", "netns", "exec", self.name, *named, *command]

    def cut_off(self) -> None:
        """Pull the cable. The host's processes live on, and their peers are told nothing."""
        _ip(f"-netns {self.name} link set uplink down")


@contextmanager
def network_of_hosts(count: int) -> Iterator[list[Host]]:
    """This needs root. The addresses are from the range that RFC 2544 keeps for tests."""
    subnet = f"198.18.{secrets.randbelow(256)}"
    hosts = [Host(f"rolleval{secrets.token_hex(3)}", f"{subnet}.1") for _ in range(count)]
    with ExitStack() as stack:
        for number, host in enumerate(hosts, start=2):
            address = f"{subnet}.{number}"
            _ip(f"netns add {host.name}")
            stack.callback(_ip, f"netns delete {host.name}")
            _ip(f"link add {host.name} type veth peer name uplink netns {host.name}")
            # A namespace, and so its link, outlives its name while it has a connection that is not yet closed.
            stack.callback(_ip, f"link delete {host.name}")
            _ip(f"address add {host.gateway} peer {address} dev {host.name}")
            _ip(f"link set {host.name} up")
            _ip(f"-netns {host.name} address add {address} peer {host.gateway} dev uplink")
            _ip(f"-netns {host.name} link set uplink up")
            _ip(f"-netns {host.name} link set lo up")
        yield hosts


@contextmanager
def prefect_worker(
    pool: str, environment: Mapping[str, str] = {}, *, limit: int | None = None, host: Host | None = None
) -> Iterator[ChildServer]:
    """Yields the worker while it is still starting. It takes `limit` flow runs at once, and is killed with them."""
    with ChildServer() as worker:
        command = [sys.executable, "-m", "prefect", "worker", "start", "--pool", pool]
        if limit:
            command += ["--limit", str(limit)]
        own = {
            # A pool's command may name `python`, as it does for a user who has activated the environment.
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
            "PREFECT_HOME": str(worker.scratch),
            "TMPDIR": str(worker.scratch),
        }
        worker.start(host.wrap(command) if host else command, {**os.environ, **own, **environment})
        try:
            yield worker
        finally:
            _kill_descendants(worker.pid)


def _kill_descendants(pid: int) -> None:
    with suppress(psutil.NoSuchProcess):
        for process in psutil.Process(pid).children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                process.kill()


def _ip(arguments: str) -> None:
    subprocess.run(["ip", *arguments.split()], check=True)


def _output(command: Sequence[str], environment: dict[str, str]) -> str:
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=60, check=False).stdout
