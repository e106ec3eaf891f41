"""What to do about a stop or an unfinished run, chosen by its kind, for a terminal or for a form in Prefect's UI."""

import json
import shlex
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple, get_args

from rolleval.config import JUDGE_KEY_VARIABLE, Hub, Part, flag_of
from rolleval.errors import InputError
from rolleval.results import RunResult, StopKind, StopReason

NO_REPLY = StopReason(kind="other", text="Some rows got no reply.")
"""The reason of a run that is incomplete although nothing has stopped it."""

NEEDS_A_NEW_RUN: tuple[StopKind, ...] = ("model_changed", "no_usage")
"""A resume would only meet these stops again."""

_field_titles: ContextVar[Mapping[str, str] | None] = ContextVar("field titles", default=None)


class Remedy(NamedTuple):
    """What to change before going on. The names in braces are filled in for the model under test or for the judge."""

    with_flags: str
    with_watch_file: str


_CHECK_KEY = "Check the {role}'s key in the watch file, and the secret that it names."
_CHECK_ADDRESS = "Check the {role}'s URL in the watch file, and that the server is up."
_REMEDIES: dict[StopKind, Remedy] = {
    "no_price": Remedy("Give {price} IN,OUT.", "Give it `price = [IN, OUT]` in the watch file, or run with no cap."),
    "no_usage": Remedy("Start a new run without --max-cost.", "Start a new run without a cap."),
    "key": Remedy("Check {api_key} or {key_variable}.", _CHECK_KEY),
    "key_or_header": Remedy(
        "Check {api_key}, {api_key}-command and {header}.",
        "Check the {role}'s key, key command and headers in the watch file.",
    ),
    "key_not_sent": Remedy("Give {api_key}: {key_variable} is not sent, since the run began without it.", _CHECK_KEY),
    "key_command": Remedy("Mend the command, then resume.", "Mend the key command in the watch file."),
    "forbidden": Remedy(
        "Check {api_key} or {key_variable}, {header}, and what the account may use.",
        "Check the {role}'s key and headers in the watch file, and what the account may use.",
    ),
    "quota": Remedy("Add some, then resume.", "Add some."),
    "address": Remedy("Check {api_url}, and that the server is up.", _CHECK_ADDRESS),
    "unknown_model": Remedy("Check {model}.", "Check the {role}'s name in the watch file."),
    "no_route": Remedy(
        "Check {model} and {api_url}, which usually ends in /v1.",
        "Check the {role}'s name and URL in the watch file. The URL usually ends in /v1.",
    ),
    "no_chat_template": Remedy(
        "For a base model, add --completions.",
        "For a base model, set `completions = true` in the watch file, and start a new run.",
    ),
    "no_logprobs": Remedy("Use --method generate.", "Start a new run with the method generate."),
    "responses_only": Remedy(
        "rolleval asks only /chat/completions, so choose another {model}, or put a gateway such as LiteLLM in front. "
        "A base model needs --completions instead.",
        "rolleval asks only /chat/completions, so choose another {role}, or put a gateway such as LiteLLM in front. "
        "A base model needs `completions = true` in the watch file instead.",
    ),
    "thinking_refused": Remedy(
        "Unless that names another remedy, start a run without --thinking.",
        "Unless that names another remedy, start a new run with no `thinking` in the form or the watch file.",
    ),
    "unfit_rows": Remedy("Use --method letters or generate.", "Start a new run with the method letters or generate."),
    "rejections": Remedy(
        "Check --extra-body, --constrain, --temperature and --max-tokens, and the model's context length.",
        "Check the run's temperature and tokens for a reply, `extra_body` and `constrain` in the watch file, and the "
        "model's context length. Then start a new run.",
    ),
    "last_rows_rejected": Remedy(
        "They count as failed. Resume when that is mended, or with --accept-failed if the rows are at fault.",
        "They count as failed. Have that mended, or set `accept_failed = true` in the watch file if the rows are at "
        "fault.",
    ),
    "outage": Remedy("Resume when it is back.", "Wait until it is back."),
    "long_wait": Remedy("Resume after that.", "Wait that long."),
    "model_changed": Remedy(
        "To ask the new model, start a run with --fresh; or with a --model-id for each set of weights, which keeps the "
        "answers of all. If the weights are the same, --same-model reuses the answers.",
        "To ask the new model, give it a new `model_id` in the watch file, and start a new run.",
    ),
}
_FOR_A_JUDGE: dict[StopKind, Remedy] = {
    "no_price": Remedy(
        "Give {price} IN,OUT.",
        "In the watch file, give it `price = [IN, OUT]` if it is a listed model, and `judge_price` if it is only a "
        "model's judge. Or set no cap.",
    ),
    "rejections": Remedy(
        "Check {max_tokens}, and the model's context length.",
        "Check `judge_max_tokens` in the watch file, and the judge's context length.",
    ),
    "model_changed": Remedy(
        "To have the new judge mark every reply, add --judge-fresh. If the weights are the same, --same-model reuses "
        "the answers.",
        "Choose another judge. Only a terminal can have this one mark every reply anew: "
        "`rolleval rescore RUN --judge-fresh`.",
    ),
}
_IF_THE_ROWS_ARE_AT_FAULT = Remedy(
    "If only these rows get that error, resume with --accept-failed.",
    "If only these rows get that error, set `accept_failed = true` in the watch file.",
)

_CHECK_THE_FIELDS = "For a model that it does not list, check the fields “Another model”, and start a new run."
_LIST_IT_FIRST = "A model that the file does not list has to be listed for that."
_FOR_AN_UNLISTED_MODEL: dict[StopKind, str] = {
    "key": _CHECK_THE_FIELDS,
    "key_not_sent": _CHECK_THE_FIELDS,
    "forbidden": _CHECK_THE_FIELDS,
    "address": _CHECK_THE_FIELDS,
    "unknown_model": _CHECK_THE_FIELDS,
    "no_route": _CHECK_THE_FIELDS,
    "no_price": _LIST_IT_FIRST,
    "model_changed": _LIST_IT_FIRST,
}
_RETRY_GOES_ON_AFTER: tuple[StopKind, ...] = (
    "key",
    "key_or_header",
    "key_not_sent",
    "key_command",
    "forbidden",
    "no_price",
)

CHANGED_IN_A_FILE = (
    "To ask the new model, give it a new `model_id` in the file, or give --fresh to one `rolleval run` of it. If the "
    "weights are the same, give --same-model to a run that has all of the file's settings for this model."
)
"""The remedy for a changed model in a roll or a pick, which have none of these flags themselves."""


class StoppedError(InputError):
    """Bad input of a known kind. Its message ends with the remedy for whoever reads it."""

    def __init__(self, reason: StopReason) -> None:
        super().__init__(reason)
        self.reason = reason

    def __str__(self) -> str:
        return with_remedy(self.reason)


class NextStep(NamedTuple):
    """A command with which to go on in a terminal, and what it is for."""

    purpose: str
    command: str

    def __str__(self) -> str:
        return f"{self.purpose}: {self.command}"


@contextmanager
def advising_on_form(field_titles: Mapping[str, str]) -> Iterator[None]:
    """Advise somebody who has a form and the watch file, and no terminal. The titles are by their options' names."""
    token = _field_titles.set(field_titles)
    try:
        yield
    finally:
        _field_titles.reset(token)


def is_for_a_form() -> bool:
    return _field_titles.get() is not None


def option_name(option: str) -> str:
    """Name an option in a message about bad input: by its flag, by its field on the form, or by its key in the file."""
    titles = _field_titles.get()
    if titles is None:
        return flag_of(option)
    if option in titles:
        return f"the field “{titles[option]}”"
    return f"`{option}` in the watch file"


def option_with(option: str, value: str | bool) -> str:
    """Name an option with a value: `--method text`, the choice in its field, or its line in the watch file."""
    titles = _field_titles.get()
    if titles is None:
        return flag_of(option) if value is True else f"{flag_of(option)} {value}"
    if option in titles:
        return f"{value} in {option_name(option)}"
    return f"`{option} = {json.dumps(value)}` in the watch file"


def for_the_reader(in_a_terminal: str, on_a_form: str) -> str:
    """Choose between two wordings, where a form needs more than other names for the options."""
    return on_a_form if is_for_a_form() else in_a_terminal


def way_to_ask_anew() -> str:
    """Name what keeps a run from reusing stored answers. Neither a form nor a watch file has --fresh."""
    return for_the_reader("--fresh", "a new `model_id` in the watch file")


def note_on_flags() -> str | None:
    """Tell the reader of a form's page what the flags in an error stand for. A terminal needs no such note."""
    if not is_for_a_form():
        return None
    return (
        "If this names a flag, that is the form's field whose help gives it, or else a key in the watch file: "
        "--extra-body is `extra_body`."
    )


def for_a_terminal(reason: StopReason) -> str:
    """Return a reason with its remedy in flags. This is the text that the store keeps."""
    return _sentences(reason.text, *(remedy.with_flags for remedy in _remedies(reason)))


def with_remedy(reason: StopReason) -> str:
    """Return a reason with its remedy, for the form that has started this work or else for a terminal."""
    if not is_for_a_form():
        return for_a_terminal(reason)
    titles = _field_titles.get() or {}
    if "other_model" in titles and reason.role == "model":
        return _sentences(for_a_watch_file(reason), _FOR_AN_UNLISTED_MODEL.get(reason.kind, ""))
    return for_a_watch_file(reason)


def for_a_watch_file(reason: StopReason) -> str:
    """Return a reason with its remedy, for a model whose options come from a watch file."""
    return _sentences(reason.text, *(remedy.with_watch_file for remedy in _remedies(reason)))


def reason_of(result: RunResult) -> StopReason:
    """Say why a run is incomplete. A stored result may have only a text."""
    if result.stop_reason:
        return result.stop_reason
    if result.stopped:
        return StopReason(kind="other", text=result.stopped)
    return NO_REPLY


def next_step(result: RunResult) -> NextStep:
    """Choose the command that takes an unfinished run further."""
    if result.state in ("running", "queued"):
        return NextStep("To watch it", _command("show", result, "--follow"))
    reason = reason_of(result)
    if reason.kind in NEEDS_A_NEW_RUN:
        return _instead_of_resuming(result, reason)
    parts = {process.part: process for process in result.processes if process.part}
    if parts and all(process.state == "complete" for process in parts.values()):
        count = Part.parse(next(iter(parts))).count
        for index in range(1, count + 1):
            part = f"{index}/{count}"
            if part not in parts:
                return NextStep("To run the next part", _command("resume", result, "--part", part))
        return NextStep("To score it", _command("merge", result))
    if result.import_summary:
        for skipped in result.import_summary.skipped:
            if skipped.protocol:
                return NextStep(
                    "To match more of the replies, import them again with", f"--protocol {skipped.protocol}"
                )
    command = result.resume_command or ""
    further = [f"the same {flag_of(option)}" for option in result.key_options]
    if reason.kind == "cap":
        further.insert(0, "a higher --max-cost")
    if further:
        return NextStep(f"To ask only what is missing, run this with {' and '.join(further)}", command)
    return NextStep("To ask only what is missing", command)


def _instead_of_resuming(result: RunResult, reason: StopReason) -> NextStep:
    if reason.kind == "no_usage":
        return NextStep("To ask only what is missing, repeat the command that set the cap without", "--max-cost")
    if reason.role == "model":
        return NextStep("To ask the new model, repeat the command that began this run with", "--fresh")
    if result.has_every_answer:
        return NextStep("To have the new judge mark every reply", _command("rescore", result, "--judge-fresh"))
    return NextStep("To use the new judge, repeat the command that began this run with", "--judge-fresh")


def how_to_go_on(result: RunResult) -> str:
    """Say how to finish a run, on the page of the form that has just worked on it or else in a terminal."""
    if not is_for_a_form():
        return str(next_step(result))
    kind = reason_of(result).kind
    if kind == "cap":
        return (
            f"To go on, start a new run from the same form, with a higher amount in {option_name('max_cost')}. It "
            "reuses what is stored. If the watch file has a lower `max_cost`, raise that too."
        )
    if kind == "unanswered":
        return (
            "To get them, start the flow “evaluate” with the same choices, and with a higher cap if the run had "
            "reached one. It asks only what is missing. Then rescore the new run."
        )
    if kind == "no_usage":
        return "It reuses what is stored."
    if kind == "model_changed":
        return "Retry would only meet the same change."
    return "Retry on this flow run's page, or Resume if it is paused, asks only what is missing."


def failure_on_a_form(error: StoppedError) -> str:
    """Say why a form's flow run has failed, what to change, and which button goes on from there."""
    if error.reason.kind in _RETRY_GOES_ON_AFTER:
        return f"{error} After a change to the file or to a secret, press Retry on this flow run's page."
    return str(error)


def how_to_finish(result: RunResult) -> str:
    """Say what to do about an unfinished run that another command has refused."""
    if result.state in ("running", "queued"):
        return f"It is {result.state}. {next_step(result)}"
    return str(next_step(result))


def failure_in_a_roll(reason: StopReason) -> str:
    """Say why a roll has not finished a model, and what the next roll needs."""
    if reason.kind == "cap":
        return f"{reason.text} Raise the model's `max_cost` in the watch file, and the next roll goes on from here."
    if reason.kind == "model_changed" and reason.role == "model":
        return f"{reason.text} {CHANGED_IN_A_FILE}"
    if reason.kind == "no_usage":
        return f"{reason.text} Roll this model without `max_cost`, `roll_max_cost` and --max-cost."
    return f"{for_a_watch_file(reason)} The next roll tries again, within the file's limits."


def how_to_repeat(kind: StopKind | None) -> str:
    """Say how to go on with a command that has several runs, such as a pick or a pattern of checkpoints."""
    if kind == "cap":
        return "With a higher --max-cost, the same command goes on from here."
    if kind == "no_usage":
        return "Without a cap, the same command goes on from here."
    return "The same command goes on from here."


def _remedies(reason: StopReason) -> list[Remedy]:
    remedy = _REMEDIES.get(reason.kind)
    prefix = ""
    names = {"role": reason.role, "key_variable": "OPENAI_API_KEY"}
    if reason.role == "judge":
        remedy = _FOR_A_JUDGE.get(reason.kind, remedy)
        prefix = "judge_"
        names["key_variable"] = JUDGE_KEY_VARIABLE
    for option in ("model", "api_url", "api_key", "header", "max_tokens", "price"):
        names[option] = flag_of(prefix + option)
    remedies = []
    if remedy:
        remedies.append(Remedy(remedy.with_flags.format(**names), remedy.with_watch_file.format(**names)))
    if reason.may_be_the_rows:
        remedies.append(_IF_THE_ROWS_ARE_AT_FAULT)
    return remedies


def _sentences(*sentences: str) -> str:
    return " ".join(sentence for sentence in sentences if sentence)


def _command(verb: str, result: RunResult, *flags: str) -> str:
    return shlex.join(["rolleval", verb, result.run_id, "--store", result.store, *flags])


def command_in(store: str, *words: str) -> str:
    """Write a command that can be pasted in any folder. It names its store, which may have come from a config file."""
    return shlex.join(["rolleval", *words, "--store", store])


def fetch_command(store: str, dataset: str, origin: str, split: str) -> str:
    """Write the command that fetches a dataset again from where it came: a hub, or what `--data` has named."""
    source = ["--hub", origin] if origin in get_args(Hub) else ["--data", f"{dataset}={origin}"]
    return command_in(store, "fetch", dataset, *source, *(["--split", split] if split == "shots" else []))
