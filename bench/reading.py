"""Time the readers of answers and verdicts on awkward replies of 0.1 and 1 MB. Exit status 1 if one is not linear.

The worst megabyte, an answer statement every 15 characters, takes 9 s.
"""

import random
import sys
import time
from collections.abc import Callable

from bench.measure import exit_status
from rolleval.scoring.judge import read_verdict
from rolleval.scoring.reply_reader import read_answer
from rolleval.scoring.scorers import exact_match

_PIECES = (
    *("ANSWER:", "Ответ: ", "answer is ", "A", "А; ", "A) ", "B. ", "(", "*", "_", " ", "\n", "\\boxed{", "\\text{"),
    *("<think>", "</think>", "<answer>", "option ", "wait ", "SCORE: ", "1", "0,", "the ", " or ", "—", "\u0301"),
    *("The best option is ", "B fits best. ", "\nC", "...", "(a) ", "\\boxed{B) {", "答案", "选", "thought\n", "-"),
    *("analysis", "assistantfinal", "<|channel>", "<|channel|>final ", "Hmm. "),
)
_READERS: dict[str, Callable[[str], object]] = {
    "answer": lambda reply: read_answer(reply, "ABCD"),
    "several answers": lambda reply: read_answer(reply, "АБВГДЕЁЖЗ", multiple=True),
    "closing choice": lambda reply: read_answer(f"{reply}\nThe best option is:\n\nB) CAB", "ABCD"),
    "cut answer": lambda reply: read_answer(reply, "ABCD", is_cut=True),
    "exact_match": lambda reply: exact_match(reply, None, "А"),
    "verdict": lambda reply: read_verdict(reply, "stop", (0, 1), takes_last_number=True),
}
_MIXTURES = 30
# Ten times the text takes ten times as long if the time is linear, and a hundred times if it is quadratic.
_MOST_GROWTH = 30
_TOO_QUICK_TO_TELL = 0.3


def _seconds(read: Callable[[str], object], unit: str, chars: int) -> float:
    reply = unit * (chars // len(unit))
    began = time.process_time()
    read(reply)
    return time.process_time() - began


def main() -> int:
    chance = random.Random(0)
    units = [*_PIECES, *("".join(chance.choices(_PIECES, k=chance.randint(2, 4))) for _ in range(_MIXTURES))]
    checks = {}
    for name, read in _READERS.items():
        times = [(_seconds(read, unit, 1_000_000), _seconds(read, unit, 100_000), unit) for unit in units]
        large, small, unit = max(times)
        print(f"{name:<16}slowest: {large:.2f} s for 1 MB of {unit!r}, and {small:.2f} s for a tenth", flush=True)
        checks[name] = all(large < max(_TOO_QUICK_TO_TELL, _MOST_GROWTH * small) for large, small, _ in times)
    return exit_status(checks)


if __name__ == "__main__":
    sys.exit(main())
