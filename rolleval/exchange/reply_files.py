"""Read replies, with their prompts and their model, from a batch's output, EvalScope's and lm-eval's files."""

import re
from collections.abc import Collection, Iterator, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from rolleval.datasets.benchmark import Message
from rolleval.datasets.text_files import open_text, read_text
from rolleval.errors import InputError
from rolleval.exchange.evalscope import request_settings
from rolleval.models.batch_format import outcome_of
from rolleval.models.responses import (
    Cause,
    Completion,
    Fault,
    field_of,
    first_choice,
    first_of,
    interpret_document,
    parse_body,
)
from rolleval.text import excerpt

MOST_LINE_CHARS = 20_000_000

_MOST_RESULTS_BYTES = 64 << 20
_LM_EVAL_MAX_TOKENS = 256
_LM_EVAL_SAMPLES = re.compile(r"samples_.+_(?P<date>\d{4}-\d\d-\d\dT[\d.-]+)\.jsonl")
_EVALSCOPE_FINISHES = {"max_tokens": "length", "model_length": "length", "unknown": None}

_SPECIAL_TOKENS = (
    r"<[|\uff5c][^<>\n]{1,40}[|\uff5c]>",  # ChatML, Llama 3 and 4, Phi, GLM, Granite, DeepSeek, Command, gpt-oss
    r"</?s>|<bos>|<eos>|<sop>|\[gMASK\]|<seed:[be]os>",
    r"<(?:start|end)_of_turn>|<\|turn>|<turn\|>",  # Gemma
    r"\[/?INST\]|\[/?SYSTEM_PROMPT\]|<</?SYS>>",  # Mistral, Llama 2
    r"\[\|\w{1,20}\|\]",  # EXAONE
)
_PLAIN_LABELS = r"(?<![^\s>])(?:### )?(?:USER|User|Human|Instruction|ASSISTANT|Assistant|Response):"
_MARKER = re.compile(f"({'|'.join(_SPECIAL_TOKENS)})")
_MARKER_OR_LABEL = re.compile(f"({'|'.join(_SPECIAL_TOKENS)}|{_PLAIN_LABELS})")
_ENDS_WITH_LABEL = re.compile(r"(ASSISTANT|Assistant|### Response):\Z")

_ROLE_OF_MARKER = {
    "assistant": re.compile(r"assistant|chatbot|response:|\[/INST\]", re.I),
    "system": re.compile(r"(?<!/)system|<<SYS>>", re.I),
    "user": re.compile(r"user|human|instruction:|\[INST\]|<</SYS>>", re.I),
}
_ROLE_WORD = re.compile(r"(system|developer|user|assistant|model)(\n|\Z)")
_ROLE_OF_WORD = {"developer": "system", "model": "assistant"}

_NO_THINKING = re.compile(r"(<think>\s*</think>|<\|channel>thought\s*<channel\|>)\Z")
_THINKING_TAG = re.compile(r"</?think>\Z")

_DEFAULT_SYSTEM_TEXT = re.compile(
    "|".join(
        (
            r"Cutting Knowledge Date: .*\nToday Date: .*",
            r"You are Qwen, created by Alibaba Cloud\. You are a helpful assistant\.",
            r"You are a helpful AI assistant named SmolLM, trained by Hugging Face",
            r"Knowledge Cutoff Date: .*\s+Today's Date: .*\s+You are Granite, developed by IBM\..*",
            r"You are ChatGPT, a large language model trained by OpenAI\.(?s:.*?)# Valid channels: .*",
            r"# Instructions",
            r"A chat between a curious (user|human) and an artificial intelligence assistant\..*",
            r"Below is an instruction that describes a task\..*",
            r"You are (a|Kimi, an) (helpful )?(AI )?assistant( created by Moonshot AI)?\.?\Z",
        )
    )
)
"""Templates write these by themselves, and so they do for rolleval's requests too."""


class Author(NamedTuple):
    """The model that wrote a reply, as far as the files tell."""

    name: str
    is_stated: bool
    """Otherwise the name is that of the file's folder, which may or may not be called after a model."""


def other_models(authors: Collection[Author], model: str, model_id: str | None) -> set[Author]:
    """Return the authors whose replies are not those of `model`, or refuse files in which that cannot be told."""
    names = {_parts(author.name) for author in authors}
    ours = [_parts(name) for name in (model, model_id) if name]
    matching = names.intersection(ours) or {name for name in names if any(_is_same(name, own) for own in ours)}
    if len(matching) == 1:
        return {author for author in authors if _parts(author.name) not in matching}
    if len(names) > 1:
        listed = excerpt(", ".join(sorted({author.name for author in authors})), 400)
        raise InputError(
            f"the files seem to hold the replies of several models, and --model {model} does not single one out: "
            f"{listed}. Give one of those as --model, or import one folder at a time."
        )
    # With --model-id, the user vouches for the only model that the files have.
    return set() if model_id else {author for author in authors if author.is_stated}


def _parts(name: str) -> tuple[str, ...]:
    """Split a name at its slashes. For a folder's name, the harnesses replace those and other signs in their ways."""
    parts = (re.sub(r"[\W_]+", "-", part).strip("-") for part in re.split(r"/|__", name.lower()))
    return tuple(part for part in parts if part)


def _is_same(name: tuple[str, ...], other: tuple[str, ...]) -> bool:
    """Tell whether one name is the end of the other, since EvalScope keeps only what follows the last slash."""
    if "-".join(name) == "-".join(other):
        return True
    shorter, longer = sorted((name, other), key=len)
    return bool(shorter) and longer[-len(shorter) :] == shorter


class Reply(NamedTuple):
    """One line's reply. It has either the `custom_id` that `rolleval prompts` gave it, or its prompt."""

    source: str
    outcome: Completion | Fault
    custom_id: str | None = None
    prompt: list[Message] | str | None = None
    """A text is a prompt as the model got it, with its chat template if it had one."""
    identity: object = None
    """This is the same for lines that repeat one reply, as lm-eval's do for each filter."""
    author: Author | None = None
    settings: dict[str, Any] | None = None
    """The request's `temperature`, `max_tokens` and `extra_body`, as far as the files say."""
    usual_settings: dict[str, Any] = {}
    """What the harness uses where the files do not say."""
    lacks_system_prompt: bool = False
    """The harness is known to have sent none, so any such text in the prompt is the chat template's own."""


class Line(NamedTuple):
    place: str
    replies: list[Reply]
    """The list is empty if the line cannot be read."""


def reply_files(locations: Sequence[str]) -> list[Path]:
    """List the files, each once. A folder stands for the predictions and samples in it."""
    files = []
    for location in locations:
        if not location.strip():
            raise InputError("the name of a file to import is empty")
        path = Path(location).expanduser()
        if path.is_dir():
            found = [file for file in sorted(path.rglob("*.jsonl")) if "reviews" not in file.relative_to(path).parts]
            if not found:
                raise InputError(f"there is no .jsonl file in {location}")
            files += found
        elif path.is_file():
            files.append(path)
        else:
            raise InputError(f"there is no file {location}")
    return list({file.resolve(): file for file in files}.values())


class _Surroundings:
    """What a harness has recorded beside one file of replies. Each record is read when it is first needed."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._folder = path.absolute().parent

    @cached_property
    def evalscope_settings(self) -> dict[str, Any] | None:
        """The settings in the config that EvalScope keeps beside its folder `predictions`."""
        paths = sorted(self._folder.parent.parent.glob("configs/task_config*.yaml"))
        configs = [_read_yaml(path) for path in paths]
        # Runs of several models may share the folder, and each names its predictions after its `model_id`.
        of_model = [config for config in configs if field_of(config, "model_id") == self._folder.name] or configs
        generation = field_of(of_model[-1], "generation_config") if of_model else None
        return request_settings(generation) if isinstance(generation, dict) else None

    @cached_property
    def lm_eval_results(self) -> dict[str, Any]:
        """The results that lm-eval has written along with the samples, under the same date."""
        name = _LM_EVAL_SAMPLES.fullmatch(self.path.name)
        path = min(self._folder.glob(f"*_{name['date']}.json"), default=None) if name else None
        if not path:
            return {}
        with path.open("rb") as file:
            results = parse_body(file.read(_MOST_RESULTS_BYTES))
        return results if isinstance(results, dict) else {}

    @cached_property
    def lm_eval_author(self) -> Author:
        name = self.lm_eval_results.get("model_name")
        if isinstance(name, str) and name:
            return Author(name, is_stated=True)
        # lm-eval calls the folder after the model, with two underscores for each slash.
        is_named_by_lm_eval = "__" in self._folder.name and _LM_EVAL_SAMPLES.fullmatch(self.path.name) is not None
        return Author(self._folder.name, is_stated=is_named_by_lm_eval)

    @cached_property
    def lm_eval_lacks_system_prompt(self) -> bool:
        results = self.lm_eval_results
        if "system_instruction" not in results or results["system_instruction"]:
            return False
        # Under a chat template, a task's description becomes the system prompt too.
        tasks = results["configs"].values() if isinstance(results.get("configs"), dict) else []
        return not any(field_of(task, "description") for task in tasks)

    def evalscope_author(self, record: dict[str, Any]) -> Author:
        name = record.get("model")
        if isinstance(name, str) and name:
            return Author(name, is_stated=True)
        return Author(self._folder.name, is_stated=self._folder.parent.name == "predictions")


def lines_of(path: Path, encoding: str | None) -> Iterator[Line]:
    """Yield a file's lines. A broken one does not end the import, since a job that was killed leaves one behind."""
    surroundings = _Surroundings(path)
    is_known = False
    try:
        with open_text(path, str(path), encoding) as file:
            for number, line in enumerate(iter(partial(file.readline, MOST_LINE_CHARS + 1), ""), 1):
                place = f"{path}, line {number}"
                if len(line) > MOST_LINE_CHARS and not line.endswith("\n"):
                    raise InputError(f"{place} is longer than the limit of {MOST_LINE_CHARS:,} characters")
                text = line.strip("\ufeff\x1a \t\n")
                if not text:
                    continue
                record = parse_body(text.encode(errors="replace"))
                replies = list(_replies_in(record, place, surroundings)) if isinstance(record, dict) else []
                is_known |= bool(replies)
                yield Line(place, replies)
    except OSError as error:
        raise InputError(f"cannot read {error.filename or path}: {error.strerror or error}") from None
    if not is_known and path.stat().st_size:
        raise InputError(
            f"{path} has no line with a reply. It must be the output of a batch, a file under EvalScope's "
            "predictions/, or one of lm-eval's samples_*.jsonl for a task that generates text."
        )


def _replies_in(record: dict[str, Any], place: str, surroundings: _Surroundings) -> Iterator[Reply]:
    if isinstance(record.get("custom_id"), str):
        if "body" in record:
            raise InputError(f"{place} is a request. Import the file of replies that the batch wrote for it")
        yield Reply("a batch", outcome_of(record), custom_id=record["custom_id"])
        return
    output = record.get("model_output")
    messages = _asked(record.get("messages")) if output else None
    if messages:
        identity = (str(field_of(field_of(first_choice(output), "message"), "id")), str(record.get("index")))
        yield Reply(
            source="EvalScope",
            outcome=_evalscope_outcome(output),
            prompt=messages,
            identity=identity,
            author=surroundings.evalscope_author(record),
            settings=surroundings.evalscope_settings,
        )
        return
    texts = first_of(record.get("resps"))
    if isinstance(texts, list):
        yield from _lm_eval_replies(record, texts, surroundings)


def _asked(messages: Any) -> list[Message] | None:
    """Return a conversation up to the user's last message. EvalScope adds the reply to it."""
    turns = [{"role": str(field_of(turn, "role")), "content": _text_in(turn)} for turn in _as_list(messages)]
    while turns and turns[-1]["role"] != "user":
        turns.pop()
    return turns or None


def _text_in(message: Any, kind: str = "text") -> str:
    content = field_of(message, "content")
    if isinstance(content, str):
        return content if kind == "text" else ""
    return "".join(str(field_of(block, kind) or "") for block in _as_list(content) if field_of(block, "type") == kind)


def _evalscope_outcome(output: Any) -> Completion | Fault:
    choice = first_choice(output)
    usage = field_of(output, "usage")
    message = field_of(choice, "message")
    reason = str(field_of(choice, "stop_reason") or "unknown")
    if reason == "model_length" and not field_of(usage, "output_tokens"):
        # EvalScope stores the refusal of a long prompt as if it were the model's reply.
        return Fault(Cause.TOO_LONG, _text_in(message))
    reply = {"content": _text_in(message), "reasoning": _text_in(message, "reasoning") or None}
    counts = {
        "prompt_tokens": field_of(usage, "input_tokens"),
        "completion_tokens": field_of(usage, "output_tokens"),
        "completion_tokens_details": {"reasoning_tokens": field_of(usage, "reasoning_tokens")},
    }
    choices = [{"message": reply, "finish_reason": _EVALSCOPE_FINISHES.get(reason, reason)}]
    document = {"model": field_of(output, "model"), "error": field_of(output, "error")}
    return interpret_document(200, document | {"choices": choices, "usage": counts})


def _read_yaml(path: Path) -> Any:
    try:
        return yaml.safe_load(read_text(path, "config"))
    except yaml.YAMLError:
        raise InputError(f"{path} is not valid YAML") from None


def _lm_eval_replies(record: dict[str, Any], texts: list[Any], surroundings: _Surroundings) -> Iterator[Reply]:
    arguments = field_of(record.get("arguments"), "gen_args_0")
    asked = field_of(arguments, "arg_0")
    options = field_of(arguments, "arg_1")
    # For a chat API, lm-eval writes the messages as JSON inside a list.
    prompt = asked if isinstance(asked, str) else _asked(parse_body(str(first_of(asked)).encode()))
    if not (prompt and isinstance(options, dict)):
        return
    body = {name: value for name, value in options.items() if name != "do_sample"}
    settings = {"temperature": body.pop("temperature", 0)}
    limit = body.pop("max_tokens", body.pop("max_gen_toks", None))
    if limit:
        settings["max_tokens"] = limit
    stops = body.pop("until", None)
    if stops:
        body["stop"] = stops
    for number, text in enumerate(text for text in texts if isinstance(text, str)):
        yield Reply(
            source="lm-eval",
            outcome=Completion(text) if text.strip() else Fault(Cause.REQUEST, "lm-eval's reply is empty"),
            prompt=prompt,
            identity=(surroundings.path.name, str(record.get("doc_id")), number),
            author=surroundings.lm_eval_author,
            settings=settings | {"extra_body": body},
            usual_settings={"max_tokens": _LM_EVAL_MAX_TOKENS},
            lacks_system_prompt=surroundings.lm_eval_lacks_system_prompt,
        )


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []


class Conversation(NamedTuple):
    system_text: str
    turns: list[Message]
    """The user's and the assistant's messages, without the white space around them, which many templates trim."""
    forbids_thinking: bool
    """The template has closed the model's thinking before it began, as with `enable_thinking=False`."""

    def messages(self, system_prompt: str | None, *, has_only_default_system_text: bool) -> list[Message]:
        """Return the messages that were put into the template, given the system prompt that they should have had."""
        expected = (system_prompt or "").strip()
        written = self.system_text
        if has_only_default_system_text:
            written = ""
        elif not expected or written != expected:
            written = _DEFAULT_SYSTEM_TEXT.sub("", written).strip()
        if written:
            return [{"role": "system", "content": written}, *self.turns]
        first, *others = self.turns
        if expected and first["content"].startswith(expected):
            # A template without a system role puts that text before the first question.
            question = {"role": first["role"], "content": first["content"].removeprefix(expected).strip()}
            return [{"role": "system", "content": expected}, question, *others]
        return self.turns


def conversation_in(text: str) -> Conversation | None:
    """Take a templated prompt apart, or return None unless it ends by opening an empty turn of the assistant."""
    text, closed_thoughts = _NO_THINKING.subn("", text.rstrip())
    text = _THINKING_TAG.sub("", text).rstrip()
    pieces = list(_pieces(text))
    if pieces[-1] != ("assistant", ""):
        return None
    system_text = "\n\n".join(content for role, content in pieces if role == "system" and content)
    turns = [{"role": role, "content": content} for role, content in pieces if role != "system" and content]
    if not turns or turns[-1]["role"] != "user":
        return None
    return Conversation(system_text, turns, forbids_thinking=closed_thoughts > 0)


def _pieces(text: str) -> Iterator[tuple[str, str]]:
    """Yield each stretch of text between two markers, with the role whose turn it is in."""
    # Labels such as `User:` may also stand inside a question, so they count only where the template ends with one.
    splitter = _MARKER_OR_LABEL if _ENDS_WITH_LABEL.search(text) else _MARKER
    opening, *rest = splitter.split(text)
    role = "system"
    yield role, opening.strip()
    for marker, content in zip(rest[::2], rest[1::2], strict=True):
        named_role = next((name for name, pattern in _ROLE_OF_MARKER.items() if pattern.search(marker)), None)
        word = _ROLE_WORD.match(content)
        if word:
            role = _ROLE_OF_WORD.get(word[1], word[1])
            yield role, content[word.end() :].strip()
        else:
            role = named_role or role
            yield role, content.strip()
