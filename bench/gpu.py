"""Take every measurement of rolleval on one GPU, with no flag for speed and no network, and judge the targets.

It needs SmolLM2-135M-Instruct, and makes its rows and its 1B and 8B models, which have random weights. Without a GPU
it runs the same steps with tiny shapes on vLLM's CPU build, which tests the command and leaves every target unmeasured.
The exit status is 1 if a step fails, the time runs out, or a target is missed.
"""

import argparse
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
import traceback
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from statistics import fmean
from threading import Thread
from typing import Any, NamedTuple

import pyarrow.parquet as pq
from huggingface_hub import try_to_load_from_cache

from bench import gpu_inputs as inputs
from bench.gpu_results import Machine, Result, Results, verdicts
from rolleval import RollevalError, RunConfig
from rolleval.control import Stop
from rolleval.models.local.backends import BASE_NAME
from rolleval.models.local.server import keeping_servers, local_server
from rolleval.models.local.weights import ADAPTER_CONFIG
from rolleval.models.model import Model
from rolleval.pipeline.prepare import new_run
from rolleval.processes.children import ChildServer
from rolleval.processes.runtime import usable_cores
from testkit import environment
from testkit.model import SMALL_MODEL

_REPLY_TOKENS = 5
_CHECKPOINTS = 3
_START_SECONDS = 100
# A command starts Prefect and plans before it asks, and scores afterwards. A server's start hides the first half.
_COMMAND_SECONDS = 10
_SWAP_SECONDS = 15
_WRITING_SECONDS = 5
_POLL_SECONDS = 2
_LONGEST_PIECE_SECONDS = 540
# The offline engines share the GPU. With replies this short, none has half as many tokens in flight.
_OFFLINE_CACHE_TOKENS = 200_000

_SHAPES = {"1b": inputs.llama_shape(2048, 8192, 16, 32), "8b": inputs.llama_shape(4096, 14336, 32, 32)}
# With the instructions, a prompt then has about 640 tokens, as the published rows have.
_PASSAGE_WORDS = 105
_SHAPE_ON_A_CPU = inputs.llama_shape(128, 256, 2, 2)
_PASSAGE_WORDS_ON_A_CPU = 8
_ROWS_ON_A_CPU = 8


class _Load(NamedTuple):
    """Rows to ask, and the rows a second that the budget expects, going by earlier runs on an H100."""

    rows: int
    rate: float
    offline_rate: float = 0


_LOADS = {
    "135m generate": _Load(12_000, 974, 405),
    "135m letters": _Load(6_000, 974, 627),
    # Offline vLLM is taken to be as fast as rolleval here.
    "1b generate": _Load(5_000, 367, 367),
    "8b generate": _Load(1_500, 78, 79),
    # Under `text`, such a row has some 2.5 times the tokens.
    "8b text": _Load(300, 31),
    "8b text, adapter": _Load(300, 31),
}


class _StepError(Exception):
    pass


class _OutOfTime(BaseException):
    """This is no `Exception`, so that nothing on its way can take it for a fault to try again after."""


class _Span(NamedTuple):
    """The times of a model's first request and last reply."""

    first: float
    last: float
    rows: int
    prompt_tokens: int


class _Bench:
    def __init__(self, options: argparse.Namespace, scratch: Path, machine: Machine, results: Results) -> None:
        self._options = options
        self._scratch = scratch
        self._has_gpu = bool(machine.gpu)
        self._results = results
        self._small_model: Path = options.model
        self.busy: list[tuple[float, int]] = []
        """Each reading has its time, and how busy the GPU was."""

    def small_model(self) -> None:
        with self._serving("135m start", self._model(self._small_model, "135m generate")) as served:
            self._ask_served("135m generate", served, served.name)
            self._ask_served("135m letters", served, served.name)

    def checkpoints(self) -> None:
        """The second checkpoint gets a fresh start, to check its swap against. So the third shows the usual gap."""
        folders = [self._checkpoint(step) for step in range(1, _CHECKPOINTS + 1)]
        flags = self._local_flags(folders[0].with_name("checkpoint-*"))
        began = time.time()
        spans: list[_Span] = []
        for span in self._ask("1b generate", flags):
            spans.append(span)
            if len(spans) == 1:
                self._results.add(Result(name="1b start", seconds=span.first - began))
                self._add_span("1b generate", span)
            else:
                name = "1b first swap and its check" if len(spans) == 2 else "1b between checkpoints"
                self._results.add(Result(name=name, seconds=span.first - spans[-2].last))

    def large_model(self) -> None:
        flags = self._local_flags(self._large_model())
        began = time.time()
        for span in self._ask("8b generate", flags):
            self._results.add(Result(name="8b start", seconds=span.first - began))
            self._add_span("8b generate", span)

    def text_and_adapters(self) -> None:
        """An adapter's server answers for its base too. It has one front end, as any 8B model has on one GPU."""
        folders = [inputs.write_adapter(self._scratch / f"lora-{seed}", self._large_model(), seed) for seed in (1, 2)]
        first, second = (self._model(folder, "8b text") for folder in folders)
        with keeping_servers(between_runs=True):
            with self._serving("8b start, adapter", first) as served:
                self._ask_served("8b text", served, BASE_NAME)
            with self._serving("8b swap of adapters", second) as served:
                self._ask_served("8b text, adapter", served, served.name)

    def offline(self) -> None:
        """Load vLLM's offline engine for all three models at once, and then let each have the GPU in turn."""
        models = {"135m": self._small_model, "1b": self._checkpoint(_CHECKPOINTS), "8b": self._large_model()}
        with ExitStack() as stack:
            peers = {size: stack.enter_context(ChildServer()) for size in models}
            began = time.time()
            for size, peer in peers.items():
                stack.callback(_save_log, peer, self._options.output / f"{size}-offline.log")
                (peer.scratch / "job.json").write_text(json.dumps(self._offline_job(size, models[size])))
                command = [self._options.python, str(Path(__file__).with_name("vllm_peer.py")), "offline", "job.json"]
                # The names of the script's neighbours would otherwise hide those of libraries.
                peer.start(command, {**os.environ, "PYTHONSAFEPATH": "1"})
            for peer in peers.values():
                _wait_for_file(peer, "loaded")
            self._results.add(Result(name="offline start", seconds=time.time() - began))
            for size, peer in peers.items():
                (peer.scratch / "go").touch()
                for name in _offline_loads(size):
                    measured = json.loads(_wait_for_file(peer, name).read_text())
                    self._results.add(Result(name=f"{name}, offline", **measured))

    def _offline_job(self, size: str, model: Path) -> dict[str, Any]:
        engine = {
            "load_format": "auto" if _has_weights(model) else "dummy",
            "enforce_eager": not self._has_gpu,
            "generation_config": "vllm",
            # Once the cache has a size, this share is only what must be free at the start.
            "gpu_memory_utilization": 0.1,
            "kv_cache_memory_bytes": _OFFLINE_CACHE_TOKENS * inputs.cache_bytes_a_token(model),
        }
        settings = {"generate": {"max_tokens": _REPLY_TOKENS}, "letters": {"max_tokens": 1, "logprobs": 20}}
        batches = {}
        for name in _offline_loads(size):
            method = _method_of(name)
            batches[name] = {"chats": inputs.chats_of(self._rows(name), method), "settings": settings[method]}
        return {"model": str(model), "engine": engine, "batches": batches}

    def _shape(self, size: str) -> dict[str, int]:
        return _SHAPES[size] if self._has_gpu else _SHAPE_ON_A_CPU

    def _checkpoint(self, step: int) -> Path:
        folder = self._scratch / "1b" / f"checkpoint-{step}"
        if not folder.exists():
            inputs.write_checkpoint(folder, self._small_model, self._shape("1b"), seed=step)
        return folder

    def _large_model(self) -> Path:
        folder = self._scratch / "8b"
        if not folder.exists():
            inputs.write_shape(folder, self._small_model, self._shape("8b"), is_tied=False)
        return folder

    def _row_count(self, name: str) -> int:
        return _LOADS[name].rows if self._has_gpu else _ROWS_ON_A_CPU

    def _rows(self, name: str) -> list[dict[str, str]]:
        """Each measurement has rows of its own, so that none finds another's in the prefix cache."""
        words = _PASSAGE_WORDS if self._has_gpu else _PASSAGE_WORDS_ON_A_CPU
        return inputs.make_rows(self._small_model, name, self._row_count(name), words)

    def _server_args(self, model: Path) -> str:
        words = [] if self._has_gpu else ["--enforce-eager"]
        if model == self._scratch / "8b" or (model / ADAPTER_CONFIG).exists():
            words += ["--load-format", "dummy"]
        return " ".join(words)

    def _local_flags(self, model: Path) -> list[str]:
        server_args = self._server_args(model)
        flags = ["--model", str(model), "--server-command", self._options.vllm]
        return [*flags, f"--server-args={server_args}"] if server_args else flags

    def _model(self, folder: Path, name: str) -> Model:
        """Describe a local model as a run does. Its server does not depend on the rows."""
        settings = {
            "model": str(folder),
            "server_command": self._options.vllm,
            "server_args": self._server_args(folder) or None,
            "method": _method_of(name),
            "datasets": ["sample_arxivrollbench"],
            "store": str(self._scratch / "store"),
        }
        return new_run(RunConfig.model_validate(settings)).model

    @contextmanager
    def _serving(self, name: str, model: Model) -> Iterator[Model]:
        """Start the server that a run would start, so that several runs can share it."""
        began = time.time()
        with local_server(model, Stop()) as (served, _):
            self._results.add(Result(name=name, seconds=time.time() - began))
            yield served

    def _ask_served(self, name: str, served: Model, served_name: str) -> None:
        flags = ["--model", served_name, "--model-id", "measured", "--api-url", str(served.api_url)]
        flags += ["--concurrency", str(served.limits.concurrency)]
        for span in self._ask(name, flags, api_key=served.api_key or ""):
            self._add_span(name, span)

    def _ask(self, name: str, flags: list[str], api_key: str = "") -> Iterator[_Span]:
        """Run rolleval, and yield the span of each model as soon as all its replies are in the store."""
        slug = name.replace(",", "").replace(" ", "-")
        rows = inputs.write_rows(self._scratch / f"{slug}-rows", self._rows(name))
        store = self._scratch / f"{slug}-store"
        method = _method_of(name)
        command = [sys.executable, "-m", "rolleval", "run", *flags, "--store", str(store)]
        command += ["--datasets", inputs.DATASET, "--data", f"{inputs.DATASET}={rows}"]
        command += ["--max-tokens", str(_REPLY_TOKENS)] if method == "generate" else ["--method", method]
        log = self._options.output / f"{slug}.log"
        with log.open("w") as file:
            variables = {**os.environ, "OPENAI_API_KEY": api_key}
            process = subprocess.Popen(command, stdout=file, stderr=file, stdin=subprocess.DEVNULL, env=variables)
        yielded = 0
        try:
            while process.returncode is None:
                with suppress(subprocess.TimeoutExpired):
                    process.wait(_POLL_SECONDS)
                for span in _whole_spans(store, self._row_count(name))[yielded:]:
                    yielded += 1
                    yield span
        finally:
            process.kill()
            process.wait()
        if process.returncode or not yielded:
            raise _StepError(f"Not every row got a reply. {log} ends:\n{log.read_text()[-2000:]}")

    def _add_span(self, name: str, span: _Span) -> None:
        readings = [percent for at, percent in self.busy if span.first <= at <= span.last]
        result = Result(
            name=name,
            seconds=span.last - span.first,
            rows=span.rows,
            prompt_tokens=span.prompt_tokens,
            busy_percent=fmean(readings) if readings else None,
        )
        self._results.add(result)


class _Step(NamedTuple):
    take: Callable[[_Bench], None]
    subject: str
    starts: int
    other_seconds: float

    @property
    def seconds(self) -> float:
        return self.starts * _START_SECONDS + self.other_seconds


def _asking_seconds(*names: str) -> float:
    return sum(_LOADS[name].rows / _LOADS[name].rate + _COMMAND_SECONDS for name in names)


_STEPS = {
    "135m": _Step(_Bench.small_model, "generate and letters", 1, _asking_seconds("135m generate", "135m letters")),
    "8b": _Step(_Bench.large_model, "generate", 1, _asking_seconds("8b generate")),
    "offline": _Step(
        _Bench.offline,
        "LLM.chat at each size",
        1,
        sum(load.rows / load.offline_rate for load in _LOADS.values() if load.offline_rate),
    ),
    "1b": _Step(
        _Bench.checkpoints,
        "generate, and the swap of checkpoints",
        2,
        (_WRITING_SECONDS + _asking_seconds("1b generate")) * _CHECKPOINTS + _SWAP_SECONDS - _COMMAND_SECONDS,
    ),
    "text": _Step(
        _Bench.text_and_adapters, "text at 8B, and adapters", 1, _asking_seconds("8b text", "8b text, adapter")
    ),
}


def main() -> int:
    options = _options()
    environment.isolate()
    first_gpu = os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0]
    os.environ.update(environment.VLLM_ON_A_CPU, HF_HUB_OFFLINE="1", CUDA_VISIBLE_DEVICES=first_gpu)
    machine = Machine(gpu=_gpu_name(), cores=usable_cores(), vllm=_vllm_version(options.python))
    print(machine)
    _print_budget(options.steps)
    if not machine.gpu:
        print("Without a GPU, the rows are few and the 1B and 8B models are tiny, so the figures only test the steps.")
    options.output.mkdir(parents=True, exist_ok=True)
    results = Results(options.output / "results.jsonl", machine)
    began = time.monotonic()
    with tempfile.TemporaryDirectory() as scratch:
        bench = _Bench(options, Path(scratch), machine, results)
        with ExitStack() as stack:
            if machine.gpu:
                stack.enter_context(_noting_gpu_use(bench.busy))
            failed = _take_steps(bench, options.steps, options.minutes)
    print(f"\nThat took {time.monotonic() - began:.0f} s. The results and logs are in {options.output}.")
    judged = verdicts(results.by_name, machine)
    print(*judged, sep="\n")
    if failed:
        print(f"These steps did not finish: {' '.join(failed)}")
    return 1 if failed or any(verdict.state == "MISSED" for verdict in judged) else 0


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", nargs="+", choices=_STEPS, default=list(_STEPS), help="default: all")
    parser.add_argument("--output", type=Path, default=Path("gpu-results"), help="a folder, which later runs add to")
    parser.add_argument("--minutes", type=float, default=15, help="the time after which the steps are cut short")
    parser.add_argument("--vllm", default="vllm", help="vLLM's program")
    parser.add_argument("--python", help="the Python that has vLLM; default: the one beside its program")
    parser.add_argument("--model", type=Path, help=f"a folder with {SMALL_MODEL}; default: the one in the cache")
    options = parser.parse_args()
    options.steps = list(dict.fromkeys(options.steps))
    if not 0 < options.minutes <= 24 * 60:
        parser.error("--minutes must be above 0, and at most a day")

    def program(flag: str, name: str) -> str:
        return str(Path(shutil.which(name) or parser.error(f"{flag}: there is no program {name}")).absolute())

    options.vllm = program("--vllm", options.vllm)
    options.python = program("--python", options.python or str(Path(options.vllm).with_name("python")))
    cached = try_to_load_from_cache(SMALL_MODEL, "model.safetensors")
    if not options.model and isinstance(cached, str):
        options.model = Path(cached).parent
    if not (options.model and _has_weights(options.model)):
        parser.error(f"--model must be a folder with {SMALL_MODEL}, unless `python -m testkit.model` has fetched it")
    options.model = options.model.absolute()
    return options


def _print_budget(names: Sequence[str]) -> None:
    print(f"The budget on an H100, at {_START_SECONDS} s a start:")
    pieces: list[list[str]] = [[]]
    for name in names:
        step = _STEPS[name]
        print(f"  {name:<9}{step.seconds:4.0f} s  {step.subject}")
        if sum(_STEPS[other].seconds for other in pieces[-1]) + step.seconds > _LONGEST_PIECE_SECONDS:
            pieces.append([])
        pieces[-1].append(name)
    print(f"  {'in all':<9}{sum(_STEPS[name].seconds for name in names):4.0f} s")
    if len(pieces) > 1:
        print("In pieces of under 10 minutes:", ", then ".join(f"--steps {' '.join(piece)}" for piece in pieces))


def _take_steps(bench: _Bench, names: Sequence[str], minutes: float) -> list[str]:
    """Take the steps in turn, going on after one that fails. Return those that did not finish."""

    def run_out(*_: object) -> None:
        raise _OutOfTime

    unfinished = list(names)
    signal.signal(signal.SIGALRM, run_out)
    signal.setitimer(signal.ITIMER_REAL, 60 * minutes)
    try:
        for name in names:
            print(f"\n{name}: {_STEPS[name].subject}", flush=True)
            try:
                _STEPS[name].take(bench)
                unfinished.remove(name)
            except (_StepError, RollevalError) as error:
                print(error, flush=True)
            except Exception:  # Time on a GPU is dear, so a fault in one step must not cost the others.
                traceback.print_exc()
    except _OutOfTime:
        print("The time has run out.")
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
    return unfinished


def _method_of(name: str) -> str:
    return name.split()[1].rstrip(",")


def _offline_loads(size: str) -> list[str]:
    return [name for name, load in _LOADS.items() if load.offline_rate and name.split()[0] == size]


def _has_weights(model: Path) -> bool:
    return (model / "model.safetensors").is_file()


def _save_log(peer: ChildServer, path: Path) -> None:
    path.write_text("\n".join(peer.log_lines()))


def _wait_for_file(peer: ChildServer, name: str) -> Path:
    path = peer.scratch / name
    while not path.exists():
        if peer.has_exited:
            raise _StepError("\n".join(["Offline vLLM has failed. Its log ends:", *peer.log_lines()[-60:]]))
        time.sleep(0.2)
    return path


def _whole_spans(store: Path, rows: int) -> list[_Span]:
    """Return the spans of the models that have a reply to every row, in the order in which they were asked."""
    columns = ["run_id", "key", "outcome", "created_at", "seconds", "prompt_tokens"]
    replies: dict[str, dict[str, dict[str, Any]]] = defaultdict(dict)
    for path in store.glob("answers/**/*.parquet"):
        # The run may be merging its files. Their answers are then found at the next look.
        with suppress(FileNotFoundError):
            for answer in pq.read_table(path, columns=columns).to_pylist():
                if answer["outcome"] == "reply":
                    replies[answer["run_id"]][answer["key"]] = answer
    return sorted(_span_of(list(of_run.values())) for of_run in replies.values() if len(of_run) == rows)


def _span_of(answers: list[dict[str, Any]]) -> _Span:
    return _Span(
        first=min(answer["created_at"].timestamp() - answer["seconds"] for answer in answers),
        last=max(answer["created_at"].timestamp() for answer in answers),
        rows=len(answers),
        prompt_tokens=sum(answer["prompt_tokens"] or 0 for answer in answers),
    )


def _vllm_version(python: str) -> str:
    script = "from importlib.metadata import version; print(version('vllm'))"
    done = subprocess.run([python, "-c", script], capture_output=True, text=True, check=False)
    if done.returncode:
        sys.exit(f"{python} has no vLLM. Name the Python that has it with --python.")
    return done.stdout.strip()


def _gpu_query(field: str) -> list[str]:
    gpu = os.environ["CUDA_VISIBLE_DEVICES"]
    return ["nvidia-smi", f"--query-gpu={field}", "--format=csv,noheader,nounits", f"--id={gpu}"]


def _gpu_name() -> str | None:
    with suppress(OSError, subprocess.CalledProcessError):
        return subprocess.run(_gpu_query("name"), capture_output=True, text=True, check=True).stdout.strip()
    return None


@contextmanager
def _noting_gpu_use(readings: list[tuple[float, int]]) -> Iterator[None]:
    """Note five times a second how busy the GPU is."""
    with subprocess.Popen([*_gpu_query("utilization.gpu"), "--loop-ms=200"], stdout=subprocess.PIPE) as process:

        def note() -> None:
            for line in process.stdout or ():
                if line.strip().isdigit():
                    readings.append((time.time(), int(line)))

        Thread(target=note, daemon=True).start()
        try:
            yield
        finally:
            process.terminate()


if __name__ == "__main__":
    sys.exit(main())
