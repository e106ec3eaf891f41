import re
from pathlib import Path

import pytest

from rolleval.analysis.lengths import accuracy_by_length
from rolleval.analysis.standings import standings_of
from rolleval.report.html import charts, views
from rolleval.runs.run import open_run
from rolleval.store.files import open_store
from rolleval.text import dollars
from testkit.endpoint import completion
from tests.support import write_jsonl


def write_set(name, words_each):
    rows = (
        {"question": f"Row {number}. {'word ' * words_each * number}", "options": ["yes", "no"], "answer": "A"}
        for number in range(10, 60)
    )
    return write_jsonl(Path(f"{name}.jsonl"), rows)


def right_up_to_row_39(thinks):
    def reply(call):
        number = int(re.search(r"Row (\d+)", call.prompt)[1])
        answer = f"ANSWER: {'A' if number < 40 else 'B'}"
        thinking = "hm " * (100 - number)
        if thinks == "inside":
            return completion(f"<think>{thinking}</think>{answer}", prompt=call.prompt)
        return completion(answer, prompt=call.prompt, reasoning=thinking if thinks else None)

    return reply


@pytest.mark.parametrize("thinks", ["inside", "apart", None])
def test_accuracy_by_length(evaluate, endpoint, store, thinks):
    endpoint.behaviour = right_up_to_row_39(thinks)
    result = evaluate(datasets="mine", data={"mine": write_set("mine", 3)})
    found = accuracy_by_length(open_run(open_store(str(store)), result.run_id), "mine")
    accs = {one.subject: [of_bin.acc.value for of_bin in one.bins] for one in found}
    assert accs.pop("prompt") == [1, 1, 1, 0, 0]
    assert accs == ({"thinking": [0, 0, 1, 1, 1]} if thinks else {})
    assert found[0].unit == "tokens"


def test_cost_is_by_benchmark_in_the_result_and_the_chart(evaluate, endpoint, store, monkeypatch):
    endpoint.behaviour = right_up_to_row_39(None)
    data = {"short": write_set("short", 1), "long": write_set("long", 20)}
    results = [evaluate(model=model, datasets=list(data), data=data, price="1,2") for model in ("one", "two")]
    costs = {name: usage.dollars for name, usage in results[0].usage_by_benchmark.items()}
    assert costs["long"] > 5 * costs["short"]
    assert sum(costs.values()) == pytest.approx(results[0].usage.dollars)

    runs = [open_run(open_store(str(store)), result.run_id) for result in results]
    monkeypatch.setattr(charts, "against_cost", lambda title, unit, points: points)
    for table in standings_of(runs):
        points, _ = views.against_cost(table, runs, ["one", "two"])
        assert points["one"][0] == pytest.approx(1000 * costs[table.benchmark] / 50)


def test_cost_by_benchmark_has_the_judges(evaluate, endpoint, cli, store):
    answer = right_up_to_row_39(None)
    endpoint.behaviour = lambda call: completion("1", prompt=call.prompt) if call.body["model"] == "j" else answer(call)
    data = {"short": write_set("short", 1), "long": write_set("long", 20)}
    judge = {"judge_model": "j", "judge_api_url": endpoint.url, "judge_price": "100,200"}
    result = evaluate(datasets=list(data), data=data, price="1,2", **judge)
    judged = {name: usage.dollars for name, usage in result.judge.usage_by_benchmark.items()}
    assert judged["long"] > 2 * judged["short"]
    assert sum(judged.values()) == pytest.approx(result.judge.usage.dollars)
    both = dollars(result.usage_by_benchmark["short"].dollars + judged["short"])
    assert f"By benchmark, with the judge: short {both}, " in cli("show", "--store", store).stdout
    assert f"<td>{dollars(judged['long'])}</td>" in cli("report", "--store", store, "--output", "-").stdout
