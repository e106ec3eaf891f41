"""The quick tests of all pairs must give what the plain comparison of each pair gives."""

from itertools import permutations

import numpy as np
import pyarrow as pa
import pytest

from rolleval.analysis.all_pairs import ScoresOfRuns
from rolleval.analysis.pairing import differences_from, scores_of, shared_rows
from rolleval.errors import NotComparableError
from rolleval.runs.run import open_run
from rolleval.store import parquet, runs
from rolleval.store.files import open_store
from rolleval.store.run_tables import sample_files
from testkit.rows import generate
from tests.support import FULL, write_jsonl

SEEDS = range(8)


@pytest.fixture
def originals(evaluate, store, tmp_path):
    """Real runs on rows of which some occur two or three times, and so make clusters."""
    folder = tmp_path / "clustered"
    revised = tmp_path / "revised"
    cloze = list(generate("2024b_cs_c", 12))
    prediction = list(generate("2025a_cs_p", 15))
    for own, repeated in ((folder, cloze[:4] + cloze[:2]), (revised, [])):
        own.mkdir()
        write_jsonl(own / "2024b_cs_c.jsonl", cloze + repeated)
        write_jsonl(own / "2025a_cs_p.jsonl", prediction + prediction[:3])
    variants = [
        {},
        {"limit": 14},
        {"subsets": ["2025a_cs_p"]},
        {"subsets": ["2024b_cs_c"], "rotate": True},
        {"repeats": 3, "temperature": 1, "datasets": ["sample", FULL], "limit": 16},
        {"data": {FULL: revised}},
    ]
    results = [evaluate(**{"data": {FULL: folder}} | variant) for variant in variants]
    return [open_run(open_store(str(store)), result.run_id) for result in results]


def redrawn(original, run_id, random):
    """Copy a run with random scores. It may keep the original's model and answers, and may lack some scores."""
    model = original.manifest.model
    is_other_model = random.random() < 0.7
    if is_other_model:
        model = model.model_copy(update={"folder": run_id})
    has_other_answers = is_other_model or random.random() < 0.5
    chance = random.random()
    unscored = random.choice([0, 0, 0, 0.2])
    for path, table in sample_files(original.store, original.result):
        right = (random.random(len(table)) < chance).astype(float)
        columns = {"acc": pa.array(right, mask=random.random(len(table)) < unscored)}
        if has_other_answers:
            columns["answer_id"] = pa.array([run_id + own for own in table["answer_id"].to_pylist()])
        copy = pa.table({name: columns.get(name, table[name]) for name in table.column_names})
        original.store.put(path.replace(original.id, run_id), parquet.encode(copy))
    manifest = original.manifest.model_copy(update={"run_id": run_id, "model": model})
    result = original.result.model_copy(update={"run_id": run_id})
    runs.save_result(original.store, original.scoring_config, manifest, result)
    return open_run(original.store, manifest)


def test_all_pairs_agree_with_the_plain_comparison(originals):
    seen = set()
    for seed in SEEDS:
        random = np.random.default_rng(seed)
        chosen = random.integers(len(originals), size=7)
        drawn = [redrawn(originals[kind], f"copy-{seed}-{number}", random) for number, kind in enumerate(chosen)]
        plain = [scores_of(run, "acc") for run in drawn]
        pairs = list(permutations(range(len(drawn)), 2))
        quick = ScoresOfRuns(dict(enumerate(drawn)))
        tests, reasons = quick.test_pairs(FULL, pairs)
        with_the_first = {}
        for first, second in pairs:
            try:
                paired = shared_rows(FULL, drawn[first], drawn[second], plain[first], plain[second])
            except NotComparableError as error:
                paired = None
                reason = error.reason
            if not paired:
                assert reasons[first, second] == reason
                seen.add("not comparable")
                continue
            expected = paired.difference()
            assert tests[first, second].p == pytest.approx(expected.p, rel=1e-9)
            assert tests[first, second].gain == pytest.approx(expected.value * expected.rows, abs=1e-9)
            seen.add("the same answers" if expected.is_self_comparison else "tested")
            if paired.shared.cluster_sizes.max() > 1:
                seen.add("clusters")
            if first == 0:
                with_the_first[second, FULL] = paired
        quickly_paired = {key: paired for key, paired in quick.paired_with(0).items() if key[1] == FULL}
        assert differences_from(drawn[0], quickly_paired) == differences_from(drawn[0], with_the_first)
    assert seen == {"not comparable", "the same answers", "tested", "clusters"}
