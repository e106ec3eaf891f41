"""Create or update a watch file's work pool, deployments and automations. What is paused stays paused."""

import logging
from collections.abc import Mapping
from contextlib import suppress
from datetime import timedelta
from importlib.metadata import version
from typing import Any
from uuid import UUID

from prefect import get_client
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.actions import DeploymentScheduleCreate, WorkPoolCreate, WorkPoolUpdate
from prefect.client.schemas.objects import ConcurrencyLimitStrategy, ConcurrencyOptions, StateType
from prefect.client.schemas.responses import DeploymentResponse
from prefect.client.schemas.schedules import CronSchedule
from prefect.events.actions import ChangeFlowRunState
from prefect.events.schemas.automations import AutomationCore, EventTrigger, Posture
from prefect.exceptions import ObjectNotFound, PrefectHTTPStatusError
from pydantic import ValidationError

from rolleval.command_results import Deployed
from rolleval.config import Options
from rolleval.errors import InputError
from rolleval.flows.dispatch import PART_TAG, deployment_title
from rolleval.flows.endings import PAUSED_EVENT
from rolleval.flows.prefect_api import HEARTBEAT_SECONDS, TAG
from rolleval.flows.ui import announce_viewer, ui_link
from rolleval.service import forms
from rolleval.service.pools import Pool
from rolleval.service.watch import Watch
from rolleval.service.watch_fields import PartJob
from rolleval.service.watch_file import FILE_VARIABLE
from rolleval.text import excerpt

log = logging.getLogger(__name__)

_OWNER_VARIABLE = "ROLLEVAL_POOL_OF"
"""In a job template, this names the watch file for whose parts rolleval has made the pool."""
_SCHEDULE_SLUG = "watch-file"
_DEPLOYMENTS: dict[str, tuple[type[Options], str]] = {
    "evaluate": (forms.EvaluateForm, "Evaluate one model, asking only for the answers that the store lacks."),
    "roll": (forms.RollForm, "Look for new rows, evaluate each listed model on them, and update the leaderboard."),
    "rescore": (forms.RescoreForm, "Score a run again from its stored replies, perhaps with a judge."),
}

_CRASHED_AFTER = timedelta(seconds=75)
_RESUMED_AFTER = timedelta(seconds=90)
_SIGNS_OF_LIFE = (
    *("heartbeat", "Completed", "Failed", "Cancelled"),
    *("Scheduled", "AwaitingRetry", "Pending", "Paused", "Suspended"),
)


def deploy(
    watch: Watch,
    pool: Pool,
    pool_name: str,
    environment: Mapping[str, str] = {},
    *,
    viewer_url: str | None = None,
    part_pools: Mapping[str, Pool] = {},
) -> Deployed:
    """Deploy the three flows, and the flow `part` for each work pool that the watch file names.

    Each deployment is called after the watch file and its flow, such as `team-roll`. `part_pools` has the definitions
    of the named pools, in case they do not exist.
    """
    if pool_name in watch.pools:
        raise InputError(
            f"{watch.path}: the work pool {pool_name} is that of the rolls, which would hold the slots that their "
            "parts wait for. Give pool another name."
        )
    cron = _cron_of(watch)
    settings = {"PREFECT_FLOWS_HEARTBEAT_FREQUENCY": str(HEARTBEAT_SECONDS), "DO_NOT_TRACK": "1", **environment}
    settings[FILE_VARIABLE] = pool.watch_file or str(watch.path or "")
    try:
        with get_client(sync_client=True) as client:
            _apply_pool(client, pool, pool_name, settings)
            apply_automations(client)
            ids = dict(_apply_deployment(client, watch, pool_name, flow, cron) for flow in _DEPLOYMENTS)
            for name, definition in part_pools.items():
                of_parts = settings | {FILE_VARIABLE: definition.watch_file or str(watch.path)}
                ids.update([_apply_part_deployment(client, watch, name, definition, of_parts)])
            if viewer_url:
                for store in watch.stores:
                    announce_viewer(store, viewer_url)
    except PrefectHTTPStatusError as error:
        raise InputError(f"the Prefect server refused the deployment: {excerpt(error.response.text)}") from None
    return Deployed(
        work_pool=pool_name,
        deployments={name: ui_link("deployment", uuid) for name, uuid in ids.items()},
        schedule=watch.fields.schedule and f"{watch.fields.schedule.cron} ({watch.fields.schedule.timezone})",
    )


def _cron_of(watch: Watch) -> CronSchedule | None:
    try:
        return CronSchedule(**watch.fields.schedule.model_dump()) if watch.fields.schedule else None
    except ValidationError as error:
        raise InputError(f"{watch.path}: Prefect does not take the schedule: {error.errors()[0]['msg']}") from None


def _apply_pool(client: SyncPrefectClient, pool: Pool, name: str, environment: dict[str, str]) -> None:
    fields = pool.model_dump(include={"description", "concurrency_limit"})
    fields["base_job_template"] = pool.job_template(environment)
    try:
        known = client.read_work_pool(name)
    except ObjectNotFound:
        client.create_work_pool(WorkPoolCreate(name=name, type=pool.type, **fields))
        return
    if known.type != pool.type:
        raise InputError(f"the work pool {name} is of the type {known.type}: delete it, or give another --pool-name")
    client.update_work_pool(name, WorkPoolUpdate(**fields))


def _apply_deployment(
    client: SyncPrefectClient,
    watch: Watch,
    pool_name: str,
    name: str,
    cron: CronSchedule | None,
) -> tuple[str, UUID]:
    form, description = _DEPLOYMENTS[name]
    title = f"{watch.name}-{name}"
    is_roll = name == "roll"
    cancel_new = ConcurrencyOptions(collision_strategy=ConcurrencyLimitStrategy.CANCEL_NEW)
    known = None
    with suppress(ObjectNotFound):
        known = client.read_deployment_by_name(f"{name}/{title}")
    return f"{name}/{title}", client.create_deployment(
        client.create_flow_from_name(name),
        title,
        version=version("rolleval"),
        description=description,
        entrypoint=f"rolleval.flows.form_flows.{name}",
        work_pool_name=pool_name,
        tags=[TAG],
        paused=bool(known and known.paused),
        schedules=_schedules(cron if is_roll else None, known),
        parameters=forms.parameters_of(form, watch),
        parameter_openapi_schema=forms.schema_of(form, watch),
        enforce_parameter_schema=True,
        # A roll that overlaps another is cancelled, since the next scheduled one does whatever it would have done.
        concurrency_limit=1 if is_roll else None,
        concurrency_options=cancel_new if is_roll else None,
    )


def _apply_part_deployment(
    client: SyncPrefectClient, watch: Watch, pool_name: str, definition: Pool, environment: dict[str, str]
) -> tuple[str, UUID]:
    title = deployment_title(watch.name, pool_name)
    job_variables = _prepare_part_pool(client, watch, pool_name, definition, environment)
    return f"part/{title}", client.create_deployment(
        client.create_flow_from_name("part"),
        title,
        version=version("rolleval"),
        description="One job part of a run. Rolls and the form start these, and run them again if they crash.",
        entrypoint="rolleval.flows.part.part",
        work_pool_name=pool_name,
        # Without the usual tag, no automation resumes a part that its parent starts again.
        tags=[PART_TAG],
        job_variables=job_variables,
        parameter_openapi_schema=PartJob.model_json_schema(),
        enforce_parameter_schema=True,
    )


def _prepare_part_pool(
    client: SyncPrefectClient, watch: Watch, name: str, definition: Pool, environment: dict[str, str]
) -> dict[str, Any]:
    """Make or update a pool of ours, or leave another's as it is. Return the job variables that its parts need."""
    template = None
    with suppress(ObjectNotFound):
        template = client.read_work_pool(name).base_job_template
    stated = template.get("job_configuration", {}).get("env") if template else None
    owner = stated.get(_OWNER_VARIABLE) if isinstance(stated, dict) else None
    if template is None or owner == watch.name:
        _apply_pool(client, definition, name, environment | {_OWNER_VARIABLE: watch.name})
        return {}
    if isinstance(stated, dict) and FILE_VARIABLE in stated:
        if stated[FILE_VARIABLE] == environment[FILE_VARIABLE] and not owner:
            return {}
        raise InputError(
            f"{watch.path}: the jobs of the work pool {name} read another watch file, {stated[FILE_VARIABLE]}. "
            "Give pool another name."
        )
    if "env" in template.get("variables", {}).get("properties", {}):
        return {"env": environment}
    log.warning("The work pool %s takes no variables, so set %s in its jobs' environment.", name, FILE_VARIABLE)
    return {}


def _schedules(cron: CronSchedule | None, known: DeploymentResponse | None) -> list[DeploymentScheduleCreate]:
    """Return the watch file's schedule, together with any that were added in Prefect's UI."""
    earlier = known.schedules if known else []
    kept = [
        DeploymentScheduleCreate(
            schedule=entry.schedule, active=entry.active, parameters=entry.parameters, slug=entry.slug
        )
        for entry in earlier
        if entry.slug != _SCHEDULE_SLUG and entry.schedule
    ]
    if not cron:
        return kept
    is_active = all(entry.active for entry in earlier if entry.slug == _SCHEDULE_SLUG)
    return [DeploymentScheduleCreate(schedule=cron, active=is_active, slug=_SCHEDULE_SLUG), *kept]


def apply_automations(client: SyncPrefectClient) -> None:
    """Tell the Prefect server what to do when a flow run's heartbeats stop, or the run would stay Running for ever."""
    has_our_tag = {"prefect.resource.role": "tag", "prefect.resource.id": f"prefect.tag.{TAG}"}
    crash = ChangeFlowRunState(state=StateType.CRASHED, message="Its heartbeats stopped.")
    resume = ChangeFlowRunState(state=StateType.SCHEDULED, name="AwaitingRetry", message="Resuming after a crash.")
    for automation in (
        _on_silence("mark a silent run as crashed", [has_our_tag], (*_SIGNS_OF_LIFE, "Crashed"), _CRASHED_AFTER, crash),
        # A run that crashes before its first heartbeat would do so again, and is left alone.
        _on_silence(
            "resume a crashed run",
            [has_our_tag, {"prefect.resource.role": "deployment"}],
            (*_SIGNS_OF_LIFE, "Cancelling"),
            _RESUMED_AFTER,
            resume,
        ),
    ):
        known = client.read_automations_by_name(automation.name)
        if not known:
            client.create_automation(automation)
        elif (known[0].trigger, known[0].actions) != (automation.trigger, automation.actions):
            # Only a changed one is updated, since an update makes the server forget the heartbeats that it waits for.
            client.update_automation(known[0].id, automation.model_copy(update={"enabled": known[0].enabled}))


def _on_silence(
    name: str, related: list[dict[str, str]], expected: tuple[str, ...], within: timedelta, action: ChangeFlowRunState
) -> AutomationCore:
    trigger = {
        "match": {"prefect.resource.id": "prefect.flow-run.*"},
        "match_related": related,
        "after": {"prefect.flow-run.heartbeat"},
        "expect": {PAUSED_EVENT, *(f"prefect.flow-run.{event}" for event in expected)},
        "for_each": {"prefect.resource.id"},
        "posture": Posture.Proactive,
        "threshold": 1,
        "within": within,
    }
    return AutomationCore(name=f"rolleval: {name}", trigger=EventTrigger.model_validate(trigger), actions=[action])
