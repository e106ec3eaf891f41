"""Every way in against every guarantee, in real processes, with real signals and Prefect's real engine.

Each way asks one paid endpoint: as the model or, where it asks no model or a free one, as the judge.
"""

import asyncio
import re
import shlex
import signal
import time
from collections import Counter
from contextlib import ExitStack
from functools import partial

import pytest

import rolleval
from rolleval.control import GRACE_SECONDS
from rolleval.pipeline.answering.direct_asker import SAVE_SECONDS
from testkit import forked
from testkit.endpoint import completion_document
from testkit.paid import NO_CREDIT, PRICE, REPLY_TOKENS, PaidStandIn
from testkit.vllm_stand_in import write_checkpoint
from testkit.without_prefect import without_prefect
from tests.support import FULL, read_jsonl, toml, wait_until, write_jsonl

pytestmark = pytest.mark.slow

ROWS = 16
AT_ONCE = 2
REPLIES_BEFORE_THE_HOLD = 4
LOW_CAP = 10
AMPLE_CAP = 1000


class Scene:
    """A store, a paid endpoint and a free one, and the processes that work on them."""

    def __init__(self, folder, stack, free_url, server_command):
        folder.mkdir()
        self.folder = folder
        self.store = folder / "store"
        self.paid = stack.enter_context(PaidStandIn())
        self.server_command = server_command
        self.cap = AMPLE_CAP
        self.requests = ROWS
        """What the whole work takes."""
        self._stack = stack
        self._started = 0
        self._has_engine = True
        keys = "AB" * (ROWS // 2)
        rows = ({"question": f"Q{n} key={key}", "A": "x", "B": "y", "answer": key} for n, key in enumerate(keys))
        quiz = write_jsonl(folder / "quiz.jsonl", rows)
        self.rows = {"datasets": ["quiz"], "data": {"quiz": quiz}, "store": self.store, "concurrency": AT_ONCE}
        self.paid_model = {"model": "m", "api_url": self.paid.url, "price": PRICE, "max_tokens": REPLY_TOKENS}
        self.free_model = {"model": "m", "api_url": free_url, "price": [0, 0]}
        self.judge = {
            "judge_model": "judge",
            "judge_api_url": self.paid.url,
            "judge_price": PRICE,
            "judge_max_tokens": REPLY_TOKENS,
        }

    def fork(self, body, *arguments):
        self._started += 1
        if not self._has_engine and body is not forked.form:
            body = partial(forked.with_no_engine, body)
        child = forked.Forked(self.folder / f"output-{self._started}.txt", body, *arguments)
        self._stack.callback(child.kill)
        return child

    def command(self, *words):
        return self.fork(forked.command, *words, "--max-cost", self.cap)

    def file(self, settings):
        path = self.folder / "team.toml"
        path.write_text(toml(self.rows | settings))
        return path

    def watch_file(self, *names):
        return self.file({"settle": "0s", "models": [self.paid_model | {"model": name} for name in names]})

    def earlier_run(self, **settings):
        """Put a run into the store that the way in builds on. It is no part of the bill."""
        with without_prefect():
            result = rolleval.run(rolleval.RunConfig(**self.rows, **settings))
        self.paid.billed.clear()
        return result.run_id

    def start_and_hold(self, start):
        """Start the work, and return once some replies have arrived and all further ones are in flight."""
        self.paid.holds_after = REPLIES_BEFORE_THE_HOLD
        child = start()
        wait_until(lambda: self.paid.held >= AT_ONCE or not child.is_running)
        assert child.is_running, child.output
        return child

    def assert_completes(self, start):
        child = start()
        assert child.wait() == 0, child.output
        assert len(self.paid.billed) == self.requests

    def assert_nothing_paid_is_lost(self, start):
        """Finish the work, to see what it asks again. That depends on the store alone, so it does without Prefect."""
        self._has_engine = False
        self.assert_completes(start)
        assert self.paid.paid_twice == 0


# A way in prepares its scene, and returns the function that starts it. Starting it again goes on with the work.


def run(scene):
    return partial(scene.command, "run", "--config", scene.file(scene.paid_model))


def resume(scene):
    run_id = scene.earlier_run(**scene.paid_model, max_cost=0.5)
    return partial(scene.command, "resume", run_id, "--store", scene.store)


def retry(scene):
    scene.paid.is_unreadable = True
    run_id = scene.earlier_run(**scene.paid_model)
    scene.paid.is_unreadable = False
    return partial(scene.command, "retry", run_id, "--only", "unparsed", "--store", scene.store)


def rescore(scene):
    run_id = scene.earlier_run(**scene.free_model)
    judge = ["--judge-model", "judge", "--judge-api-url", scene.paid.url, "--judge-max-tokens", REPLY_TOKENS]
    price = ["--judge-price", f"0,{PRICE[1]}"]
    return partial(scene.command, "rescore", run_id, *judge, *price, "--store", scene.store)


def merge(scene):
    for part in ("1/2", "2/2"):
        run_id = scene.earlier_run(**scene.free_model, **scene.judge, part=part)
    return partial(scene.command, "merge", run_id, "--store", scene.store)


def import_(scene):
    requests = scene.folder / "requests.jsonl"
    rolleval.write_prompts(rolleval.RunConfig(**scene.rows, **scene.free_model), requests)
    response = {"status_code": 200, "body": completion_document("ANSWER: A", prompt="")}
    replies = [{"custom_id": request["custom_id"], "response": response} for request in read_jsonl(requests)]
    file = write_jsonl(scene.folder / "replies.jsonl", replies)
    return partial(scene.command, "import", file, "--config", scene.file(scene.free_model | scene.judge))


def roll(scene):
    scene.requests = 2 * ROWS
    return partial(scene.command, "roll", scene.watch_file("a", "b"))


def pick(scene):
    scene.requests = 2 * ROWS
    return partial(scene.command, "pick", scene.watch_file("a", "b"))


def card(scene):
    """Two models have two runs each, on half of the rows, since only one half is asked with a shot."""
    scene.requests = 2 * ROWS
    rows = read_jsonl(scene.rows["data"]["quiz"])
    shot = {"question": "A shot", "A": "x", "B": "y", "answer": "A"}
    first = write_jsonl(scene.folder / "first.jsonl", rows[: ROWS // 2])
    second = write_jsonl(scene.folder / "second.jsonl", [*rows[ROWS // 2 :], shot])
    benchmarks = {"quiz": {}, "with_a_shot": {"data": second, "shots": 1}}
    models = [scene.paid_model | {"model": name} for name in ("a", "b")]
    file = scene.file({"data": {"quiz": first}, "benchmarks": benchmarks, "models": models})
    return partial(scene.command, "run", "--config", file)


def pattern(scene):
    # The two checkpoints differ on every row, so they share no verdict.
    scene.requests = 2 * ROWS
    write_checkpoint(scene.folder / "checkpoint-1", 1, percent_right=0)
    write_checkpoint(scene.folder / "checkpoint-2", 2, percent_right=100)
    model = {"model": scene.folder / "checkpoint-*", "server_command": scene.server_command}
    return partial(scene.command, "run", "--config", scene.file(model | scene.judge))


def form(scene):
    watch_file = scene.watch_file("m")
    return lambda: scene.fork(forked.form, watch_file, {"model": "m", "max_cost": scene.cap})


def key_audit(scene):
    rows = scene.folder / "rows"
    options = {"A": "BCA", "B": "ABC", "C": "ACB", "D": "CBA", "label": "Selection 1"}
    passages = (f"**A**: one {n}.**B**: two {n}.**C**: three {n}." for n in range(ROWS))
    write_jsonl(rows / "2024b_cs_s.jsonl", [{"shuffled_text": passage, **options} for passage in passages])
    model = ["--model", "m", "--api-url", scene.paid.url, "--concurrency", AT_ONCE]
    return partial(
        scene.fork, forked.command, "audit", FULL, "--data", f"{FULL}={rows}", *model, "--store", scene.store
    )


def python(scene):
    return lambda: scene.fork(forked.python_run, scene.rows | scene.paid_model | {"max_cost": scene.cap})


def press_ctrl_c(scene, child):
    child.send_signal(signal.SIGINT)
    time.sleep(1)


def give_the_stop_command(scene, child):
    running, *_ = rolleval.list_runs(store=scene.store, states=["running"])
    stopping = scene.fork(forked.command, "stop", running.run_id, "--no-wait", "--store", scene.store)
    assert stopping.wait() == 0, stopping.output
    wait_until(lambda: "Stopping" in child.output, timeout=30)
    time.sleep(0.5)


def assert_stops_without_loss(scene, start, child):
    """Let the replies in flight arrive. The work must end with them, and go on later without asking for them again."""
    assert child.is_running, child.output
    in_flight_or_answered = scene.paid.dollars
    scene.paid.release()
    assert child.wait() == 1, child.output
    assert scene.paid.dollars == in_flight_or_answered
    scene.assert_nothing_paid_is_lost(start)


def ctrl_c(scene, start):
    child = scene.start_and_hold(start)
    press_ctrl_c(scene, child)
    assert_stops_without_loss(scene, start, child)


def stop(scene, start):
    child = scene.start_and_hold(start)
    give_the_stop_command(scene, child)
    assert_stops_without_loss(scene, start, child)


def kill_9(scene, start):
    child = scene.start_and_hold(start)
    time.sleep(SAVE_SECONDS + 2)
    child.kill()
    scene.paid.release()
    scene.assert_completes(start)
    assert scene.paid.paid_twice == scene.paid.held


def cap(scene, start):
    scene.cap = LOW_CAP
    child = start()
    child.wait()
    # A pick stops a little short, since it gives all models the same rows.
    assert LOW_CAP - 2 <= scene.paid.dollars <= LOW_CAP, child.output
    assert f"${LOW_CAP}" in child.output
    scene.cap = AMPLE_CAP
    scene.assert_nothing_paid_is_lost(start)


def fair_cap(scene, start):
    """Both models get about half of the cap, although one of them is much the quicker."""
    serve = scene.paid.behaviour

    async def serve_one_slowly(call):
        if call.body["model"] == "b":
            await asyncio.sleep(0.2)
        return await serve(call)

    scene.paid.behaviour = serve_one_slowly
    scene.cap = LOW_CAP
    child = start()
    child.wait()
    dollars = Counter(model for model, _ in scene.paid.billed.elements())
    assert dollars.total() <= LOW_CAP
    assert min(dollars["a"], dollars["b"]) >= LOW_CAP // 2 - 1, child.output


def two_at_once(scene, start):
    first = scene.start_and_hold(start)
    second = start()
    wait_until(lambda: re.search("Another (process|roll)|at work", second.output) or not second.is_running, timeout=60)
    scene.paid.release()
    assert first.wait() == 0, first.output
    assert second.wait() == 0, second.output
    assert len(scene.paid.billed) == scene.requests
    assert scene.paid.paid_twice == 0


def faulty_endpoint(scene, start):
    """Faults that pass are tried again. One that stays ends the work with the endpoint's own words."""
    scene.paid.faults_to_come = 3
    scene.paid.credit = 6
    child = start()
    assert child.wait() != 0, child.output
    assert scene.paid.dollars == 6
    assert NO_CREDIT in child.output
    assert "Traceback" not in child.output
    scene.paid.credit = AMPLE_CAP
    scene.assert_nothing_paid_is_lost(start)


def warnings(scene, start):
    scene.paid.is_unreadable = True
    child = start()
    child.wait()
    assert re.search("no readable (answer|verdict)", child.output), child.output


WAYS_IN = [run, resume, retry, rescore, merge, import_, roll, pick, card, pattern, form, key_audit, python]
GUARANTEES = [ctrl_c, stop, kill_9, cap, fair_cap, two_at_once, faulty_endpoint, warnings]
DOES_NOT_APPLY = {
    (key_audit, stop): "`stop` takes a run, and an audit records none",
    (key_audit, cap): "`audit` has no --max-cost: it asks a local model or a vLLM, and at most 256 rows a release",
    (key_audit, warnings): "warnings are about scores, and an audit has none",
    **{(way, fair_cap): "it pays for one model" for way in WAYS_IN if way not in (roll, pick, card)},
}


def cell(way_in, guarantee):
    reason = DOES_NOT_APPLY.get((way_in, guarantee))
    marks = [pytest.mark.skip(reason=reason)] if reason else []
    return pytest.param(way_in, guarantee, marks=marks, id=f"{way_in.__name__}-{guarantee.__name__}")


@pytest.fixture
def new_scene(prefect, tmp_path, endpoint, vllm):
    with ExitStack() as stack:
        yield lambda name: Scene(tmp_path / name, stack, endpoint.url, vllm.settings["server_command"])


@pytest.mark.parametrize(("way_in", "guarantee"), [cell(way, kept) for way in WAYS_IN for kept in GUARANTEES])
def test_a_way_in_keeps_a_guarantee(new_scene, way_in, guarantee):
    scene = new_scene("scene")
    guarantee(scene, way_in(scene))


def test_a_roll_and_a_pick_wait_for_replies_that_outlast_every_grace(new_scene):
    stopped = []
    for way_in in (roll, pick):
        for interrupt in (press_ctrl_c, give_the_stop_command):
            scene = new_scene(f"{way_in.__name__}-{interrupt.__name__}")
            start = way_in(scene)
            child = scene.start_and_hold(start)
            interrupt(scene, child)
            stopped.append((scene, start, child))
    time.sleep(GRACE_SECONDS + 2)
    for scene, start, child in stopped:
        assert_stops_without_loss(scene, start, child)


def test_two_picks_at_once_share_one_cap(new_scene):
    scene = new_scene("scene")
    scene.cap = LOW_CAP
    start = pick(scene)
    first = scene.start_and_hold(start)
    second = start()
    wait_until(lambda: "at work" in second.output, timeout=60)
    scene.paid.release()
    assert first.wait() == 0, first.output
    assert second.wait() == 0, second.output
    assert scene.paid.dollars <= LOW_CAP


def test_resume_refuses_the_run_of_a_pick_and_names_the_command_that_goes_on(new_scene):
    scene = new_scene("scene")
    scene.cap = 20
    child = scene.start_and_hold(pick(scene))
    press_ctrl_c(scene, child)
    scene.paid.release()
    assert child.wait() == 1, child.output
    spent = scene.paid.dollars

    refused = scene.fork(forked.command, "resume", "latest", "--store", scene.store)
    assert refused.wait() == 2, refused.output
    assert scene.paid.dollars == spent

    advised = scene.fork(forked.command, *shlex.split(refused.output.rpartition("To go on: rolleval ")[2]))
    assert advised.wait() == 0, advised.output
    assert spent < scene.paid.dollars <= 20
    assert scene.paid.paid_twice == 0


def test_checkpoints_and_their_judge_have_one_cap(new_scene):
    scene = new_scene("scene")
    # Each checkpoint alone would fit into this cap.
    scene.cap = ROWS + 4
    child = pattern(scene)()
    assert child.wait() == 1, child.output
    assert scene.paid.dollars == scene.cap
