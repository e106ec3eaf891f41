"""Stored answers of an API's model are reused only while the endpoint still serves that model."""

import json
import random
import time
from dataclasses import dataclass, field

import pytest
from aiohttp import web

import rolleval
from rolleval import InputError
from rolleval.models import fingerprints
from rolleval.models.fingerprints import MOST_REQUESTS, PROBES
from testkit.endpoint import StandIn, completion, completion_document, error


@dataclass
class Weights:
    """Answers probes as a model would: by its weights and the prompt, with noise that differs for each request."""

    name: str
    has_logprobs: bool = True
    noise: float = 0.0
    served_name: str = "m"
    chance: random.Random = field(default_factory=lambda: random.Random(0))

    def __call__(self, call):
        own = random.Random(f"{self.name} {call.prompt}")
        word = own.choice(["oak", "elm", "ash", "yew", "fir", "box"]) if self.has_logprobs else str(own.random())
        if not self.has_logprobs and self.chance.random() < self.noise:
            word = str(self.chance.random())
        document = completion_document(word, prompt=call.prompt) | {"model": self.served_name}
        if call.body.get("logprobs"):
            if not self.has_logprobs:
                return error(400, "This model does not support logprobs.")
            values = {token: -5 * own.random() + self.chance.gauss(0, self.noise) for token in (word, *"abcd")}
            listed = [{"token": token, "logprob": value} for token, value in values.items()]
            document["choices"][0]["logprobs"] = {"content": [listed[0] | {"top_logprobs": listed}]}
        return web.json_response(document)


@pytest.mark.parametrize(
    "options", [{}, {"noise": 0.03}, {"has_logprobs": False}], ids=["logprobs", "noisy logprobs", "text"]
)
def test_other_weights_stop_the_run_and_the_same_are_reused(evaluate, endpoint, options):
    endpoint.probe_behaviour = Weights("first", **options)
    first = evaluate()
    assert first.model_check.verdict == "new"
    assert endpoint.probes <= MOST_REQUESTS

    again = evaluate()
    assert again.model_check.verdict == "same"
    assert again.reused == 60
    assert again.warnings == first.warnings

    endpoint.probe_behaviour = Weights("second", **options)
    endpoint.probes = 0
    with pytest.raises(InputError, match=r"no longer the model.*--fresh.*--model-id.*--same-model"):
        evaluate()
    assert endpoint.probes <= MOST_REQUESTS
    assert endpoint.requests == 60


def test_each_choice_works_when_it_is_followed(cli, flags, endpoint, store):
    endpoint.probe_behaviour = Weights("first")
    cli("run", *flags)
    endpoint.probe_behaviour = Weights("second")
    assert cli("run", *flags).returncode == 2
    assert len(rolleval.list_runs(store=store)) == 1

    vouched = cli("run", *flags, "--same-model", "--json").json()
    assert vouched["reused"] == 60
    assert vouched["model_check"]["verdict"] == "vouched"
    assert cli("run", *flags, "--json").json()["model_check"]["verdict"] == "same"

    endpoint.probe_behaviour = Weights("third")
    assert cli("run", *flags, "--fresh", "--json").json()["asked"] == 60
    assert cli("run", *flags, "--json").json()["reused"] == 60

    endpoint.probes = 0
    assert cli("run", *flags, "--model-id", "third", "--json").json()["model_check"] is None
    assert endpoint.probes == 0


def test_a_resume_and_a_part_do_not_mix_two_models(cli, flags, endpoint, store):
    endpoint.probe_behaviour = Weights("first")
    run_id = cli("run", *flags, "--part", "1/2", "--json").json()["run_id"]
    asked = endpoint.requests
    endpoint.probe_behaviour = Weights("second")
    assert cli("run", *flags, "--part", "2/2").returncode == 2
    assert "no longer the model" in cli("resume", run_id, "--store", store).stderr
    assert endpoint.requests == asked
    for verb in ("show", "merge", "show"):
        advice = cli(verb, run_id, "--store", store).stderr
        assert "rolleval resume" not in advice
        assert advice.endswith("began this run with: --fresh\n")
    assert cli("resume", run_id, "--store", store, "--same-model").returncode == 0


def test_other_rows_of_changed_weights_do_not_join_the_stored_ones(evaluate, endpoint):
    endpoint.probe_behaviour = Weights("first")
    evaluate(subsets="2024b_cs_s")
    endpoint.probe_behaviour = Weights("second")
    with pytest.raises(InputError, match="no longer the model"):
        evaluate(subsets="2025a_cs_p")


def test_a_model_that_never_gave_an_answer_may_change(evaluate, endpoint):
    endpoint.probe_behaviour = Weights("first")
    endpoint.behaviour = lambda _: error(402, "The credit is spent.")
    assert not evaluate().complete
    endpoint.probe_behaviour = Weights("second")
    endpoint.behaviour = None
    assert evaluate().complete
    assert evaluate().model_check.verdict == "same"


def test_the_listing_tells_but_not_the_time_of_a_restart(evaluate, endpoint):
    endpoint.listing = {"id": "m", "root": "out/checkpoint-100", "created": 1}
    evaluate()
    endpoint.listing |= {"created": 2}
    assert evaluate().reused == 60
    endpoint.listing |= {"root": "out/checkpoint-200"}
    with pytest.raises(InputError, match="root as out/checkpoint-100, and now gives out/checkpoint-200"):
        evaluate()


def test_weights_that_have_only_moved_are_known_by_their_numbers(evaluate, endpoint):
    endpoint.probe_behaviour = Weights("first")
    endpoint.listing = {"id": "m", "root": "out/best"}
    evaluate()
    endpoint.listing |= {"root": "/shared/out/best"}
    assert evaluate().model_check.verdict == "same"


def test_the_served_name_tells_where_replies_vary(evaluate, endpoint):
    endpoint.probe_behaviour = Weights("first", has_logprobs=False, noise=1, served_name="m-2026-05-13")
    evaluate()
    assert evaluate().model_check.verdict == "same"
    endpoint.probe_behaviour.served_name = "m-2026-08-06"
    with pytest.raises(InputError, match="answered as m-2026-05-13, and now answers as m-2026-08-06"):
        evaluate()


@pytest.mark.parametrize(
    "behaviour",
    [
        Weights("first", has_logprobs=False, noise=1),
        lambda _: completion("Hello."),
        lambda _: error(400, "Only rows are served here."),
    ],
    ids=["varying replies", "one reply to all", "refusals"],
)
def test_an_endpoint_that_gives_no_way_to_tell_is_said_to(cli, flags, endpoint, store, behaviour):
    endpoint.probe_behaviour = behaviour
    assert "no way to tell" not in cli("run", *flags).stdout
    assert endpoint.probes <= MOST_REQUESTS
    result = cli("run", *flags, "--json").json()
    assert result["reused"] == 60
    assert result["model_check"]["verdict"] == "unknown"
    assert any("no way to tell" in warning for warning in result["warnings"])
    assert cli("rescore", "latest", "--store", store, "--json").json()["model_check"]["verdict"] == "unknown"


def test_stored_answers_are_scored_while_the_endpoint_is_away(evaluate):
    with StandIn() as gone:
        evaluate(api_url=gone.url)
    result = evaluate(api_url=gone.url)
    assert result.complete
    assert result.model_check.verdict == "unknown"


def test_an_endpoint_that_is_late_is_probed_after_its_rows(evaluate, endpoint):
    weights = Weights("first")
    endpoint.probe_behaviour = lambda call: weights(call) if endpoint.requests else error(404, "Not yet.")
    evaluate()
    assert endpoint.probes <= MOST_REQUESTS
    weights.name = "second"
    with pytest.raises(InputError, match="no longer the model"):
        evaluate()


def test_answers_without_a_fingerprint_are_reused_unless_their_served_name_is_another(evaluate, endpoint, store):
    evaluate()
    (fingerprint,) = store.glob("answers/*/fingerprint-*.json")
    fingerprint.unlink()
    endpoint.probe_behaviour = Weights("first", served_name="stand-in-2")
    with pytest.raises(InputError, match="answered as stand-in-1"):
        evaluate()

    endpoint.probe_behaviour = Weights("first", served_name="stand-in-1")
    for _ in range(2):
        result = evaluate()
        assert result.reused == 60
        assert "before rolleval first probed" in result.model_check.reason
    assert evaluate(same_model=True).model_check.verdict == "vouched"
    assert evaluate().model_check.verdict == "same"


def test_a_reasoning_model_is_probed_in_the_form_that_it_takes(evaluate, endpoint):
    weights = Weights("first", has_logprobs=False)
    endpoint.probe_behaviour = lambda call: error(400, "Unsupported.") if "max_tokens" in call.body else weights(call)
    evaluate()
    assert endpoint.probes == MOST_REQUESTS
    assert evaluate().model_check.verdict == "same"
    assert endpoint.probes == MOST_REQUESTS + len(PROBES)


def test_probes_are_paid_from_the_cap(evaluate, endpoint):
    endpoint.probe_behaviour = Weights("first")
    assert not evaluate(price="1,1", max_cost=0).complete
    assert endpoint.probes == 0
    result = evaluate(price="1,1")
    tokens = 2 * sum(len(probe) // 4 + 3 for probe in PROBES)
    assert result.model_check.dollars == pytest.approx(tokens / 1e6)
    assert result.dollars == pytest.approx(result.billed.dollars + tokens / 1e6)


def test_a_judge_is_checked_too(cli, endpoint, store):
    with StandIn(lambda call: completion("SCORE: 1", prompt=call.prompt)) as judge:
        flags = ["--model", "m", "--api-url", endpoint.url, "--datasets", "sample", "--store", store]
        flags += ["--judge-model", "j", "--judge-api-url", judge.url]
        judge.probe_behaviour = Weights("first")
        assert cli("run", *flags).returncode == 0
        verdicts = judge.requests
        judge.probe_behaviour = Weights("second")
        refused = cli("run", *flags)
        assert refused.returncode == 2
        assert "--judge-fresh" in refused.stderr
        assert cli("run", *flags, "--judge-fresh", "--json").json()["asked"] == 0
        assert judge.requests == 2 * verdicts
        assert cli("run", *flags).returncode == 0


def test_a_run_is_not_resumed_across_fresh(cli, flags, store):
    flags += ["--model-id", "mine"]
    unfinished = cli("run", *flags, "--part", "1/2", "--json").json()["run_id"]
    cli("run", *flags, "--fresh")
    refused = cli("resume", unfinished, "--store", store)
    assert refused.returncode == 2
    assert "would mix replies" in refused.stderr


@pytest.mark.parametrize("noise", [0.02, 0.1, 0.5])
def test_noise_is_not_taken_for_a_change(evaluate, endpoint, store, noise):
    endpoint.probe_behaviour = Weights("first", noise=noise)
    for _ in range(8):
        assert evaluate(limit=1).complete
    (fingerprint,) = store.glob("answers/*/fingerprint-*.json")
    assert list(json.loads(fingerprint.read_text())["replies"]) == list(PROBES)


@pytest.fixture
def _no_pauses(monkeypatch):
    monkeypatch.setattr(fingerprints, "PAUSES_BEFORE_REUSE", (0.0,) * len(fingerprints.PAUSES_BEFORE_REUSE))


@pytest.mark.usefixtures("_no_pauses")
def test_a_server_that_is_loading_other_weights_is_waited_for(evaluate, endpoint):
    endpoint.probe_behaviour = Weights("first")
    evaluate()
    endpoint.probes = 0
    second = Weights("second")
    endpoint.probe_behaviour = lambda call: error(503, "Loading.") if endpoint.probes <= 3 else second(call)
    with pytest.raises(InputError, match="no longer the model"):
        evaluate()


def test_the_fault_that_kept_the_probes_out_is_named(evaluate, endpoint):
    endpoint.listing = {"id": "m", "root": "out/best"}
    evaluate()
    endpoint.probe_behaviour = lambda _: error(401, "Wrong key.")
    assert "HTTP 401" in evaluate().model_check.reason


@pytest.mark.usefixtures("_no_pauses")
def test_rows_that_other_weights_answered_before_a_late_check_never_pass_for_the_first(evaluate, endpoint):
    endpoint.probe_behaviour = Weights("first")
    evaluate(limit=2)
    endpoint.probes = 0
    second = Weights("second")
    endpoint.probe_behaviour = lambda call: error(429, "Slow down.") if endpoint.probes <= 4 else second(call)
    with pytest.raises(InputError, match="no longer the model"):
        evaluate()
    endpoint.probe_behaviour = Weights("first")
    with pytest.raises(InputError, match="come from other weights"):
        evaluate()
    assert evaluate(fresh=True).asked == 60


def test_probes_that_cost_more_than_the_list_says_keep_to_the_cap(evaluate, endpoint):
    def at_a_cent(call):
        document = completion_document("ANSWER: A", prompt=call.prompt)
        document["usage"]["cost"] = 0.01
        return web.json_response(document)

    endpoint.probe_behaviour = at_a_cent
    endpoint.behaviour = at_a_cent
    result = evaluate(model="gpt-4o", max_tokens=16, max_cost=0.035)
    assert not result.complete
    assert endpoint.probes + endpoint.requests == 3


@pytest.mark.parametrize("healthy_runs", [0, 1])
def test_a_fingerprint_that_faults_have_cut_short_still_shows_a_change(evaluate, endpoint, healthy_runs):
    first = Weights("first", has_logprobs=False)
    endpoint.probe_behaviour = lambda call: first(call) if endpoint.probes <= 5 else error(404, "Gone.")
    evaluate()
    endpoint.probe_behaviour = first
    for _ in range(healthy_runs):
        assert evaluate().model_check.verdict == "same"
    endpoint.probe_behaviour = Weights("second", has_logprobs=False)
    with pytest.raises(InputError, match="steady replies"):
        evaluate()


@pytest.mark.slow
@pytest.mark.parametrize("later_weights", ["first", "second"])
def test_a_restart_during_a_run_is_followed_by_another_check(evaluate, endpoint, later_weights):
    weights = Weights("first")
    back_at = []

    def restart_after_twelve_rows(call):
        if endpoint.requests > 12 and not back_at:
            back_at.append(time.monotonic() + 4)
            weights.name = later_weights
        return error(503, "Loading.") if back_at and time.monotonic() < back_at[0] else None

    endpoint.probe_behaviour = weights
    endpoint.behaviour = restart_after_twelve_rows
    if later_weights == "first":
        assert evaluate(concurrency=8).complete
        assert endpoint.probes == MOST_REQUESTS + len(PROBES)
        assert evaluate().model_check.verdict == "same"
    else:
        with pytest.raises(InputError, match="no longer the model"):
            evaluate(concurrency=8)


@pytest.mark.slow
def test_replies_after_an_outage_never_pass_for_the_first_model_if_a_stop_keeps_their_check_out(evaluate, endpoint):
    weights = Weights("first")
    failures = []

    def restart_and_then_run_out_of_credit(call):
        if endpoint.requests <= 12:
            return None
        if len(failures) < 24:
            failures.append(call)
            return error(503, "Loading.")
        if weights.name == "first":
            weights.name = "second"
            return None
        return error(402, "The credit is spent.")

    endpoint.probe_behaviour = weights
    endpoint.behaviour = restart_and_then_run_out_of_credit
    assert evaluate(concurrency=8).stop_reason.kind == "quota"

    endpoint.behaviour = None
    weights.name = "first"
    for _ in range(2):
        result = evaluate()
        assert result.model_check.verdict == "unknown"
        assert any("after an outage" in warning for warning in result.warnings)

    for name in ("second", "first"):
        weights.name = name
        with pytest.raises(InputError, match="no longer the model"):
            evaluate()
    evaluate(same_model=True)
    assert evaluate().model_check.verdict == "same"
