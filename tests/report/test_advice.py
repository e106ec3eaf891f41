"""Advice goes by a stop's kind and by who reads it, and never by a message's words."""

import json
import math
import pickle
import re
import shlex
from typing import get_args

import pytest

from rolleval import advice
from rolleval.command_results import CheckpointResults
from rolleval.config import RunConfig
from rolleval.control import Stop
from rolleval.report.rankings import checkpoints_blocks
from rolleval.report.tables import as_markdown
from rolleval.results import StopKind, StopReason
from rolleval.service.watch_fields import ModelFields

TITLES = {"max_cost": "Cost cap", "other_model": "Another model: name"}
CAPPED = ["--price", "0,1e6", "--max-tokens", 4, "--max-cost", 10]
EVERY_REASON = [
    StopReason(kind=kind, text="It {stopped}.", role=role, may_be_the_rows=True)
    for kind in get_args(StopKind)
    for role in ("model", "judge")
]


def test_every_flag_in_a_remedy_exists():
    for reason in EVERY_REASON:
        for flag in re.findall(r"--([a-z-]+)", advice.for_a_terminal(reason)):
            assert flag.replace("-", "_") in RunConfig.model_fields, reason


def test_a_remedy_on_a_form_names_keys_of_the_watch_file_and_no_flag():
    with advice.advising_on_form(TITLES):
        messages = [advice.with_remedy(reason) for reason in EVERY_REASON]
    for message in messages:
        assert message.startswith("It {stopped}.")
        without_commands = re.sub(r"`rolleval [^`]*`", "", message)
        assert "--" not in without_commands
        for key in re.findall(r"`(\w+)", without_commands):
            assert key in RunConfig.model_fields | ModelFields.model_fields


def test_an_error_has_the_remedy_for_its_reader_and_leaves_the_providers_words_alone():
    error = advice.StoppedError(StopReason(kind="key", text="It refused: pass --api-key.", role="judge"))
    error = pickle.loads(pickle.dumps(error))
    assert str(error) == "It refused: pass --api-key. Check --judge-api-key or ROLLEVAL_JUDGE_API_KEY."
    with advice.advising_on_form(TITLES):
        assert str(error).startswith("It refused: pass --api-key. Check the judge's key in the watch file")


@pytest.mark.parametrize(
    ("option", "name"), [("max_cost", "the field “Cost cap”"), ("seed", "`seed` in the watch file")]
)
def test_a_form_names_an_option_by_its_field_or_its_key(option, name):
    with advice.advising_on_form(TITLES):
        assert advice.option_name(option) == name


def test_the_first_kind_stays_and_reaches_dependent_stops():
    stop = Stop()
    earlier = stop.dependent()
    stop.request("Told to.", kind="command", grace=math.inf)
    stop.request("No money.", kind="cap", grace=1)
    assert stop.kind == "command"
    assert earlier.kind == "command"
    assert stop.dependent().kind == "command"
    assert earlier.waits_until < math.inf


def test_the_advice_at_the_cap_finishes_the_run(cli, flags, store):
    stopped = cli("run", *flags, *CAPPED, "--json")
    assert stopped.json()["stop_reason"]["kind"] == "cap"
    assert isinstance(stopped.json()["stopped"], str)
    shown = cli("show", "latest", "--store", store)
    command = shown.stderr.partition("with a higher --max-cost: ")[2]
    finished = cli(*shlex.split(command)[1:], "--max-cost", 1000, "--json")
    assert finished.returncode == 0
    assert finished.json()["stop_reason"] is None


def test_the_words_of_the_cap_choose_no_advice(evaluate):
    result = evaluate(price="0,1e6", max_tokens=4, max_cost=10)
    other = StopReason(kind="other", text=f"{result.stopped} Resume with a higher --max-cost.")
    result = result.model_copy(update={"stopped": other.text, "stop_reason": other})
    assert "--max-cost" not in advice.next_step(result).purpose


def test_a_result_that_was_stored_without_a_kind_opens(cli, flags, store):
    stopped = cli("run", *flags, *CAPPED, "--json").json()["stopped"]
    for path in store.glob("runs/**/*.json"):
        record = json.loads(path.read_bytes())
        if record.pop("stop_reason", None):
            path.write_text(json.dumps(record))
    shown = cli("show", "latest", "--store", store, "--json")
    assert shown.json()["stop_reason"] is None
    assert shown.json()["stopped"] == stopped
    assert "rolleval resume" in shown.stderr


def test_rescoring_an_unfinished_run_says_that_it_asks_nothing(cli, flags, store):
    cli("run", *flags, *CAPPED)
    rescored = cli("rescore", "latest", "--store", store, "--json")
    assert rescored.json()["stop_reason"]["kind"] == "unanswered"
    assert "rolleval resume" in rescored.stderr


def test_the_advice_at_the_cap_suits_a_roll_and_a_pattern(evaluate):
    result = evaluate(price="0,1e6", max_tokens=4, max_cost=10)
    in_a_roll = advice.failure_in_a_roll(result.stop_reason)
    assert "`max_cost` in the watch file" in in_a_roll
    assert "--" not in in_a_roll
    blocks = checkpoints_blocks(CheckpointResults(complete=False, runs=[result], curves=[], failures=[], warnings=[]))
    assert "With a higher --max-cost, the same command goes on" in as_markdown(blocks)


@pytest.mark.parametrize(
    ("option", "value", "in_a_terminal", "on_a_form"),
    [
        ("max_cost", "5", "--max-cost 5", "5 in the field “Cost cap”"),
        ("constrain", True, "--constrain", "`constrain = true` in the watch file"),
        ("protocol", "repaired", "--protocol repaired", '`protocol = "repaired"` in the watch file'),
    ],
)
def test_a_setting_is_written_as_its_reader_would_give_it(option, value, in_a_terminal, on_a_form):
    assert advice.option_with(option, value) == in_a_terminal
    with advice.advising_on_form(TITLES):
        assert advice.option_with(option, value) == on_a_form


def test_the_warnings_of_a_forms_run_name_its_fields(evaluate):
    with advice.advising_on_form({"repeats": "Repeats", "temperature": "Temperature"}):
        warnings = " ".join(evaluate(repeats=2, limit=1).warnings)
    assert "Raise the field “Temperature”." in warnings
    assert "--" not in warnings
