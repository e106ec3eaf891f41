import json
from concurrent.futures import ThreadPoolExecutor

import pytest

import rolleval
from rolleval import InputError
from rolleval.store.files import open_store
from testkit.endpoint import error
from tests.support import FULL, finish, read_jsonl, start, write_jsonl


@pytest.mark.parametrize("s3_endpoint", ["seaweedfs"], indirect=True)
def test_parts_started_at_once_share_one_run_and_ask_each_row_once(prefect, evaluate, endpoint, bucket, rows, tmp_path):
    write_jsonl(rows / "2026a_cs_s.jsonl", read_jsonl(rows / "2024b_cs_s.jsonl")[::-1])
    single = evaluate(model="single")
    endpoint.asked.clear()
    config = tmp_path / "run.toml"
    config.write_text(
        f'model = "m"\napi_url = "{endpoint.url}"\ndatasets = "{FULL}"\nstore = "{bucket}"\n'
        f'fresh = true\ndata.{FULL} = "rows"'
    )
    merge = start("merge", "--config", config, "--wait", 4, "--json")
    parts = [finish(job) for job in [start("run", "--config", config, "--part", f"{n}/2", "--json") for n in (0, 1)]]
    assert [part.returncode for part in parts] == [0, 0], [part.stderr for part in parts]
    merged = json.loads(finish(merge).stdout)
    results = [json.loads(part.stdout) for part in parts]
    assert [(result["run_id"], result["asked"]) for result in results] == [(merged["run_id"], 30)] * 2
    assert (set(endpoint.asked.values()), len(open_store(bucket).list("runs"))) == ({1}, 1)
    assert merged["benchmarks"] == single.model_dump()["benchmarks"]


def test_only_one_writer_wins_a_claim(bucket, store):
    for location in (bucket, str(store)):
        opened = open_store(location, create=True)

        def claim(number, opened=opened):
            opened.put("claim", str(number).encode(), only_if_absent=True)
            return opened.get("claim")

        with ThreadPoolExecutor(4) as pool:
            seen = set(pool.map(claim, range(4)))
        assert seen == {claim(9)} != {b"9"}


def test_merge_says_what_is_missing_and_the_number_of_parts_may_change(evaluate, endpoint, cli, store):
    first, third = evaluate(part="1/3"), evaluate(part="3/3")
    assert (first.run_id, first.part.complete, first.asked + third.asked) == (third.run_id, True, 40)
    done = cli("merge", "--store", store, "--json")
    missing = done.json()["missing"]
    assert (done.returncode, endpoint.requests, sum(rows["rows"] for rows in missing)) == (1, 40, 20)
    assert missing[1] == {
        "benchmark": FULL,
        "subset": "2024b_q_fin_c",
        "rows": 4,
        "ranges": [[2, 3], [8, 9]],
        "parts": [2],
    }
    assert "20 answers missing. Unfinished: --part 2/3." in done.stderr
    assert "2-3, 8-9" in cli("merge", first.run_id, "--store", store).stdout

    assert [cli("resume", "latest", "--store", store, "--part", f"{n}/2").returncode for n in (1, 2)] == [0, 0]
    merged = cli("merge", "--store", store, "--json")
    assert (merged.returncode, merged.json()["benchmarks"][FULL]["answered"], endpoint.requests) == (0, 60, 60)
    assert evaluate(part="1/3").run_id != first.run_id


def test_a_part_with_a_failed_row_is_incomplete_and_names_its_own_resume(endpoint, flags, cli):
    endpoint.behaviour = lambda call: error(500, "Down.") if "cs_s 0]" in call.prompt else None
    done = cli("run", *flags, "--part", "1/2", "--max-retries", 0)
    assert (done.returncode, done.stderr.strip().endswith("--part 1/2")) == (1, True)
    assert cli("run", *flags, "--part", "2/2", "--max-retries", 0).returncode == 0


@pytest.mark.slow
def test_parts_divide_an_apis_concurrency(evaluate, endpoint):
    endpoint.delay, shares = 0.3, []
    for part in ("1/3", "2/3", "3/3"):
        endpoint.most_at_once = 0
        evaluate(part=part, concurrency=16)
        shares.append(endpoint.most_at_once)
    assert shares == [6, 5, 5]
    with pytest.raises(InputError, match="cannot be divided among 3 parts"):
        evaluate(part="1/3", concurrency=2)


@pytest.mark.parametrize("part", ["3/2", "1", "1/0", "a/b"])
def test_a_bad_part(part):
    with pytest.raises(ValueError, match="must be I/N"):
        rolleval.RunConfig(model="m", datasets="sample", part=part)


def test_parts_do_not_join_a_run_whose_answers_were_set_aside(evaluate):
    before = evaluate(part="1/2")
    evaluate(fresh=True, limit=1)
    after = evaluate(part="1/2")
    assert after.run_id != before.run_id
    assert evaluate(part="2/2").run_id == after.run_id
