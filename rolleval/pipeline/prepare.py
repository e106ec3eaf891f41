"""Turn what a user asks for into a `Run`. Bad input is refused here, before Prefect starts and before any request."""

import logging
import os
import platform
import re
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime
from importlib.metadata import PackageNotFoundError, version
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from pydantic import SecretStr

from rolleval.advice import StoppedError, option_name
from rolleval.config import (
    ClusterOptions,
    CostOptions,
    JudgeOptions,
    Limits,
    RunConfig,
    ServerOptions,
    flag_of,
    validated,
)
from rolleval.datasets.benchmark import Benchmark
from rolleval.datasets.catalog import benchmark_named
from rolleval.datasets.late_targets import LateTargets, read_late_targets
from rolleval.datasets.pinning import PinnedBenchmark
from rolleval.datasets.protocols import protocol_named, under_protocol
from rolleval.datasets.sources import check_before_pinning, chosen_benchmarks, resolve, select, source_location
from rolleval.errors import InputError, install_hint
from rolleval.models.identity import has_identity, identify, identity_of
from rolleval.models.local.backends import choose_backend
from rolleval.models.local.checkpoints import TrainingStep
from rolleval.models.local.server import start_early
from rolleval.models.model import Model
from rolleval.models.prices import listed_price, stated_price
from rolleval.pipeline.migration import migrate_model, migrated_run
from rolleval.pipeline.selection import most_rows
from rolleval.results import Prompting, StopReason
from rolleval.runs.division import as_one_run
from rolleval.runs.methods import check_method, check_rows, fitted_to_its_model, settings_for
from rolleval.runs.run import (
    Run,
    known_api_keys,
    open_run,
    openai_api_key,
    refuse_stated_secrets,
    usual_judge_api_key,
    without_secrets,
)
from rolleval.scoring.judge import read_judge_prompt
from rolleval.scoring.score_warnings import contradictions
from rolleval.secrets import is_same_url
from rolleval.store import legacy, runs
from rolleval.store.answers import current_epoch
from rolleval.store.files import Store, open_store, unique_name
from rolleval.store.manifest import (
    Card,
    JudgeRecord,
    Manifest,
    ModelRecord,
    Sampling,
    ScoringConfig,
    Settings,
    judge_facts,
    run_digest,
)
from rolleval.text import counted

log = logging.getLogger(__name__)

ATTEMPT_OPTIONS = (
    *(*Limits.model_fields, *CostOptions.model_fields, *ClusterOptions.model_fields),
    *("api_url", "api_key", "api_key_command", "header", "stream", "same_model", "mlflow"),
    *("judge_api_key", "judge_api_key_command", "judge_header", "judge_stream", "judge_price"),
    *("tensor_parallel", "server_command", "server_args"),
)
"""The options that may differ between the attempts at one run, provided that the model's identity stays."""

_PACKAGES = ("rolleval", "prefect", "openai", "pyarrow")
_LOCAL_PACKAGES = ("transformers", "torch")


def new_run(config: RunConfig, checkpoint: TrainingStep | None = None, listed_as: tuple[str, str] | None = None) -> Run:
    """Record a new run, or join the unfinished one that another job part of the same command has begun.

    `listed_as` has the name of the run's config file, and the model's name there, by which `leaderboard` finds the run.
    """
    run = draft_run(config, checkpoint=checkpoint)
    if listed_as:
        file_name, model_name = listed_as
        card = Card(file=file_name, models={run.id: model_name})
        run = replace(run, manifest=run.manifest.model_copy(update={"card": card}))
    if config.part:
        run = shared_run(run, config)
    record_run(run)
    announce(run, config.model)
    return run


def announce(run: Run, name: str) -> None:
    rows = f"{'at most ' if run.manifest.sampling else ''}{counted(run.manifest.rows, 'row')}"
    log.info("Run %s: %s on %s.", run.id, name, rows)
    for contradiction in contradictions(run):
        log.warning("%s", contradiction)


def draft_run(
    config: RunConfig,
    *,
    will_ask: bool = True,
    pinned: Sequence[PinnedBenchmark] | None = None,
    checkpoint: TrainingStep | None = None,
    model: ModelRecord | None = None,
) -> Run:
    """Check a config, and find its model and pin its rows unless they are given.

    The run is not recorded, so a dry run ends here.
    """
    config = as_one_run(config)
    protocol = protocol_named(config.protocol)
    config = under_protocol(config, protocol)
    refuse_stated_secrets(config)
    chosen = chosen_benchmarks(config)
    check_before_pinning(config, protocol)
    check_method(config, chosen)
    if config.constrain and "structured_outputs" in config.extra_body:
        raise InputError("--constrain sets structured_outputs, so --extra-body must not")
    for name in ("header", "api_key_command"):
        if getattr(config, name) and not config.api_url:
            raise InputError(f"{flag_of(name)} needs --api-url")
    store = Store(config.store)
    server = ServerOptions.of(config)
    config = without_secrets(config)
    judge = _draft_judge(store, config, chosen, will_ask=will_ask)
    if not (config.api_url or model) and will_ask:
        server = choose_backend(server, ray=config.ray, constrain=config.constrain)
    elif config.api_url and not (judge and judge.model.weights):
        _refuse_server_options(server)
    settings = settings_for(config, protocol)
    model = model or identify(config.model, config.api_url, config.model_id, server, settings.max_tokens)
    migrate_model(store, model, server)
    if checkpoint:
        model = model.model_copy(update=checkpoint._asdict())
    elif config.tensorboard or config.wandb:
        raise InputError("--tensorboard and --wandb log scores by step, so they need a --model like 'out/checkpoint-*'")
    locations = {"store": store.uri, "data": {name: source_location(path) for name, path in config.data.items()}}
    manifest = Manifest(
        run_id=unique_name(),
        created_at=datetime.now(UTC),
        versions=installed_versions(_LOCAL_PACKAGES if server.backend == "transformers" else ()),
        model=model,
        kind="completion" if config.completions or config.method == "text" else "chat",
        settings=settings,
        epoch=_epoch_for(store, model, is_fresh=config.fresh),
        protocol=protocol,
        prompting=Prompting(**config.model_dump(include=set(Prompting.model_fields))),
        marking=ScoringConfig(judge=judge, cutoff=config.cutoff),
        benchmarks=[],
        sampling=Sampling(precision=config.precision, seed=config.seed) if config.precision else None,
        price=stated_price(config.price) or listed_price(config.model, config.api_url),
        config=config.model_dump(mode="json") | {"backend": server.backend} | locations,
    )
    # The rows come last, since reading them may take minutes.
    manifest = _with_api_key_rules(manifest, config)
    run = fitted_to_its_model(open_run(store, manifest, attempt_options(config)))
    if will_ask:
        check_attempt(run, run.models)
        if not config.ray and (config.fresh or not store.list(f"answers/{model.folder}")):
            start_early(run.model)
    store = open_store(config.store, create=True)
    benchmarks = select(store, config, protocol, pinned or resolve(store, config))
    check_rows(store, config.method, benchmarks)
    if config.precision:
        benchmarks = [b.model_copy(update={"sampled": most_rows(b.population, config.precision)}) for b in benchmarks]
    run = replace(run, store=store, manifest=run.manifest.model_copy(update={"benchmarks": benchmarks}))
    for one in run.models:
        migrate_model(store, one.record, one.server, draft=run)
    return run


def _epoch_for(store: Store, model: ModelRecord, *, is_fresh: bool) -> int:
    epoch = current_epoch(store, model.folder)
    return epoch + 1 if is_fresh else epoch


def _with_api_key_rules(manifest: Manifest, config: RunConfig) -> Manifest:
    """Note in a draft whether later attempts may fall back on the API keys in the environment."""
    marking = manifest.marking.model_copy(update={"judge": _with_key_rule(manifest.marking.judge, config)})
    sends_no_key = bool(config.api_key_command) or _rules_out(config.api_key, openai_api_key())
    return manifest.model_copy(update={"sends_no_key": sends_no_key, "marking": marking})


def attempt_options(config: RunConfig) -> dict[str, Any]:
    return {name: getattr(config, name) for name in ATTEMPT_OPTIONS}


def record_run(run: Run) -> None:
    if not runs.read_manifest(run.store, run.id):
        runs.save_manifest(run.store, run.manifest)


def join_run(store: Store, manifest: Manifest, config: RunConfig) -> Run:
    """Open a run that another process began with an equivalent config. The API keys and the name are this config's.

    The run keeps its first judge, since this config's API key was not meant for a judge that a rescoring brought in.
    """
    # Under --model-id, the name by which requests address the model may have been corrected since.
    model = manifest.model if manifest.model.weights else manifest.model.model_copy(update={"name": config.model})
    manifest = _with_api_key_rules(manifest.model_copy(update={"model": model}), config)
    run = open_run(store, manifest, attempt_options(config))
    first_judge = {"judge": manifest.marking.judge, "judge_since": 0}
    return replace(run, scoring_config=run.scoring_config.model_copy(update=first_judge), sends_stored_headers=False)


def check_resumable(run: Run) -> None:
    """Refuse to go on with a run if this attempt's options or this installation would change its answers."""
    if run.manifest.bundled_scoring:
        raise InputError(
            f"run {run.id} came in a bundle, so its model is never asked here. Start a run of your own, or do this in "
            "the store that it came from"
        )
    check_definitions(run.manifest)
    config = run.config
    record = run.manifest.model
    has_same_url = is_same_url(config.api_url or "", run.manifest.config["api_url"] or "")
    if not has_same_url and (record.weights or not config.model_id):
        raise InputError("--api-url can change on resuming only for an API run that was started with --model-id")
    identity = identity_of(config.model, config.api_url, config.model_id, run.model.server, record.weights)
    if not has_identity(legacy.present_record(record, known_api_keys(config)), identity):
        raise InputError(f"a file named in --server-args has changed or moved since run {run.id} began")
    check_attempt(run, run.models)
    run.store.check_bucket()


def run_to_resume(store: Store, reference: str, options: Mapping[str, Any]) -> Run:
    run = migrated_run(open_run(store, reference, options))
    result = run.result
    if result.has_every_answer and not result.complete and run.scoring_config.judge != run.manifest.marking.judge:
        # The cap and the API key for that judge were given to the rescoring, so a resume does not have them.
        raise InputError(f"run {run.id} lacks only the verdicts of a rescoring. Run: {result.resume_command}")
    manifest = run.manifest
    if manifest.sampling and manifest.sampling.is_of_a_pick and not (manifest.retry or result.complete):
        raise InputError(
            f"run {run.id} is one of a pick, which decides how many rows it gets and holds its cap. To go on: "
            f"{manifest.pick_command or '`rolleval pick` with the same file'}"
        )
    check_resumable(run)
    if not result.has_every_answer:
        require_endpoint(run)
        _refuse_resuming_across_fresh(run)
    log.info("Run %s is already complete." if result.complete else "Resuming run %s.", run.id)
    return run


def _refuse_resuming_across_fresh(run: Run) -> None:
    """A later `--fresh` says that the model has changed, which only the weights of a local one would disprove."""
    record = run.manifest.model
    if record.identity["kind"] == "local" or run.config.same_model:
        return
    if run.manifest.epoch < current_epoch(run.store, record.folder):
        raise InputError(
            f"{record.name} has been asked anew with --fresh since run {run.id}, so resuming would mix replies from "
            "before and after. Start a new run, which reuses the newer answers. If the model is the same, add "
            "--same-model."
        )


def require_endpoint(run: Run) -> None:
    if not (run.model.api_url or run.model.is_local):
        raise InputError(
            f"run {run.id} was imported, and has no endpoint. Give --api-url, or write what it lacks with "
            "`rolleval prompts` and import the replies."
        )


def run_to_rescore(run: Run, changes: Mapping[str, Any], target_files: Sequence[str] = ()) -> Run:
    """Give a stored run another judge, late targets or a cutoff. A `judge_model` of None takes its judge away."""
    check_definitions(run.manifest)
    run = migrated_run(run)
    earlier = run.scoring_config
    settings = {**run.manifest.config, "cutoff": run.scoring_config.cutoff}
    has_new_judge = bool(changes.keys() & JudgeOptions.model_fields.keys() - set(ATTEMPT_OPTIONS))
    if has_new_judge:
        settings = {name: value for name, value in settings.items() if name not in JudgeOptions.model_fields}
    config = validated(RunConfig, {**settings, **changes})
    judge = earlier.judge
    config = without_secrets(config, known=settings["api_url"])
    if has_new_judge:
        refuse_stated_secrets(config, only=["judge_extra_body"])
        benchmarks = [benchmark_named(selected.name) for selected in run.manifest.benchmarks]
        judge = _with_key_rule(_draft_judge(run.store, config, benchmarks), config)
        if not judge and "judge_model" not in changes:
            raise InputError("the flags of a judge need --judge-model")
    late = LateTargets(earlier.keys, earlier.corrected_keys)
    if target_files:
        late = read_late_targets(run.store, run.manifest, earlier.keys, target_files, changes.get("encoding"))
    is_same_judge = judge_facts(judge, without={"epoch"}) == judge_facts(earlier.judge, without={"epoch"})
    since = earlier.judge_since if is_same_judge else time.time_ns() // 1000
    scoring_config = ScoringConfig(
        judge=judge,
        judge_since=since if judge else 0,
        keys=late.targets,
        corrected_keys=late.corrected,
        cutoff=config.cutoff,
    )
    run = replace(run, scoring_config=scoring_config, options=attempt_options(config), resume_verb="rescore")
    check_models(run, [run.judge] if run.judge else [])
    run.store.check_bucket()
    if run.result.scoring_id:
        shown = runs.command_for("show", run.id, run.store.uri)
        log.info("The earlier result stays: %s --scoring %s", shown, run.result.scoring_id)
    return run


def check_attempt(run: Run, models: Sequence[Model]) -> None:
    config = run.config
    if config.mlflow and not config.part:
        check_mlflow()
    if config.ray and config.part:
        raise InputError("--ray and --part are two ways to divide a run: give one")
    if config.ray and not find_spec("ray"):
        raise InputError(f"--ray needs the extra `ray`. {install_hint('ray')}")
    if config.batch and config.method != "generate":
        raise InputError(f"--batch needs --method generate, not {config.method}")
    if config.batch and not config.api_url:
        raise InputError("--batch needs --api-url: a local model has no Batch API")
    if config.batch and (config.part or config.ray):
        raise InputError("--batch leaves the work to the provider, so it takes neither --part nor --ray")
    check_models(run, models)


def check_mlflow() -> None:
    if not find_spec("mlflow"):
        raise InputError(f"--mlflow needs the extra `mlflow`. {install_hint('mlflow')}")
    if not os.environ.get("MLFLOW_TRACKING_URI"):
        raise InputError("--mlflow needs MLFLOW_TRACKING_URI, such as http://localhost:5000")


def check_definitions(manifest: Manifest) -> None:
    """Refuse a run whose benchmarks this installation lacks, or defines differently."""
    for selected in manifest.benchmarks:
        benchmark = benchmark_named(selected.name)
        if benchmark.family != selected.family:
            raise InputError(f"run {manifest.run_id} uses a benchmark {selected.name} that is not installed here")
        if benchmark.version != selected.version:
            raise InputError(f"{selected.name} has been redefined since run {manifest.run_id}. Start a new run.")


def command_digest(draft: Manifest, asked_for: RunConfig) -> str:
    """Name the run that job parts share: its `run_digest`, with what each part may find otherwise put as it was asked.

    Parts may start before and after `--fresh` has opened an epoch or a hub has got a commit, and a machine that only
    merges chooses no backend.
    """
    judge = draft.marking.judge
    if judge:
        judge_model = _as_asked(judge.model, asked_for)
        judge = judge.model_copy(update={"model": judge_model, "epoch": int(asked_for.judge_fresh)})
    changes = {
        "model": _as_asked(draft.model, asked_for),
        "epoch": int(asked_for.fresh),
        "marking": draft.marking.model_copy(update={"judge": judge}),
    }
    return run_digest(draft.model_copy(update=changes), without={"step"})


def _as_asked(model: ModelRecord, asked_for: RunConfig) -> ModelRecord:
    identity = model.identity | {"name": model.name}
    if model.weights:
        identity |= {"backend": asked_for.backend, "rope": None, "loading": None}
        if not model.weights.in_folder:
            identity["weights"] = model.weights.location
    # The mark keeps these claims apart from those of rolls.
    return model.model_copy(update={"identity": {"as asked": identity}})


def latest_shared_run(draft: Run, asked_for: RunConfig) -> tuple[int, Manifest | None]:
    """Return the number for the next run of this command, and the manifest of its newest."""
    digest = command_digest(draft.manifest, asked_for)
    count, begun = runs.latest_claim(draft.store, digest)
    if begun:
        return count, begun
    begun = legacy.parts_claim(draft.store, draft.manifest, asked_for)
    is_same = begun and command_digest(begun, asked_for) == digest
    return count, begun if is_same else None


def shared_run(draft: Run, asked_for: RunConfig, *, rejoins_complete: bool = False) -> Run:
    """Return the run that other processes with the same command work on too, as job parts and imports do."""
    store = draft.store
    count, begun = latest_shared_run(draft, asked_for)
    # A later --fresh run has set the answers of an older epoch aside, and with them its unfinished runs.
    is_current = begun and begun.epoch >= current_epoch(store, begun.model.folder)
    if not (begun and is_current and (rejoins_complete or not runs.read_result(store, begun).complete)):
        begun = runs.claim(store, command_digest(draft.manifest, asked_for), count, draft.manifest)
    run = join_run(store, begun, asked_for)
    check_resumable(run)
    return run


def check_models(run: Run, models: Sequence[Model], *, is_capped: bool = False) -> None:
    """Check the API keys and headers of the models that will be asked and, under a cap, their prices.

    `is_capped` says that the command has a cap, beside any that the run has.
    """
    for model in models:
        model.access()
        if not re.fullmatch(r"[ -~]*", model.api_key or ""):
            raise InputError(
                f"an API key (as in {model.flag('api_key')} or OPENAI_API_KEY) "
                "holds a line break or a non-ASCII character"
            )
    check_prices(run, models, is_capped=is_capped)


def check_prices(run: Run, models: Sequence[Model], *, is_capped: bool = False) -> None:
    for model in models:
        # A local model counts as free, but a cap needs something to apply to.
        is_free = model.is_local and (model.role == "judge" or any(other.price for other in models))
        if (is_capped or run.config.max_cost is not None) and not (model.price or is_free):
            text = f"{option_name('max_cost')} needs a price, and that of {model.record.name} is unknown."
            raise StoppedError(StopReason(kind="no_price", text=text, role=model.role))


def _draft_judge(
    store: Store, config: RunConfig, benchmarks: list[Benchmark], *, will_ask: bool = True
) -> JudgeRecord | None:
    if not config.judge_model:
        needing: tuple[str, ...] = ("judge_api_url", "judge_prompt", "judge_scale", "judge_price", "judge_extra_body")
        needing += ("judge_header", "judge_fresh")
        given = [name for name in needing if getattr(config, name)]
        if given:
            raise InputError(f"{flag_of(given[0])} needs --judge-model")
        return None
    if config.method != "generate":
        raise InputError(f"--judge-model needs --method generate: under {config.method}, the model writes no reply")
    if not any(benchmark.judge_scale for benchmark in benchmarks):
        raise InputError("--judge-model applies to rubin, newreasoning and sets of your own, not to ArxivRollBench")
    if config.judge_scale and not config.judge_prompt:
        raise InputError("--judge-scale needs --judge-prompt: the built-in prompt uses each benchmark's own scale")
    prompt = None
    scale = None
    if config.judge_prompt:
        prompt, scale = read_judge_prompt(Path(config.judge_prompt), config.judge_scale)
    api_url = config.judge_api_url
    server = ServerOptions()
    if not api_url:
        # The flags for a local server are the judge's too, except those written for a local model under test.
        model_only = {} if config.api_url else {"server_args": None, "trust_remote_code": False}
        server = ServerOptions.of(config).model_copy(update=model_only)
        server = choose_backend(server) if will_ask else server
    model = identify(config.judge_model, api_url, None, server, config.judge_max_tokens)
    migrate_model(store, model, server)
    return JudgeRecord(
        model=model,
        settings=Settings(temperature=0, max_tokens=config.judge_max_tokens, extra_body=config.judge_extra_body),
        epoch=_epoch_for(store, model, is_fresh=config.judge_fresh),
        prompt=prompt,
        scale=scale,
        price=stated_price(config.judge_price) or listed_price(config.judge_model, api_url),
        config={
            "model": config.judge_model,
            "api_url": api_url,
            "max_tokens": config.judge_max_tokens,
            "header": config.judge_header,
            "stream": config.judge_stream,
            **dict(server),
        },
    )


def _with_key_rule(judge: JudgeRecord | None, config: RunConfig) -> JudgeRecord | None:
    # A judge at the model's URL may get the model's API key in any case, so there only an empty key rules that out.
    usual_api_key = usual_judge_api_key(config.judge_api_url, config.api_url, model_api_key=None)
    sends_no_key = bool(config.judge_api_key_command) or _rules_out(config.judge_api_key, usual_api_key)
    return judge and judge.model_copy(update={"sends_no_key": sends_no_key})


def _rules_out(stated: SecretStr | None, usual_api_key: str) -> bool:
    """Tell whether a stated API key shows that the one in the environment is not meant for this endpoint."""
    if stated is None:
        return False
    return not stated.get_secret_value() or usual_api_key.strip() not in ("", stated.get_secret_value().strip())


def _refuse_server_options(server: ServerOptions) -> None:
    # Stored configs state one GPU, which asks nothing of an API.
    harmless = {"tensor_parallel"} if server.tensor_parallel == 1 else set()
    stated = list(server.model_dump(exclude_defaults=True, exclude=harmless))
    if stated:
        raise InputError(f"{flag_of(stated[0])} applies to a local model, not to one behind --api-url")


def installed_versions(further: tuple[str, ...] = ()) -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for package in _PACKAGES + further:
        with suppress(PackageNotFoundError):
            versions[package] = version(package)
    return versions
