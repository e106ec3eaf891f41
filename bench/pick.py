"""Simulate picks. Exit status 1 if the best is dropped over 5% of the time, or if a wide field saves too little."""

import argparse
import sys

import numpy as np

from bench.measure import exit_status
from rolleval.pipeline.selection import most_rows, next_size
from testkit.picking import simulate

PRECISION = 0.01
SUBSET_ROWS = 30_000
WIDE = "8 over 40 points"
FIELDS = {
    WIDE: np.linspace(0.3, 0.7, 8).tolist(),
    "8 over 7 points": np.linspace(0.5, 0.57, 8).tolist(),
    "8 alike": [0.5] * 8,
    "2 alike": [0.5] * 2,
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--picks", type=int, default=300, help="for each field of models")
    picks = parser.parse_args().picks
    population = 8 * SUBSET_ROWS
    checks = {}
    for title, skills in FIELDS.items():
        # This is what `run --precision` would ask of each.
        alone = sum(next_size(most_rows(population, PRECISION) // 2, skill, population, PRECISION) for skill in skills)
        for likeness in (0.0, 0.7):
            outcomes = [simulate(skills, likeness, seed, PRECISION, SUBSET_ROWS) for seed in range(picks)]
            dropped = 1 - np.mean([outcome.keeps_the_best for outcome in outcomes])
            requests = np.array([outcome.requests for outcome in outcomes])
            print(
                f"{title}, likeness {likeness}: the best is dropped in {dropped:.1%}; {requests.mean():,.0f} requests, "
                f"{requests.mean() / alone:.0%} of {alone:,}; "
                f"1 pick in 20 takes {np.quantile(requests, 0.95) / alone:.0%}",
                flush=True,
            )
            checks[f"{title}, likeness {likeness}: the best stays"] = bool(dropped <= 0.05)
            if title == WIDE:
                checks[f"{title}, likeness {likeness}: under a third"] = bool(requests.mean() < alone / 3)
    return exit_status(checks)


if __name__ == "__main__":
    sys.exit(main())
