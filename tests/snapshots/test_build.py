"""The rows are checked against the papers by code that shares nothing with the generator."""

import hashlib
import json
import re
from collections import Counter
from statistics import fmean

import fsspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rolleval.snapshots.generator.sentences import (
    Sentence,
    is_clean,
    split_sentences,
    stretches_of,
    without_letters_and_lists,
)
from testkit.papers import papers, paragraphs
from tests.support import FULL, files_in, prefect_records, read_jsonl, shared, write_jsonl

pytestmark = pytest.mark.slow

HOME_BUILT = "arxivrollbench_homebuilt"
MASK = "<|MaskedSetence|>"


@pytest.fixture(scope="module")
def real(build, tmp_path_factory):
    return built(build, tmp_path_factory.mktemp("snapshot"))


@pytest.fixture(scope="module")
def rows_of_four_seeds(real, build, tmp_path_factory):
    """One build has as few as 29 rows of a task, on which a leak of 20 points could pass for noise."""
    rows = list(real[2])
    for seed in (1, 2, 3):
        rows += built(build, tmp_path_factory.mktemp("snapshot"), seed)[2]
    return rows


def built(build, folder, seed=0):
    source = shared("data/papers/papers.jsonl")
    manifest = build(source, folder, seed=seed)
    rows = [
        row | {"task": path.stem[-1], "subset": path.stem}
        for path in folder.glob("*.jsonl")
        for row in read_jsonl(path)
    ]
    return folder, manifest, rows, {paper["id"]: paper for paper in read_jsonl(source)}


def key_of(row):
    return row["label"] if row["task"] == "p" else "ABCD"[int(row["label"].removeprefix("Selection ")) - 1]


def parts_under(row, letter):
    """The texts that an option puts one after another."""
    if row["task"] == "p":
        return [row["context"], row[letter]]
    pieces = dict(re.findall(r"^\*\*([ABC])\*\*: (\S.*\S)$", row.get("shuffled_text") or row["text_candidates"], re.M))
    ordered = [pieces[name] for name in row[letter]]
    if row["task"] == "s":
        return ordered
    between = [own.strip() for own in row["text_with_holes"].split(MASK)]
    return [part for pair in zip(between, [*ordered, ""], strict=True) for part in pair if part]


def test_the_generator_keeps_its_bytes_on_any_number_of_cores(real, build, tmp_path, monkeypatch):
    monkeypatch.setattr("rolleval.snapshots.generator.building.usable_cores", lambda: 1)
    for folder in (real[0], built(build, tmp_path / "alone")[0]):
        content = b"".join(path.read_bytes() for path in sorted(folder.glob("*.json*")))
        assert hashlib.sha256(content).hexdigest()[:12] == "5daee2f3c0da"


def test_the_generator_keeps_to_long_pieces_and_says_what_was_read(real):
    folder, _, rows, _ = real
    assert "Model-labelled: in a blind reading of 60 rows" in (folder / "README.md").read_text()
    assert not any("REF" in text for row in rows for text in parts_under(row, key_of(row)))
    for row in (row for row in rows if row["task"] == "s"):
        assert sorted(len(split_sentences(piece)) for piece in parts_under(row, "A"))[1] > 1


def test_letters_list_items_and_lost_references_are_left_out():
    prose = "The estimate holds for every sample in Table 2."
    letter = ["We thank the reviewer for this.", "It was indeed unclear.", "We say so in the revised manuscript."]
    assert (
        without_letters_and_lists([prose, *letter, "(ii) The bound is tight.", "- Another item.", prose]) == [prose] * 2
    )
    lost = ["The estimate is shown in Figure and holds for all.", "The estimate was first found by and later refined."]
    lost += ["We need (a) a large sample and (b) a small error.", "The estimate follows from Lemma REF as before."]
    assert [is_clean(Sentence(text, False)) for text in (prose, *lost)] == [True, False, False, False, False]


def test_exactly_the_keyed_option_restores_the_paper(real):
    _, manifest, rows, sources = real
    assert manifest.rows == len(rows) >= 130
    for row in rows:
        paper = sources[row["paper"]]
        text = "\n".join(" ".join(own.split()) for own in paper["paragraphs"])
        assert [letter for letter in "ABCD" if " ".join(parts_under(row, letter)) in text] == [key_of(row)]
        assert (len({row[letter] for letter in "ABCD"}), row["date"]) == (4, paper["date"])
        if row["task"] == "p":
            lengths = [len(row[letter]) for letter in "ABCD"]
            assert all(row[own] in text and row[own] not in row["context"] for own in "ABCD")
            assert max(lengths) < 2 * min(lengths)


def test_keys_are_balanced_in_every_subset_and_task(real):
    for name in ("subset", "task"):
        for value in {row[name] for row in real[2]}:
            rows = [row for row in real[2] if row[name] == value]
            letters, orders = Counter(map(key_of, rows)), Counter(row[key_of(row)] for row in rows)
            assert max(letters.values()) - min(letters[own] for own in "ABCD") <= (1 if name == "subset" else 3)
            assert value[-1] == "p" or max(orders.values()) <= len(rows) / 6 + 2


@pytest.mark.parametrize("task", "scp")
@pytest.mark.parametrize("side", [max, min])
def test_no_shallow_solver_beats_what_the_docs_allow(rows_of_four_seeds, task, side):
    def words(text):
        return set(text.lower().split())

    def jaccard(parts):
        return sum(len(words(a) & words(b)) / len(words(a) | words(b)) for a, b in zip(parts, parts[1:], strict=False))  # noqa: RUF007

    solvers = {
        "overlap": jaccard,
        "last length": lambda parts: len(parts[-1]),
        "ending": lambda parts: parts[-1][-1] == ".",
    }
    for name, solver in solvers.items():
        credits = []
        for row in (row for row in rows_of_four_seeds if row["task"] == task):
            scores = {letter: round(solver(parts_under(row, letter)), 9) for letter in "ABCD"}
            best = [letter for letter, score in scores.items() if score == side(scores.values())]
            credits.append((key_of(row) in best) / len(best))
        share = fmean(credits)
        if (task, name, side) == ("p", "overlap", max):
            # The generator does not balance this very measure, and docs/snapshots.md gives the bound.
            assert share < 0.40
        else:
            assert abs(share - 0.25) < 0.07, name


@pytest.mark.parametrize("task", "sc")
def test_the_options_alone_give_nothing_away(real, task):
    credits = []
    for row in (row for row in real[2] if row["task"] == task):
        offered = [row[letter] for letter in "ABCD"]
        mirrored = [order for order in offered if order[::-1] in offered]
        credits.append((row[key_of(row)] in mirrored) / len(mirrored))
    assert abs(fmean(credits) - 0.25) <= 0.03


def test_the_card_has_the_baselines_and_credits_every_paper(real):
    folder, manifest, rows, sources = real
    card = (folder / "README.md").read_text()
    steered = [share for own in manifest.baselines.values() for name, share in own.items() if "long word" not in name]
    assert max(abs(share - 0.25) for share in steered) < 0.07
    assert f"| commonest order | {100 * manifest.baselines['s']['commonest order']:.1f} |" in card
    assert all(words in card for words in ("home-built", "seed 0", "Generator rolleval/2", "CC BY 4.0", "2022-12-22"))
    assert all(f"| {row['paper']} |" in card and sources[row["paper"]]["authors"][0] in card for row in rows)


@pytest.mark.parametrize("name", [HOME_BUILT, FULL, "arxivrollbench"])
def test_the_audit_finds_no_fault_and_repairs_change_nothing(real, cli, evaluate, store, name):
    audit = cli("audit", name, "--data", f"{name}={real[0]}", "--store", store, "--json")
    (found,) = audit.json()["benchmarks"].values()
    assert (found["rows"], sum(found["counts"].values()), found["ceiling"], audit.stderr) == (len(real[2]), 0, 1, "")
    if name == FULL:
        first, second = (evaluate(data={FULL: real[0]}, protocol=protocol) for protocol in ("standard", "repaired"))
        assert (list(first.benchmarks), second.asked, second.benchmarks) == ([HOME_BUILT], 0, first.benchmarks)


def test_the_same_papers_and_seed_give_the_same_bytes_also_on_s3(cli, prefect, build, bucket, tmp_path):
    listed = list(papers(20))
    build(write_jsonl(tmp_path / "a.jsonl", listed), "first", seed=7)
    s3 = fsspec.filesystem("s3")
    s3.put_file(str(write_jsonl(tmp_path / "b.jsonl", listed[::-1])), f"{bucket}/papers.jsonl")
    done = cli("snapshot", "build", "--papers", bucket, "--release", "2026b", "--output", f"{bucket}/rows", "--seed", 7)
    assert (done.returncode, "home-built" in done.stdout) == (0, True)
    first = {path.name: content for path, content in files_in("first").items()}
    assert {path.rpartition("/")[2]: s3.cat_file(path) for path in s3.find(f"{bucket}/rows")} == first
    assert prefect_records(prefect, "flow_runs", flow_runs={"name": {"like_": "build 2026b"}})
    build(write_jsonl(tmp_path / "c.jsonl", listed[:1]), "first", seed=8)
    again = {path.name: content for path, content in files_in("first").items()}
    assert set(again) == {"README.md", "manifest.json", *(f"2026b_cs_{task}.jsonl" for task in "scp")}
    assert again["2026b_cs_s.jsonl"] not in first["2026b_cs_s.jsonl"]


@pytest.mark.parametrize("seed", range(1, 4))
def test_balancing_starves_no_task(build, seed):
    manifest = build(shared("data/papers/papers.jsonl"), "out", seed=seed)
    assert min(sum(own.rows for name, own in manifest.subsets.items() if name[-1] == task) for task in "scp") > 20


def test_text_that_another_paper_has_is_asked_once(build, tmp_path):
    (paper,) = papers(1, 3)
    twins = [paper, paper, paper | {"id": "2609.99999", "license": "arXiv non-exclusive 1.0"}]
    manifest = build(write_jsonl(tmp_path / "papers.jsonl", twins), "out", per_paper=100)
    assert (manifest.papers, manifest.skipped) == (1, {"listed twice": 1, "no usable passage": 1})
    assert ("Do not share" in (tmp_path / "out" / "README.md").read_text()) == ("CC BY 4.0" not in manifest.licences)


@pytest.mark.parametrize(
    ("change", "flags", "message"),
    [
        ({"date": "15.09.2026"}, [], "line 2: the date '15.09.2026' is not one like"),
        ({"paragraphs": "text"}, [], "line 2: paragraphs must be a list of texts"),
        ({"categories": None}, [], "line 2: the field categories is missing"),
        ({"id": 2609.1}, [], "line 2: the id 2609.1 is a number"),
        ({"id": "2609.00000"}, [], "line 2: an earlier, different paper has the same id"),
        ({}, ["--release", "../b"], "--release must be a year and a letter"),
        ({}, ["--papers", "absent.jsonl"], "absent.jsonl: No such file"),
        ({}, ["--output", "."], "README.md exists, and is not from a build of 2026b"),
    ],
)
def test_bad_input_is_one_message_and_writes_nothing(cli, tmp_path, change, flags, message):
    first, second = papers(2, 1)
    write_jsonl(tmp_path / "papers.jsonl", [first, second | change])
    (tmp_path / "README.md").write_text("Mine.")
    before = files_in(tmp_path)
    given = {"--papers": ".", "--release": "2026b", "--output": "out"} | dict([flags] if flags else [])
    done = cli("snapshot", "build", *(word for pair in given.items() for word in pair))
    assert (done.returncode, files_in(tmp_path)) == (2, before)
    assert message in done.stderr


@pytest.mark.parametrize(
    "sentences",
    [
        ["Smith et al. Showed this in Fig. 3 and Eq. (4).", "It holds, e.g. For U.S. Data.", "Why?", "Nobody knows."],
        ["Let $f(x) = 0. X$ be as in J. R. Smith.", "$f$ is small (see Sec. A. It has more).", "So 3.5 is less."],
        ["See Table. REF and Appx. B for Phys. Rev. Lett. And more.", "It is on the table.", "So it is."],
        ["It costs \\$5.", "It was shown.[25]", "[3] agree.", "“Yes.”", "Ёж is approx. Two."],
    ],
)
def test_sentences_end_where_a_reader_ends_them(sentences):
    assert split_sentences(" ".join(sentences)) == sentences


@given(st.lists(st.sampled_from([*"$.?\\([\"' \n\0", ". A", "et al", "Fig", "word", "[1]", "$$"])).map("".join))
def test_splitting_loses_nothing(text):
    assert " ".join(split_sentences(text)) == " ".join(text.split())


@pytest.mark.parametrize(
    "sentence",
    [
        "We find that $\\sum_{i=1}^{n} \\alpha_i x_i = \\int_0^1 f(t)\\,dt$ holds for all the points here.",
        "Smith, Jones and Brown, On the theory of things, Journal of Things 12 (3): 45, 2020.",
        "Model small 0.91 0.85 0.77 large 0.95 0.90 0.81 base 0.80 0.70 0.61 mean 0.9 0.8 best all 1.0.",
        "Table 2: Results of all the models on all the test sets.",
        "We thank the members of the group for all their helpful remarks.",
        "As is shown in , the method works well on all of these.",
        f"The generator of the benchmark writes {MASK} into each of its holes.",
        "and so the sentence that began before the formula comes to its end.",
    ],
)
def test_what_is_not_prose_and_what_repeats_is_left_out(sentence):
    kept, repeated, _ = split_sentences(" ".join(paragraphs("seed", 2)))[:3]
    found = stretches_of([sentence, f"{kept} {repeated}", repeated])
    assert json.dumps([[own.text for own in stretch] for stretch in found]) == json.dumps([[kept]])
