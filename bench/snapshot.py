"""Build a snapshot from many papers, and from a tenth of them. Exit status 1 if a check fails.

Real papers are too few, so each copy of one swaps the letters of its longer words in its own way:
the sizes, sentences and overlaps stay, and no sentence repeats.

The 46 CC BY papers of unarXive's sample give about 150 rows, too few to balance well.
"""

import argparse
import json
import random
import re
import sys
import tempfile
from pathlib import Path

from bench.measure import exit_status, measure
from bench.runs import MEMORY_LIMIT_MB, ROLLEVAL
from testkit import environment

_LONG_WORD = re.compile(r"(?<![\\\w])(?!(?:these|those|however|therefore|instead|hence|latter|former)\b)[a-z]{5,}\b")
_LETTERS = "abcdefghijklmnopqrstuvwxyz"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("papers", type=Path, help="a papers.jsonl of real papers")
    parser.add_argument("--count", type=int, default=10_000)
    options = parser.parse_args()
    environment.isolate()
    real = [json.loads(line) for line in options.papers.read_text("utf-8").split("\n") if line]
    peaks = []
    checks = {}
    with tempfile.TemporaryDirectory() as scratch:
        for count in (options.count // 10, options.count):
            source = Path(scratch, "papers.jsonl")
            with source.open("w", encoding="utf-8") as file:
                file.writelines(json.dumps(_copy(real[n % len(real)], n)) + "\n" for n in range(count))
            flags = ["--papers", str(source), "--release", "2026b", "--output", f"{scratch}/{count}", "--json"]
            build = measure([*ROLLEVAL, "snapshot", "build", *flags])
            if build.status:
                raise SystemExit(build.stderr)
            manifest = json.loads(build.stdout)
            size = source.stat().st_size / 1e6
            print(f"{count:,} papers ({size:.0f} MB): {manifest['rows']:,} rows in {build.seconds:.0f} s, ", end="")
            print(f"{build.peak_mb:.0f} MB", flush=True)
            peaks.append(build.peak_mb)
        for task, baselines in manifest["baselines"].items():
            name = max(baselines, key=lambda name: abs(baselines[name] - 0.25))
            print(f"{task}: furthest from chance is {name}, at {baselines[name]:.1%}")
    checks["it takes under ten minutes"] = build.seconds < 600
    checks["memory is flat"] = peaks[1] < min(1.25 * peaks[0], MEMORY_LIMIT_MB)
    return exit_status(checks)


def _copy(paper: dict[str, object], number: int) -> dict[str, object]:
    swap = str.maketrans(_LETTERS, "".join(random.Random(number).sample(_LETTERS, len(_LETTERS))))
    text = "\n".join(paper["paragraphs"])  # type: ignore[arg-type]
    paragraphs = _LONG_WORD.sub(lambda word: word[0].translate(swap), text).split("\n")
    return {**paper, "id": f"2601.{number:05d}", "paragraphs": paragraphs}


if __name__ == "__main__":
    sys.exit(main())
