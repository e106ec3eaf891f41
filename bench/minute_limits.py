"""Measure how much of a limit a minute is used with no flag given, against a stand-in account in simulated time.

Each figure is the worst of three ways to count a minute: a bucket, a fixed window and a sliding one. Over 40 values of
`--seed`, 30,000 tokens that are charged by `max_tokens` are 88 to 94% used. Slow replies use less at first, while the
requests at a time double from 16. Nearly all throttled requests are among the first 16, which start before any header
is seen.
"""

import argparse
import sys
from typing import NamedTuple, get_args

from bench.measure import exit_status
from testkit.minute_limits import Account, Limit, Window, ask_in_simulated_time

MINUTES = 10
LEAST_USED = 0.9
MOST_THROTTLED = 0.05


class Case(NamedTuple):
    title: str
    unit: str
    size: int
    reply_seconds: float = 1
    charges_max_tokens: bool = False
    temperature: float = 0


_CASES = (
    Case("30 requests", "requests", 30),
    Case("500 requests", "requests", 500),
    Case("500 requests, replies of 20 s", "requests", 500, reply_seconds=20),
    Case("30,000 tokens", "tokens", 30_000),
    Case("200,000 tokens", "tokens", 200_000),
    Case("30,000 tokens, max_tokens charged", "tokens", 30_000, charges_max_tokens=True),
    Case("200,000 tokens, max_tokens charged", "tokens", 200_000, charges_max_tokens=True),
    Case("30,000, charged, temperature 0.7", "tokens", 30_000, charges_max_tokens=True, temperature=0.7),
    Case("200,000, charged, temperature 0.7", "tokens", 200_000, charges_max_tokens=True, temperature=0.7),
)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0, help="of the jitter in the waits before retries")
    seed = parser.parse_args().seed
    print(f"{'Limit a minute':<38}{'Window':<9}{'Used':>7}{'Settled':>9}{'Throttled':>11}{'Replies':>9}")
    met: dict[str, bool] = {}
    for case in _CASES:
        for window in get_args(Window):
            limit = Limit(case.size, window)
            account = Account({case.unit: limit}, case.charges_max_tokens, case.reply_seconds)
            rows = MINUTES * case.size // 300 if case.unit == "tokens" else 2 * MINUTES * case.size
            replies = len(ask_in_simulated_time(account, rows, MINUTES, case.temperature, seed))
            used = limit.used(range(MINUTES))
            settled = limit.used(range(2, MINUTES))
            throttled = account.throttled / account.arrived
            print(f"{case.title:<38}{window:<9}{used:>7.1%}{settled:>9.1%}{throttled:>11.1%}{replies:>9,}")
            met[case.title] = met.get(case.title, True) and used >= LEAST_USED and throttled <= MOST_THROTTLED
    return exit_status({f"{title}: 90% used, and at most 5% throttled": is_met for title, is_met in met.items()})


if __name__ == "__main__":
    sys.exit(main())
