"""Read a local model server's log: how far it has loaded, what it warns of, and why it has failed."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from rolleval.models.responses import NAN_OUTPUTS, REPORTS_NAN
from rolleval.text import excerpt

_PHASES = (
    (r"Fetching \d+ files|Downloading|\.safetensors: +\d+%", "downloading the weights"),
    (r"Starting to load model|Loading (safetensors|weights)", "reading the weights"),
    (r"Model loading took|Dynamo bytecode|Compiling a graph|Warming up", "compiling and warming up"),
    (r"Capturing CUDA graph", "capturing CUDA graphs"),
    (r"init engine .* took|Starting vLLM (API )?server", "opening its port"),
)

_CAUSES = (
    (
        r"Free memory on device .* is less than",
        "It does not fit beside what else is on the GPU: free that, or lower --gpu-memory-utilization in "
        "--server-args.",
    ),
    (r"estimated maximum model length", "Lower --max-model-len in --server-args, or raise --tensor-parallel."),
    (r"exceeds available Mamba cache", "Lower --max-num-seqs in --server-args."),
    (r"increase max_num_batched_tokens", "Raise --max-num-batched-tokens in --server-args."),
    (
        r"out of memory|OutOfMemoryError|No available memory for the cache|KV cache is needed|Cannot auto-fit",
        "It does not fit in memory: raise --tensor-parallel, free the GPU, or quantise it.",
    ),
    (
        r"GatedRepoError|gated repo|is restricted",
        "The model is gated: accept its terms on Hugging Face, and set HF_TOKEN.",
    ),
    (
        r"No module named 'rolleval_",
        "vLLM guards only some routes with its key, so it needs rolleval's middleware. Let --server-command pass "
        "PYTHONPATH on, and see the folders that it names.",
    ),
    (
        r"embedding LoRA size|vLLM (does not|only) .*support.*(DoRA|LoRA|modules_to_save|lora_weights)",
        "vLLM cannot run this adapter: use --backend transformers, or merge it into its base.",
    ),
    (r"no module or parameter named|weights were not initialized", "Its weights do not fit its config.json."),
    (
        r"Error while deserializing header|PytorchStreamReader failed",
        "A file of its weights is cut short or damaged: replace it with a whole copy.",
    ),
    (r"ModuleNotFoundError|ImportError", "Install what is missing into the server's environment."),
    (
        r"pass the argument `trust_remote_code=True|set the option `trust_remote_code=True",
        "The model brings its own code. If you trust it, add --trust-remote-code.",
    ),
    (r"chat.template.*(not set|no longer allowed)", "It has no chat template: add --completions."),
    (r"batch_invariant mode is not supported", "vLLM cannot do that for this model: leave out --deterministic."),
    (r"must be divisible by tensor parallel", "Choose another --tensor-parallel."),
    (r"unrecognized arguments|invalid choice|No such option", "Check --server-args."),
    (r"Failed to infer device type|No CUDA GPUs", "vLLM finds no GPU: try --backend transformers."),
)

# Each has vLLM's words around the refused value and the one that would fit, and the flag that sets it.
_REFUSALS = (
    (r"max_num_seqs \((?P<refused>\d+)\) exceeds .* to at most (?P<fitting>\d+)", "--max-num-seqs"),
    (r"max seq len \((?P<refused>\d+)\).* estimated maximum model length is (?P<fitting>\d+)", "--max-model-len"),
    (
        r"max_tokens_per_mm_item \((?P<fitting>\d+)\) is larger than max_num_batched_tokens \((?P<refused>\d+)\)",
        "--max-num-batched-tokens",
    ),
    (
        r"max_num_batched_tokens \((?P<refused>\d+)\) is smaller than max_model_len \((?P<fitting>\d+)\)",
        "--max-num-batched-tokens",
    ),
)

_SHRUNKEN_CONTEXT = re.compile(r"(?:max_model_len: reduced|(?:reduced|Lowering) max_model_len) from (\d+) to (\d+)")
_BEARS_ON_A_SCORE = re.compile(
    r"Ignoring weights for|LoRA (target )?module .*ignored|Ignoring enable_thinking"
    r"|reduced? accuracy|accuracy (may be affected|issues|drop|will likely)|incorrect outputs"
    r"|Casting \S+ to \S*float16|Falling back to \S*float16|Using LongRoPE scaling"
    r"|sampling parameters have been overridden",
    re.I,
)

# vLLM begins each line of a record, and so of a traceback too, with the process, the level, the time and the place.
_LINE = re.compile(
    r"(?P<header>(?:\((?P<process>[^()]+ pid=\d+)\) ?|\[rank\d+\]: ?)*"
    r"(?:(?P<level>DEBUG|INFO|WARNING|ERROR|CRITICAL)\b:?(?: [\d-]+ [\d:]+)?(?: \[\S+:\d+\])?)?)"
    r"\s*(?P<text>.*)"
)
_COLOUR = re.compile(r"\\x1b\[[\d;]*m")
_HEALTHY_LEVELS = ("DEBUG", "INFO", "WARNING")
_ERROR = re.compile(
    r"[\w.]*(Error|Exception)(: |:?$)|([a-z_]\w*\.)+(?!\w*Warning)[A-Z]\w*: "
    r"|\S+( serve)?: error: |Fatal Python error: |what\(\): "
)
_FRAME = re.compile(r'File "(?:.*/)?(?P<file>[^/"]+)", line (?P<line>\d+)')
_CHAINING = re.compile(r"During handling of the above exception|The above exception was the direct cause")
_FATAL = re.compile(r"WorkerProc (failed|hit an exception)|EngineCore (failed to start|encountered a fatal error)")
_GOING_ON = re.compile(
    r"Starting to load model|Model loading took|init engine .* took|startup complete|HTTP/1\.1\" [24]"
)
# These errors only say that another process, or an earlier step, has failed.
_ECHO = re.compile(
    r"See (root cause|stack trace)|EngineDeadError|Failed to load the (model config|tokenizer)"
    r"|(died|exited) unexpectedly|died with exit code"
)
# A process gets these when its peer has failed, and may log them before the peer logs why.
_LOST_PEER = re.compile(r"Connection (closed|reset) by peer|BrokenPipeError|EOFError|RuntimeError: cancelled")
_ENGINE_GONE = re.compile(r"EngineDeadError|(died|exited) unexpectedly|(Engine core|WorkerProc) initialization failed")
_OFTEN_MEMORY = "The system does that when it runs out of memory, as does a job's or a container's limit."
_MOST_MESSAGE_LINES = 4


class _Line(NamedTuple):
    header: str
    process: str | None
    level: str | None
    text: str


class Refusal(NamedTuple):
    """A value that vLLM has refused, with the one that it says would fit."""

    flag: str
    refused: int
    fitting: int


@dataclass
class _Failure:
    """One traceback, with the errors that it chains."""

    errors: list[list[str]] = field(default_factory=list)
    """The lines of each error's message, the earliest error first."""
    frame: str = ""
    statement: str = ""
    header: str | None = None
    """While the last message may go on, the header that its further lines would have."""
    is_chaining: bool = False

    @property
    def messages(self) -> list[str]:
        joined = (" ".join(lines) for lines in self.errors)
        return [message for message in joined if not _ECHO.search(message)]

    def add_error(self, line: _Line) -> None:
        text = line.text
        # An assertion often has no message, and then only its place tells what is wrong.
        if ": " not in text and self.frame:
            text = f"{text.rstrip(':')} in {self.frame}: {self.statement}"
        self.errors.append([text])
        self.header = line.header
        self.is_chaining = False

    def add_other(self, line: _Line) -> None:
        frame = _FRAME.match(line.text)
        if frame:
            self.frame = f"{frame['file']}, line {frame['line']}"
            self.statement = ""
        elif self.frame and not self.statement:
            self.statement = line.text
        if _CHAINING.match(line.text):
            self.is_chaining = True
        if frame or self.is_chaining or line.header != self.header or line.text.startswith("Traceback"):
            self.header = None
        elif len(self.errors[-1]) < _MOST_MESSAGE_LINES and not _ECHO.search(line.text):
            self.errors[-1].append(line.text)


def phase_of(lines: Sequence[str]) -> str:
    """Name the furthest phase of loading that a log shows."""
    text = "\n".join(lines)
    return next((words for pattern, words in reversed(_PHASES) if re.search(pattern, text)), "starting up")


def warnings_in(lines: Iterable[str]) -> list[str]:
    """Return the server's warnings that bear on a score, but for a shrunken context."""
    telling = _parsed(filter(_BEARS_ON_A_SCORE.search, lines))
    return [line.text for line in telling if line.level == "WARNING"]


def shrunken_contexts_in(lines: Iterable[str]) -> list[tuple[int, int]]:
    """Return the length before and after each time that the server has lowered its context."""
    matches = filter(None, map(_SHRUNKEN_CONTEXT.search, lines))
    return [(int(match[1]), int(match[2])) for match in matches]


def refusal_in(lines: Sequence[str]) -> Refusal | None:
    """Return the refusal that has ended a start, if it names the value that would fit."""
    failures = _fatal_failures(list(_parsed(lines)))
    for pattern, flag in _REFUSALS:
        matches = [re.search(pattern, " ".join(failure.messages)) for failure in failures]
        if matches and matches[0]:
            # Replicas may differ in their free memory, and the value has to fit all of them.
            fitting = min(int(match["fitting"]) for match in matches if match)
            return Refusal(flag, int(matches[0]["refused"]), fitting) if fitting else None
    return None


def diagnose(lines: Sequence[str]) -> str:
    """Explain an exit from the log, in which the supervisor has given its account of the exit status."""
    *lines, status = _up_to_the_status(lines)
    if status.endswith("signal 9."):
        return f"{status} {_OFTEN_MEMORY}"
    if REPORTS_NAN.search("\n".join(lines)):
        return NAN_OUTPUTS
    parsed = list(_parsed(lines))
    failures = _fatal_failures(parsed)
    messages = failures[0].messages if failures else _known_complaints(_since_last_progress(parsed))
    if messages:
        return _explained(status, messages)
    if any(map(_ENGINE_GONE.search, lines)):
        return f"{status} Its engine's process had ended without an error, so it was probably killed. {_OFTEN_MEMORY}"
    last_words = [line.text for line in parsed[-1:] if line.level not in _HEALTHY_LEVELS]
    return _explained(status, last_words) if last_words and "signal" not in status else status


def _up_to_the_status(lines: Sequence[str]) -> Sequence[str]:
    """Drop what the server's other processes have written while the supervisor was ending them."""
    for number, line in enumerate(lines):
        if line.startswith(("The server exited with status", "The server was ended by signal")):
            return lines[: number + 1]
    return lines or ["It left no log."]


def _explained(status: str, messages: Sequence[str]) -> str:
    _, is_ours, fault = messages[-1].partition("WeightsError: ")
    if is_ours:
        return fault
    said = f"{status} Its log says: {excerpt(messages[0], 600)}"
    if messages[-1] != messages[0]:
        said += f"\nThat led to: {excerpt(messages[-1], 600)}"
    text = "\n".join(messages)
    advice = next((advice for pattern, advice in _CAUSES if re.search(pattern, text, re.I)), None)
    return f"{said}\n{advice}" if advice else said


def _parsed(lines: Iterable[str]) -> Iterator[_Line]:
    for line in lines:
        match = _LINE.match(_COLOUR.sub("", line))
        if match and match["text"]:
            yield _Line(match["header"].strip(), match["process"], match["level"], match["text"])


def _fatal_failures(lines: Sequence[_Line]) -> list[_Failure]:
    """List the failures that may have ended a server, the likeliest cause first.

    A server survives some errors, such as a missing optional library or a bad request. So the search begins where vLLM
    first calls something fatal, and failing that after the last sign that it has gone on.
    """
    fatal = [number for number, line in enumerate(lines) if _FATAL.search(line.text)]
    failures = _failures(lines[fatal[0] :]) if fatal else []
    failures = failures or _failures(_since_last_progress(lines))
    return sorted(failures, key=lambda failure: bool(_LOST_PEER.search(failure.messages[0])))


def _since_last_progress(lines: Sequence[_Line]) -> Sequence[_Line]:
    going_on = [number for number, line in enumerate(lines) if _GOING_ON.search(line.text)]
    return lines[max(going_on, default=0) :]


def _failures(lines: Sequence[_Line]) -> list[_Failure]:
    """Gather each process's tracebacks, whose lines are mixed with the others', in the order of their first errors."""
    failures: list[_Failure] = []
    current: dict[str | None, _Failure] = {}
    exiting: set[str | None] = set()
    for line in lines:
        if line.text.startswith("Exception ignored"):
            exiting.add(line.process)
        if line.level in _HEALTHY_LEVELS or line.process in exiting:
            continue
        is_error = _ERROR.match(line.text)
        failure = current.setdefault(line.process, _Failure())
        if (is_error or line.text.startswith("Traceback")) and failure.errors and not failure.is_chaining:
            failure = _Failure()
            current[line.process] = failure
        if not is_error:
            failure.add_other(line)
            continue
        if not failure.errors:
            failures.append(failure)
        failure.add_error(line)
    return [failure for failure in failures if failure.messages]


def _known_complaints(lines: Sequence[_Line]) -> list[str]:
    """Find a known cause in a log that has no exception."""
    faulty = (line.text for line in lines if line.level not in _HEALTHY_LEVELS and not _ECHO.search(line.text))
    known = [text for text in faulty if any(re.search(pattern, text, re.I) for pattern, _ in _CAUSES)]
    return [text for text in known if "Warning:" not in text][:1]
