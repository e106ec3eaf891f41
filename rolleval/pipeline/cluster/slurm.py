"""Submit a run as a Slurm job array, with a merge job that waits for it."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from string import Template

from rolleval.config import JUDGE_KEY_VARIABLE, MODEL_KEY_VARIABLE, Limits, Part, RunConfig
from rolleval.errors import InputError, StoreError
from rolleval.models.local.shape import shape_of
from rolleval.models.local.sizing import Cards, gpus_for_a_server, least_gpus
from rolleval.models.local.weights import download_weights
from rolleval.models.model import Model, share_of_limits
from rolleval.pipeline.cluster.slurm_options import SlurmOptions
from rolleval.pipeline.deleting import delete_runs
from rolleval.pipeline.prepare import draft_run, record_run
from rolleval.results import Record
from rolleval.runs.run import Run
from rolleval.store.attempts import note_queued
from rolleval.store.runs import command_for
from rolleval.text import excerpt

_TEMPLATE = Path(__file__).with_name("slurm_templates") / "job.sbatch"
_OF_PARTS_ONLY = ("array", "dependency", "error", "job-name", "output")
# A login node has no GPU to ask, and Slurm does not record their memory.
_USUAL_NODE = Cards(gpus=8, gibibytes=80)
_SCORING_RESOURCES: dict[str, str | None] = {"cpus-per-task": "2", "mem": "2G", "time": "1:00:00"}


class _Template(Template):
    delimiter = "@"
    # Only @{name} is substituted, since Slurm has its own use for a bare @.
    pattern = r"@\{(?P<braced>\w+)\}|(?P<escaped>(?!))|(?P<named>(?!))|(?P<invalid>(?!))"  # type: ignore[assignment]


class Submission(Record):
    run_id: str
    array_job: str | None
    merge_job: str | None
    show_command: str
    part_script: str
    merge_script: str


def submit_to_slurm(config: RunConfig, options: SlurmOptions, *, dry_run: bool) -> Submission:
    """Prepare a run on this machine, which has the internet, and hand it to Slurm."""
    if config.part or config.ray:
        raise InputError("part and ray do not apply to submit slurm: --parts sets the number of jobs")
    if config.batch:
        raise InputError("--batch leaves the work to the provider, so it needs no cluster: use rolleval run")
    if config.api_url:
        share_of_limits(Limits.of(config), Part(1, options.parts))
    has_local_model = not config.api_url or (config.judge_model and not config.judge_api_url)
    if has_local_model and options.gpus != 0 and config.backend == "auto":
        # "auto" chooses by this machine's GPUs, and a login node has none.
        config = config.model_copy(update={"backend": "vllm"})
    if options.gpus and options.gpus < (config.tensor_parallel or 1):
        raise InputError(f"--gpus {options.gpus} is fewer than --tensor-parallel {config.tensor_parallel}")
    if options.setup and not Path(options.setup).expanduser().is_file():
        raise InputError(f"--setup: there is no file {options.setup}")
    if not dry_run and not shutil.which("sbatch"):
        raise InputError("there is no sbatch on PATH. Submit from a Slurm login node, or use --dry-run.")
    run = draft_run(config)
    logs = Path(options.logs or ".").expanduser().absolute()
    part_script, merge_script = _scripts(run, options, logs)
    array_job = merge_job = None
    if not dry_run:
        try:
            logs.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(f"--logs: cannot make {options.logs}: {error.strerror}") from None
        for weights in filter(None, (model.record.weights for model in run.models)):
            download_weights(weights)
        record_run(run)
        # The note comes first, since a job may start at once, and its own heartbeat must not be replaced.
        note_queued(run.store, run.id, [*(f"{index}/{options.parts}" for index in range(1, options.parts + 1)), None])
        array_job, merge_job = _submit(run, part_script, merge_script)
    return Submission(
        run_id=run.id,
        array_job=array_job,
        merge_job=merge_job,
        show_command=command_for("show", run.id, run.store.uri),
        part_script=part_script,
        merge_script=merge_script,
    )


def _scripts(run: Run, options: SlurmOptions, logs: Path) -> tuple[str, str]:
    """Return the scripts of the job array and of the merge job. Both run this Python, which the nodes must have too."""
    # Slurm expands % in a log's path.
    log_prefix = f"{str(logs).replace('%', '%%')}/rolleval-{run.id}"
    shared = {"account": options.account, "chdir": str(Path.cwd()), "nodes": "1"}
    extra = dict(option.removeprefix("--").partition("=")[::2] for option in options.sbatch)

    def resources_for(model: Model) -> dict[str, str | None]:
        gpus = _gpus_for(model, options)
        # Where only the judge is local, --gpus is meant for the judge.
        if not model.is_local and (options.gpus is None or any(other.is_local for other in run.models)):
            gpus = 0
        cpus = str(options.cpus or max(2, 4 * gpus))
        return {
            "gres": f"gpu:{gpus}" if gpus else None,
            "cpus-per-task": cpus,
            "mem": options.mem,
            "time": options.time,
        }

    def script(verb: str, arguments: str, job_id: str, purpose: str, directives: dict[str, str | None]) -> str:
        return _Template(_TEMPLATE.read_text()).substitute(
            directives="\n".join(_directive(*pair) for pair in directives.items() if pair[1] is not None),
            purpose=purpose,
            setup=f". {shlex.quote(str(Path(options.setup).expanduser().absolute()))}" if options.setup else "",
            command=shlex.join([sys.executable, "-m", "rolleval", verb, run.id, "--store", run.store.uri]) + arguments,
            job_id=job_id,
        )

    of_parts = {"job-name": f"rolleval-{run.id}", "array": f"1-{options.parts}", "output": f"{log_prefix}-part-%a.log"}
    of_merge = {"job-name": f"rolleval-{run.id}-merge", "output": f"{log_prefix}-merge.log"}
    # The merge asks the judge, so with a local judge it needs what a model server needs.
    if run.judge and run.judge.is_local:
        merge_resources = (
            resources_for(run.judge) | shared | {name: extra[name] for name in extra if name not in _OF_PARTS_ONLY}
        )
    else:
        merge_resources = _SCORING_RESOURCES | shared | {"qos": extra.get("qos")}
    return script(
        "resume",
        f' --part "$SLURM_ARRAY_TASK_ID/{options.parts}"',
        "${SLURM_ARRAY_JOB_ID}_${SLURM_ARRAY_TASK_ID}",
        "One part of a rolleval run.",
        {**of_parts, **resources_for(run.model), "partition": options.partition, **shared, **extra},
    ), script(
        "merge",
        "",
        "$SLURM_JOB_ID",
        "Judges and scores a rolleval run once its parts have ended, or says which rows are missing.",
        {**of_merge, **merge_resources, "partition": options.merge_partition or options.partition},
    )


def _gpus_for(model: Model, options: SlurmOptions) -> int:
    """Return the GPUs for a job, and refuse a model that cannot fit in them as far as their memory is known."""
    weights = model.record.weights
    if not weights or options.gpus == 0:
        return options.gpus or 0
    if options.gpus and not options.gpu_memory:
        return options.gpus
    most = options.gpus or max(_USUAL_NODE.gpus, least_gpus(model.server))
    cards = Cards(most, options.gpu_memory or _USUAL_NODE.gibibytes)
    try:
        needed = gpus_for_a_server(shape_of(weights, model.server), cards, model.server)
    except InputError as error:
        raise InputError(f"{error}\nA node is taken to have {cards}. --gpus and --gpu-memory say otherwise.") from None
    return options.gpus or needed


def _submit(run: Run, part_script: str, merge_script: str) -> tuple[str, str]:
    """Submit both jobs and return their ids. API keys travel in the jobs' environment, never in a script."""
    try:
        array = _sbatch(part_script, [], _key_variables(run.model, MODEL_KEY_VARIABLE))
    except InputError:
        with suppress(StoreError):
            delete_runs(run.store, [run.id])
        raise
    try:
        judge_variables = _key_variables(run.judge, JUDGE_KEY_VARIABLE) if run.judge else {}
        # The merge starts however the array ends, so that a failed job part gives a report rather than an endless wait.
        return array, _sbatch(merge_script, [f"--dependency=afterany:{array}"], judge_variables)
    except InputError as error:
        raise InputError(f"the parts were submitted as job {array}, but not their merge: {error}") from None


def _key_variables(model: Model, name: str) -> dict[str, str]:
    return {name: value for name, value in ((name, model.api_key), (f"{name}_COMMAND", model.key_command)) if value}


def _sbatch(script: str, options: list[str], environment: dict[str, str]) -> str:
    command = ["sbatch", "--parsable", *options]
    done = subprocess.run(
        command, input=script, capture_output=True, text=True, env=os.environ | environment, check=False
    )
    if done.returncode:
        raise InputError(f"Slurm refused the job: {excerpt(done.stderr)}")
    return done.stdout.strip().rpartition("\n")[2].partition(";")[0]


def _directive(name: str, value: str | None) -> str:
    # sbatch reads these lines itself, and has no escape for these characters that every version honours.
    if re.search(r'[\x00-\x1f\x7f"\\]', value or ""):
        raise InputError(f"Slurm's {name} cannot hold a quotation mark, a backslash or a line break: {value!r}")
    return f'#SBATCH --{name}="{value}"' if value else f"#SBATCH --{name}"
