"""Files as people save them give the clean file's rows, and broken ones are refused by file and line."""

import csv
import io
import json
import math
import re
import tempfile
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rolleval import InputError
from rolleval.datasets.fields import MAX_ROW_CHARS
from rolleval.datasets.file_formats import LocalFile, open_rows
from rolleval.datasets.text_files import open_text
from tests.support import FULL, files_in, mera_rows, parquet, pinned_rows, write_jsonl

ROWS = [
    {
        "shuffled_text": f' Текст {n}; "в кавычках",\n\nи дальше\t–',
        "A": "ABC",
        "B": "BAC",
        "C": "CAB",
        "D": "CBA",
        "label": f"Selection {n}",
    }
    for n in (1, 2, 3)
]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def table(rows=ROWS, delimiter=",", **options):
    text = io.StringIO()
    writer = csv.DictWriter(text, list(rows[0]), delimiter=delimiter, lineterminator="\n", **options)
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


def save(folder, name, content):
    path = folder / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


SHOUTED = [{f" {name.swapcase().replace('_', ' ')} ": value for name, value in row.items()} for row in ROWS]
SAVED = {
    "blank lines": ("jsonl", "\n" + JSONL.replace("}\n", "}\n \n")),
    "no last newline": ("jsonl", JSONL.strip()),
    "joined files": ("jsonl", "\ufeff" + JSONL.replace("}\n", "}\n\ufeff") + "\x1a"),
    "array": ("json", json.dumps(ROWS, indent=2)),
    "wrapped": ("json", json.dumps({"access": "public", "data": ROWS, "note": [1]})),
    "objects of several lines": ("json", "".join(json.dumps(row, indent=1) + "\n" for row in ROWS)),
    "joined without a line break": ("jsonl", JSONL.replace("}\n", "}", 1)),
    "NaN in an array": ("json", json.dumps([row | {"note": float("nan")} for row in ROWS])),
    "NaN in lines": ("jsonl", JSONL.replace('{"', '{"note": NaN, "')),
    "NaN and Infinity anywhere": ("json", json.dumps([row | {"a: ": [math.nan, -math.inf]} for row in ROWS], indent=1)),
    "trailing comma": ("json", json.dumps(ROWS, indent=0)[:-2] + ",\n \n]"),
    "joined arrays": ("json", json.dumps(ROWS[:1]) + "\ufeff" + json.dumps(ROWS[1:])),
    "a later row with a list named data": (
        "json",
        "".join(json.dumps(row | {"data": [1] if n else 0}, indent=1) for n, row in enumerate(ROWS)),
    ),
    "lines in a .json": ("json", JSONL),
    "names": ("json", json.dumps(SHOUTED)),
    "labels": ("jsonl", JSONL.replace("Selection 1", " SELECTION  1 ").replace("Selection 2", "b")),
    "orders": ("jsonl", JSONL.replace('"BAC"', '" bac "')),
    "other fields": ("json", json.dumps([row | {"id": {"n": 1}} for row in ROWS])),
    "commas": ("csv", table()),
    "semicolons": ("csv", table(delimiter=";")),
    "tabs": ("tsv", table(delimiter="\t")),
    "all quoted": ("csv", table(quoting=csv.QUOTE_ALL)),
    "header": ("csv", table(SHOUTED)),
    "title": ("csv", 'Экспорт, 5" wide;;\n\nsep=;\n' + table(delimiter=";")),
    "empty rows": ("csv", table() + "\n,,,,,\n"),
    "header again": ("csv", table(ROWS[:1]) + table(ROWS[1:])),
    "index column": ("csv", table([{"": n, **row} for n, row in enumerate(ROWS)])),
}


@pytest.fixture
def clean(store, tmp_path):
    rows = pinned_rows(store, FULL, save(tmp_path, "clean/2024b_q_fin_s.jsonl", JSONL))
    assert [(row.inputs["shuffled_text"], row.target) for row in rows["2024b_q_fin_s"]] == [
        (row["shuffled_text"], letter) for row, letter in zip(ROWS, "ABC", strict=True)
    ]
    return rows


@pytest.mark.parametrize("form", SAVED)
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_layouts(store, tmp_path, clean, form, line_end):
    ending, text = SAVED[form]
    assert pinned_rows(store, FULL, save(tmp_path, f"2024b_q_fin_s.{ending}", text.replace("\n", line_end))) == clean


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1251"])
@pytest.mark.parametrize(("ending", "text"), [("jsonl", JSONL), ("csv", table())])
def test_encodings(store, tmp_path, clean, encoding, ending, text):
    assert pinned_rows(store, FULL, save(tmp_path, f"2024b_q_fin_s.{ending}", text.encode(encoding))) == clean


def test_western_text_is_not_read_as_cyrillic(store, tmp_path):
    text = "Poincaré and Schrödinger, 3×3"
    path = save(tmp_path, "2024b_cs_s.csv", table([ROWS[0] | {"shuffled_text": text}]).encode("cp1252"))
    assert pinned_rows(store, FULL, path)["2024b_cs_s"][0].inputs["shuffled_text"] == text


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("£20, €23 or ½", "cp1252"),
        ("It’s “so”", "cp1252"),
        ("Её ответ верен", "cp1251"),
        ("Её", "utf-8"),
        ("é", "utf-8"),
    ],
)
def test_a_little_text_after_much_ascii_decides_the_encoding(store, tmp_path, text, encoding):
    rows = [ROWS[0] | {"shuffled_text": "plain " * 20}] * 3000 + [ROWS[0] | {"shuffled_text": text}]
    path = save(tmp_path, "2024b_cs_s.csv", table(rows).encode(encoding))
    assert pinned_rows(store, FULL, path)["2024b_cs_s"][-1].inputs["shuffled_text"] == text


@given(st.text(st.characters(codec="utf-8", exclude_characters="\r\0\ufeff")))
def test_valid_utf8_is_never_read_as_anything_else(text):
    with tempfile.TemporaryDirectory() as folder, open_text(save(Path(folder), "file", f" {text}"), "file") as file:
        assert file.read() == f" {text}"


def test_a_stated_encoding_replaces_the_detected_one(store, tmp_path):
    path = save(tmp_path, "2024b_cs_s.csv", table([ROWS[0] | {"shuffled_text": "Вопрос"}]).encode("koi8-r"))
    assert pinned_rows(store, FULL, path, encoding="KOI8-R")["2024b_cs_s"][0].inputs["shuffled_text"] == "Вопрос"
    with pytest.raises(InputError, match="line 2: the bytes are not valid utf-8"):
        pinned_rows(store, FULL, path, encoding="utf8")
    for name in ("klingon", "hex"):
        with pytest.raises(ValueError, match="is not an encoding"):
            pinned_rows(store, FULL, path, encoding=name)


def test_a_stated_encoding_leaves_built_in_files_alone(store):
    assert pinned_rows(store, "sample_rubin", encoding="cp1251") == pinned_rows(store, "sample_rubin")


def test_a_stated_encoding_leaves_valid_utf8_alone(store, tmp_path, clean):
    assert pinned_rows(store, FULL, save(tmp_path, "2024b_q_fin_s.jsonl", JSONL), encoding="cp1251") == clean


@pytest.mark.parametrize("lines_before", [0, 3000])
@pytest.mark.parametrize(
    "content",
    [
        "Столица России стоит на реке".encode() + b"\xff",
        "A café, “so” it’s ".encode() + "said à Paris".encode("cp1252"),
        "Столица России стоит на реке, и все это знают".encode("koi8-r"),
        "Столица России стоит на реке, и все это знают".encode("cp866"),
        "中国的首都是哪里？北京，上海".encode("gbk"),
    ],
    ids=["damaged UTF-8", "two encodings", "KOI8-R", "CP866", "GBK"],
)
def test_text_in_no_known_encoding_is_refused_and_not_garbled(tmp_path, content, lines_before):
    path = save(tmp_path, "file", b"Which of these is plain?\n" * lines_before + content + b"\n")
    with pytest.raises(InputError, match=f"line {lines_before + 1}: the bytes are not"), open_text(path, "f") as file:
        file.read()


def test_a_legacy_encoding_is_never_taken_unsaid(store, tmp_path, caplog):
    pinned_rows(store, FULL, save(tmp_path, "2024b_q_fin_s.jsonl", JSONL.encode("cp1251")))
    assert "is read as Windows-1251" in caplog.text


def test_a_large_file_may_leave_ascii_late(tmp_path, monkeypatch):
    monkeypatch.setattr("rolleval.datasets.text_files._DETECTED_BYTES", 100)
    text = "plain\n" * 100 + "Вопрос\n"
    with open_text(save(tmp_path, "file", text.encode()), "file") as file:
        assert file.read() == text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-32", "utf-16-be"])
def test_the_whole_of_a_long_file_decides_its_encoding(tmp_path, encoding):
    text = "It’s — so\n" * 3000 + "Столица России\n" * 5
    with open_text(save(tmp_path, "file", text.encode(encoding)), "file") as file:
        assert file.read() == text


def test_a_document_on_one_line_is_read_a_piece_at_a_time(tmp_path):
    rows = [{"n": '\\"NaN,]😀' * (number % 300), "ok": 1.5, "none": [None] * 200} for number in range(3000)]
    text = json.dumps({"data": rows}).replace("null", "NaN")
    with open_rows(LocalFile(save(tmp_path, "rows.json", text), "rows.json"), ()) as reader:
        assert list(reader) == rows


def test_the_same_rows_have_one_revision_in_any_format(store, tmp_path, clean):
    assert pinned_rows(store, FULL, save(tmp_path, "2024b_q_fin_s.parquet", parquet(SHOUTED))) == clean
    assert len(list(store.glob("datasets/*/*/*.parquet"))) == 1


@pytest.mark.parametrize("form", ["json", "parquet", "json in cells", "dotted columns"])
def test_mera_formats(store, tmp_path, form):
    rows = mera_rows("rubin")
    expected = pinned_rows(store, "rubin", write_jsonl(tmp_path / "clean.jsonl", rows))
    in_cells = [row | {name: json.dumps(row[name]) for name in ("inputs", "meta")} for row in rows]
    dotted = [
        {"instruction": row["instruction"], "outputs": row["outputs"]}
        | {f"{name}.{field}": value for name in ("inputs", "meta") for field, value in row[name].items()}
        for row in rows
    ]
    name, content = {
        "json": ("Test.JSON", json.dumps({"data": rows}, ensure_ascii=False, indent=1).encode("cp1251")),
        "parquet": ("data/test-00000-of-00001.parquet", parquet(rows)),
        "json in cells": ("rubin.csv", table(in_cells)),
        "dotted columns": ("test.csv", table(dotted, ";")),
    }[form]
    save(tmp_path / "saved", name, content)
    assert pinned_rows(store, "rubin", tmp_path / "saved") == expected
    assert expected["rubin"][2].meta == {
        "type": "Slang",
        "year": "2021",
        "is_phrase_ending": "false",
        "is_easy": "true",
    }


def with_second(line):
    first, _, third = JSONL.split("\n")[:3]
    return f"{first}\n\n{line}\n{third}\n"


def changed(**changes):
    return with_second(json.dumps({name: value for name, value in (ROWS[1] | changes).items() if value is not ...}))


BROKEN = {
    "cut line": ("jsonl", with_second('{"shuffled_text": "cut'), "line 3: not valid JSON"),
    "no brace": ("jsonl", with_second(json.dumps(ROWS[1])[:-1]), "line 3: not valid JSON"),
    "no object": ("jsonl", with_second("17"), "line 3: a row must be a JSON object"),
    "missing field": ("jsonl", changed(C=...), "line 3: the field C is missing"),
    "empty passage": ("jsonl", changed(shuffled_text=" "), "line 3: the field shuffled_text is empty"),
    "null option": ("jsonl", changed(B=None), "line 3: the field B is empty"),
    "list option": ("jsonl", changed(B=["x"]), "line 3: B must be text"),
    "fifth option": ("jsonl", changed(label="Selection 5"), "line 3: the label 'Selection 5'"),
    "bare digit": ("jsonl", changed(label=1), "line 3: the label '1'"),
    "field twice": ("jsonl", changed(LABEL="A"), "line 3: the field 'LABEL' appears twice"),
    "surrogate": ("jsonl", changed(A="\ud800"), "line 3: the text has half"),
    "long number": ("jsonl", with_second('{"a": ' + "1" * 5000 + "}"), "line 3: a number has too many digits"),
    "too long": ("jsonl", changed(A="x" * MAX_ROW_CHARS), "line 3: the row is longer than the limit of 2,000,000"),
    "far too long": ("jsonl", changed(A="x" * 5 * MAX_ROW_CHARS), "line 3: the row is longer"),
    "first too long": (
        "jsonl",
        json.dumps(ROWS[0] | dict.fromkeys("AB", "x" * 1_500_000)),
        "line 1: the row is longer",
    ),
    "too deep": ("jsonl", with_second('{"a":' + "[" * 40 + "]" * 40 + "}"), "line 3: the row is nested deeper"),
    "far too deep": ("json", "[" * 100_000, "line 1: the row is nested deeper than the limit of 32"),
    "long row in an array": (
        "json",
        json.dumps([ROWS[0] | {"A": "x" * 2 * MAX_ROW_CHARS}]),
        "line 1: the row is longer",
    ),
    "surrogate in an array": ("json", json.dumps([ROWS[0] | {"A": "\ud83dA"}]), "line 1: the text has half"),
    "long number in an array": ("json", '[{"a": ' + "1" * 5000 + "}]", "line 1: "),
    "cut array": ("json", json.dumps(ROWS, indent=0)[:-2], "line 18: not valid JSON"),
    "row in an array": ("json", json.dumps([ROWS[0], ROWS[1] | {"label": "?"}], indent=0), "line 10: the label"),
    "cut UTF-16": ("jsonl", JSONL.encode("utf-16")[:-1], "line 3: the bytes are not valid utf-16"),
    "empty": ("jsonl", "\n", "has no rows"),
    "workbook": ("csv", b"PK\x03\x04....", "Excel workbook"),
    "no header": ("csv", table().replace("label", "key"), "line 1: no header names the columns label"),
    "short row": ("csv", table(ROWS[:1]) + "a,b\n", "line 5: the row has 2 cells and the header 6"),
    "stray comma": ("csv", table(ROWS[:1]) + "one, two,ABC,BAC,CAB,CBA,A\n", "line 5: the row has 7 cells"),
    "open quote": ("csv", table(ROWS[:1]) + '"one,ABC,BAC,CAB,CBA,A\n', "line 5: the double quotes"),
    "long cell": ("csv", table([ROWS[0] | {"A": "x\n" * MAX_ROW_CHARS}]), "line 2: the row is longer"),
    "Parquet row": ("parquet", parquet([ROWS[0], ROWS[1] | {"label": None}]), "row 2: the field label is empty"),
    "long Parquet row": ("parquet", parquet([ROWS[0] | {"A": "x" * MAX_ROW_CHARS}]), "row 1: the row is longer"),
    "cut Parquet": ("parquet", parquet(ROWS)[:-9], "not readable as Parquet"),
}


@pytest.mark.parametrize("fault", BROKEN)
def test_a_broken_row_is_refused_by_file_and_line(store, tmp_path, fault):
    ending, content, message = BROKEN[fault]
    path = save(tmp_path, f"2024b_cs_s.{ending}", content)
    with pytest.raises(InputError, match=f"^{re.escape(str(path))}.*{re.escape(message)}"):
        pinned_rows(store, FULL, path)
    assert not files_in(store / "datasets")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"outputs": "B"}, "outputs 'B' is not one of the Cyrillic letters"),
        ({"outputs": "А; Б"}, "is not one of"),
        ({"meta": {"type": "Song"}}, "meta.id must be a whole number"),
        ({"meta": {"id": 1}}, "an earlier, different row has the same id, 1"),
        ({"inputs": {"option_a": "а"}}, "inputs.question is missing"),
        ({"instruction": "{question} {context}"}, "placeholder 'context'"),
        ({"inputs": mera_rows("newreasoning")[0]["inputs"]}, "but RUBIN has"),
    ],
)
def test_a_broken_mera_row(store, tmp_path, change, message):
    first, second = mera_rows("rubin")[:2]
    with pytest.raises(InputError, match=f"line 2: .*{re.escape(message)}"):
        pinned_rows(store, "rubin", write_jsonl(tmp_path / "test.jsonl", [first, second | change]))


@given(
    st.sampled_from([*SAVED.values(), ("parquet", parquet(ROWS))]),
    st.integers(0),
    st.binary(max_size=4),
    st.integers(0, 4),
)
def test_a_damaged_file_is_read_or_refused_but_never_crashes(saved, place, inserted, removed):
    ending, content = saved
    content = content.encode() if isinstance(content, str) else content
    place %= len(content)
    with tempfile.TemporaryDirectory() as folder:
        path = save(Path(folder), f"2024b_cs_s.{ending}", content[:place] + inserted + content[place + removed :])
        try:
            outcome = {row.target for row in pinned_rows(Path(folder, "store"), FULL, path)["2024b_cs_s"]}
        except InputError as error:
            assert str(error).startswith(str(path))
        else:
            assert outcome <= set("ABCD")
