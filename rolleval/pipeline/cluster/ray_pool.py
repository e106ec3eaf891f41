"""Join or start a Ray cluster, and evaluate units on it. Each goes whole to a worker that `ActorPool` has free."""

import json
import logging
import os
import secrets
import site
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, wait
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from importlib.metadata import version
from typing import Any

from rolleval.budget import Role
from rolleval.config import Part
from rolleval.control import Control, total_of
from rolleval.errors import InputError, RollevalError, WorkerLostError
from rolleval.models.local.shape import shape_of
from rolleval.models.local.sizing import Cards, gpus_for_a_server, installed_gpu_gibibytes
from rolleval.models.model import Model, share_of_limits
from rolleval.models.retries import Workload
from rolleval.pipeline.cluster.ray_worker import BudgetKeeper, Worker, WorkerStatus, what_a_node_lacks
from rolleval.pipeline.unit import Unit, UnitResult
from rolleval.processes.children import HOST, ChildServer, environment_without_keys, free_port
from rolleval.processes.runtime import changed_environment, on_a_thread
from rolleval.runs.run import Run
from rolleval.text import counted, excerpt

log = logging.getLogger(__name__)

_STARTUP_SECONDS = 300
_CONNECT_SECONDS = 10
# Ray reads its token once in a process, so every cluster that this process starts has the same one.
_TOKEN = secrets.token_hex(32)

UNITS_A_WORKER = 3
"""While a worker scores one unit and waits for the last replies of another, a third keeps its endpoint busy."""
MAX_RESTARTS = 3

_TICK_SECONDS = 0.1
_REPORT_SECONDS = 60
_CLOSING_SECONDS = 60
_OTHER_CALLS = 4

LOOPBACK_ONLY = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}
"""Without the first variable, which it reads on import, Ray replaces 127.0.0.1 by the machine's outer address."""

_STARTED = "This command will now block"


@contextmanager
def ray_cluster(address: str) -> Iterator[Any]:
    """Connect to a cluster, and yield the module `ray`."""
    with ExitStack() as stack:
        options: dict[str, Any] = {"logging_level": logging.ERROR, "log_to_driver": False}
        quiet = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0"}
        # Ray's own handler would abort the process on SIGTERM, before the answers are saved.
        quiet["RAY_DISABLE_FAILURE_SIGNAL_HANDLER"] = "1"
        stack.enter_context(changed_environment(quiet))
        if address == "local":
            # Ray runs whatever it is sent, so other users of this machine are kept out by a token.
            token = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": os.environ.get("RAY_AUTH_TOKEN") or _TOKEN}
            stack.enter_context(changed_environment(LOOPBACK_ONLY | token))
            address = _start_head(stack.enter_context(ChildServer()))
            options["runtime_env"] = {"env_vars": worker_environment()}
        elif address != "auto":
            _check_listening(address)

        import ray

        if not ray.is_initialized():
            try:
                ray.init(address, **options)
            except Exception as error:  # Ray's errors have no common base class.
                raise InputError(f"--ray: cannot join the cluster at {address}: {excerpt(str(error), 300)}") from error
            stack.callback(ray.shutdown)
        yield ray


@dataclass(frozen=True)
class Slot:
    """The node, and the number of its GPUs, on which one worker runs."""

    node_id: str
    address: str
    gpus: int


def slots_for(nodes: Sequence[Mapping[str, Any]], model: Model, gibibytes: Mapping[str, float]) -> list[Slot]:
    """Make a slot of each group of GPUs or, for an API or a cluster without GPUs, of each node.

    `gibibytes` has the memory of one GPU by the id of its node. A node that cannot hold the model is left out.
    """
    weights = model.record.weights
    if not (weights and _with_gpus(nodes)):
        alive = [node for node in nodes if node["Alive"]]
        # A head that offers no CPUs is there only to coordinate.
        working = [node for node in alive if node["Resources"].get("CPU")] or alive
        most = None if model.is_local else model.limits.concurrency
        return [Slot(node["NodeID"], node["NodeManagerAddress"], 0) for node in working[:most]]
    shape = shape_of(weights, model.server)
    slots = []
    refusals = []
    for node in _with_gpus(nodes):
        cards = Cards(int(node["Resources"]["GPU"]), gibibytes.get(node["NodeID"], 0))
        try:
            group = gpus_for_a_server(shape, cards, model.server)
        except InputError as error:
            refusals.append((cards, f"On {node['NodeManagerAddress']}, {error}"))
        else:
            slots += [Slot(node["NodeID"], node["NodeManagerAddress"], group)] * (cards.gpus // group)
    if not slots:
        _, of_the_largest = max(refusals)
        raise InputError(f"no Ray node can hold {model.record.name}. {of_the_largest}")
    for _, refusal in refusals:
        log.warning("A Ray node is left out. %s", refusal)
    return slots


def _with_gpus(nodes: Sequence[Mapping[str, Any]]) -> list[Mapping[str, Any]]:
    return [node for node in nodes if node["Alive"] and node["Resources"].get("GPU", 0) >= 1]


def _start_head(server: ChildServer) -> str:
    start_head(server)
    deadline = time.monotonic() + _STARTUP_SECONDS
    while not has_started(server):
        if server.has_exited or time.monotonic() > deadline:
            raise RollevalError(f"the local Ray cluster did not start. {server.why_it_exited()}")
        time.sleep(0.2)
    return f"{HOST}:{server.port}"


def _check_listening(address: str) -> None:
    """Fail at once if nothing listens at the address, which Ray itself would keep trying for minutes."""
    host, _, port = address.removeprefix("ray://").rpartition(":")
    try:
        socket.create_connection((host.strip("[]"), int(port)), _CONNECT_SECONDS).close()
    except (OSError, ValueError, OverflowError) as error:
        raise InputError(
            f"--ray takes local, auto or a head's HOST:PORT, and {address} does not answer: {error}"
        ) from None


@dataclass(eq=False)
class _Member:
    """What the driver knows of one worker."""

    name: str
    address: str
    actor: Any
    status: WorkerStatus | None = None
    """The latest status of the process that takes units. It is None until one is ready, and while it restarts."""
    is_gone: bool = False


@dataclass(eq=False)
class _Place:
    """Room for one unit in one process of a worker. The pool holds these, since it lends each member out only once."""

    member: _Member
    process: str

    @property
    def is_open(self) -> bool:
        return self.member.status is not None and self.member.status.process == self.process


class RayPool:
    """Ray restarts a worker that dies, on another node if it can. The units that it held fail, and are retried."""

    def __init__(self, run: Run, control: Control) -> None:
        self._run = run
        self._control = control
        self._stop = control.stop
        self._stack = ExitStack()
        self._members: list[_Member] = []
        self._watchers: list[Future[None]] = []
        self._latest: dict[str, WorkerStatus] = {}
        """The latest status of each worker's process, including those that have died."""
        self._dead: set[str] = set()
        self._changed = threading.Condition()
        self._is_over = threading.Event()
        self._keeper: Any = None
        self._counts_before = dict(control.progress.by_role)
        self._verdicts_before = control.progress.to_ask_by_role["judge"]
        self._left_before = control.budget.left

    def start(self, address: str, workloads: Mapping[Role, Workload], most_workers: int) -> None:
        """Join the cluster, and return once a worker is ready or the run is stopped."""
        self._control.progress.phase = "joining"
        # Ray reads some environment variables on import, so `ray_cluster` sets them first and then yields the module.
        self._ray = self._stack.enter_context(ray_cluster(address))
        self._pool = self._ray.util.ActorPool([])
        nodes = self._ray.nodes()
        slots = slots_for(nodes, self._run.model, self._gpu_gibibytes(nodes))[:most_workers]
        self._check_nodes(slots)
        self._control.progress.phase = "loading"
        budget = self._control.budget
        if budget.is_capped:
            here = self._options_on(self._ray.get_runtime_context().get_node_id())
            self._keeper = self._ray.remote(BudgetKeeper).options(**here).remote(budget.left)
        for number, slot in enumerate(slots, 1):
            actor = self._start_worker(slot, Part(number, len(slots)), workloads)
            self._members.append(_Member(f"{slot.address} #{number}", slot.address, actor))
        self._watchers = [on_a_thread(partial(self._watch, member)) for member in self._members]
        with self._changed:
            while not (self._pool.has_free() or self._stop.is_set):
                self._changed.wait(_TICK_SECONDS)

    def evaluate(self, unit: Unit, is_repeat: bool, on_taken: Callable[[], None]) -> UnitResult | None:
        """Have a worker evaluate a unit. Returns None if the run is stopped before one is free."""
        place = self._free_place()
        if not place:
            return None
        on_taken()
        try:
            outcome = self._ray.get(place.member.actor.evaluate.remote(unit, is_repeat))
        except self._ray.exceptions.RayActorError as error:
            outcome = WorkerLostError(excerpt(str(error), 160))
        finally:
            with self._changed:
                self._pool.push(place)
                self._changed.notify_all()
        if isinstance(outcome, WorkerLostError):
            self._on_lost(place.member, place.process, str(outcome))
        if isinstance(outcome, Exception):
            raise outcome
        result: UnitResult = outcome
        return result

    def review_answers(self) -> bool:
        """Do what `Askers.review_answers` does on every worker, and bring the counts up to date."""
        is_revised = False
        for member in self._members:
            if member.status:
                with suppress(self._ray.exceptions.RayError):
                    is_revised |= self._ray.get(member.actor.review_answers.remote())
                    self._take_status(member, self._ray.get(member.actor.report.remote()))
        return is_revised

    def close(self) -> None:
        """End the workers with their servers, and charge what they have spent to this process's budget."""
        self._is_over.set()
        with self._stack:
            wait(self._watchers, _CLOSING_SECONDS)
            # A worker that never started has no model server to stop.
            closing = [member.actor.close.remote() for member in self._members if member.status]
            if closing:
                self._ray.wait(closing, num_returns=len(closing), timeout=_CLOSING_SECONDS)
            for member in self._members:
                self._ray.kill(member.actor)
            if self._keeper:
                left, lost = self._ray.get(self._keeper.balance.remote())
                self._control.budget.spend(self._left_before - left)
                self._control.budget.lost += lost
                self._ray.kill(self._keeper)

    def _gpu_gibibytes(self, nodes: Sequence[Mapping[str, Any]]) -> dict[str, float]:
        """Ask the nodes for their GPUs' memory, which Ray does not record."""
        ask = self._ray.remote(installed_gpu_gibibytes)
        node_ids = [node["NodeID"] for node in _with_gpus(nodes)] if self._run.model.is_local else []
        answers = {node_id: ask.options(**self._options_on(node_id)).remote() for node_id in node_ids}
        gibibytes = {}
        for node_id, answer in answers.items():
            # The check of the nodes comes next, and says why one cannot run rolleval.
            with suppress(self._ray.exceptions.RayError):
                gibibytes[node_id] = self._ray.get(answer)
        return gibibytes

    def _check_nodes(self, slots: list[Slot]) -> None:
        nodes = {slot.node_id: slot.address for slot in slots}
        check = self._ray.remote(what_a_node_lacks)
        facts = (version("rolleval"), self._run.store.uri, self._run.id)
        answers = {node_id: check.options(**self._options_on(node_id)).remote(*facts) for node_id in nodes}
        for node_id, answer in answers.items():
            try:
                problem = self._ray.get(answer)
            except self._ray.exceptions.RayError as error:
                problem = f"cannot run rolleval: {excerpt(str(error).strip().splitlines()[-1], 200)}"
            if problem:
                raise InputError(f"the Ray node {nodes[node_id]} {problem}")
        log.info("Ray: %s on %s.", counted(len(slots), "worker"), counted(len(nodes), "node"))

    def _start_worker(self, slot: Slot, part: Part, workloads: Mapping[Role, Workload]) -> Any:
        run = self._run
        budget = self._control.budget
        shares = [(_share_of(model, part), workloads[model.role]) for model in run.models if model.role in workloads]
        # A share of an API's limits can move to any node, while a model server needs its own GPUs.
        options = self._options_on(slot.node_id, may_move=not run.model.is_local)
        options |= {"num_gpus": slot.gpus, "max_restarts": MAX_RESTARTS}
        options |= {"max_concurrency": UNITS_A_WORKER + _OTHER_CALLS}
        driver = (self._control.started_at, budget.tightest.cap, budget.markups)
        return self._ray.remote(Worker).options(**options).remote(run.without_options(), shares, driver, self._keeper)

    def _options_on(self, node_id: str, *, may_move: bool = False) -> dict[str, Any]:
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        # Ray puts an actor that asks for no resource at all on a random node, so ours ask for a little memory.
        strategy = NodeAffinitySchedulingStrategy(node_id, soft=may_move)
        return {"num_cpus": 0, "memory": 1 << 20, "scheduling_strategy": strategy}

    def _free_place(self) -> _Place | None:
        with self._changed:
            while not self._stop.is_set:
                place: _Place | None = self._pool.pop_idle()
                if place and place.is_open:
                    return place
                if not place:
                    self._changed.wait(_TICK_SECONDS)
        return None

    def _watch(self, member: _Member) -> None:
        """Pass the stop on to a worker and take its status, until the pool closes or the worker is gone for good."""
        stop = self._stop
        # Ray holds this call while the worker restarts, and fails it only when the worker is gone for good.
        report = member.actor.report.options(max_task_retries=-1)
        while not self._is_over.wait(_TICK_SECONDS):
            grace = 0 if stop.is_urgent else stop.waits_until - time.monotonic()
            pending = report.remote(stop.cause, grace, stop.skips_scoring)
            silent_since = time.monotonic()
            while not self._ray.wait([pending], timeout=_TICK_SECONDS)[0]:
                if self._is_over.is_set():
                    return
                if time.monotonic() - silent_since > _REPORT_SECONDS:
                    silent_since = time.monotonic()
                    log.info("Waiting for a worker on %s. Is another job holding its GPUs?", member.address)
            try:
                self._take_status(member, self._ray.get(pending))
            except self._ray.exceptions.RayError as error:
                member.is_gone = True
                if member.status:
                    self._on_lost(member, member.status.process, str(error))
                if all(other.is_gone for other in self._members):
                    stop.request(f"Every Ray worker was lost. The last: {excerpt(str(error), 300)}")
                return

    def _take_status(self, member: _Member, status: WorkerStatus) -> None:
        for level, notice in status.notices:
            log.log(level, "%s: %s", member.address, notice)
        with self._changed:
            known = self._latest.get(status.process)
            # Two threads ask for reports, so an older one may arrive later.
            if known and (known.is_server_gone or _progress_of(status) < _progress_of(known)):
                return
            # Once one server has come up, the model and the settings are sound, and a failure is that node's alone.
            has_one_come_up = any(other.is_ready for other in self._latest.values()) or bool(self._dead)
            self._latest[status.process] = status
            if status.stop_reason and status.is_server_gone and has_one_come_up:
                self._on_lost(member, status.process, status.stop_reason.text)
                self._ray.kill(member.actor, no_restart=False)
            elif status.stop_reason:
                self._control.budget.tightest.is_spent |= status.is_cap_spent
                self._stop.request(status.stop_reason, is_bad_input=status.is_bad_input)
            if status.is_ready and status.process not in self._dead:
                self._admit(member, status)
            self._add_up()

    def _admit(self, member: _Member, status: WorkerStatus) -> None:
        earlier = member.status
        if earlier and earlier.process != status.process:
            self._on_lost(member, earlier.process, "It has been restarted.")
        is_new = member.status is None
        member.status = status
        if is_new:
            for _ in range(UNITS_A_WORKER):
                self._pool.push(_Place(member, status.process))
            self._changed.notify_all()

    def _on_lost(self, member: _Member, process: str, reason: str) -> None:
        with self._changed:
            if process in self._dead:
                return
            self._dead.add(process)
            if member.status and member.status.process == process:
                member.status = None
        if self._keeper:
            self._keeper.abandon.remote(process)
        log.warning("A worker on %s was lost; its units go on elsewhere. %s", member.address, excerpt(reason, 160))

    def _add_up(self) -> None:
        progress = self._control.progress
        statuses = self._latest.values()
        for role, before in self._counts_before.items():
            progress.by_role[role] = total_of([before, *(status.counts[role] for status in statuses)])
        progress.to_ask_by_role["judge"] = self._verdicts_before + sum(status.verdicts_to_ask for status in statuses)
        live = {member.name: member.status for member in self._members if member.status}
        progress.workers = {name: total_of(status.counts.values()) for name, status in live.items()}
        progress.in_flight_by_role["model"] = sum(status.in_flight for status in live.values())
        progress.waits["model"] = next((status.wait for status in live.values() if status.wait), None)
        progress.is_stopping = self._stop.is_set


def _progress_of(status: WorkerStatus) -> int:
    counts = total_of(status.counts.values())
    return counts.done + counts.failed


def _share_of(model: Model, part: Part) -> Model:
    """Give a worker its share of an API's limits, and the secrets, since it lacks the driver's environment."""
    if model.is_local:
        return model
    return replace(
        model, limits=share_of_limits(model.limits, part), resolved_access=model.access(), sharers=part.count
    )


def start_head(server: ChildServer, options: Sequence[str] = ()) -> None:
    """Start a head node that listens at `server.port`."""
    head = ["--head", f"--port={server.port}", f"--ray-client-server-port={free_port()}", "--include-dashboard=false"]
    start_node(server, ["-m", "ray.scripts.scripts"], [*head, f"--temp-dir={server.scratch}", *options])


def start_node(server: ChildServer, program: Sequence[str], options: Sequence[str]) -> None:
    # Even with usage statistics off, Ray asks cloud metadata addresses unless this file is in its home folder.
    (server.scratch / "ray_bootstrap_config.yaml").write_text(json.dumps({"max_workers": 0}))
    # Port 0 lets each worker take a free port, where the default range would clash with another Ray's.
    ports = ["--min-worker-port=0", "--max-worker-port=0", f"--dashboard-agent-listen-port={free_port()}"]
    command = [sys.executable, *program, "start", "--block", f"--node-ip-address={HOST}"]
    scratch_home = {"HOME": str(server.scratch), "PYTHONUSERBASE": site.getuserbase(), "PYTHONUNBUFFERED": "1"}
    # The workers write to the store, so they keep the AWS keys.
    aws = {name: value for name, value in os.environ.items() if name.startswith("AWS_")}
    server.start([*command, *ports, *options], {**environment_without_keys(), **aws, **LOOPBACK_ONLY, **scratch_home})


def has_started(server: ChildServer) -> bool:
    return any(_STARTED in line for line in server.log_lines())


def worker_environment() -> dict[str, str]:
    """Return the variables that give workers the user's home folder back, with its model cache and AWS profile."""
    return {"HOME": os.path.expanduser("~")}  # noqa: PTH111
