"""Turn drafts into rows, so that no letter, order or shallow measure does better than chance."""

from collections import Counter, defaultdict
from itertools import product
from math import dist

from rolleval.datasets.arxivroll import LETTERS, ORDERS
from rolleval.datasets.seeded import shuffled
from rolleval.snapshots.generator.baselines import MeasuredDraft, MeasuredWay

MASK = "<|MaskedSetence|>"
"""The misspelling is ArxivRollBench's."""

_CHANCE = 1 / len(LETTERS)
# A baseline may stray from chance by this many right answers plus this share of the rows.
_SLACK_ROWS = 1.5
_SLACK_SHARE = 0.015
# After this many unbalanced drafts in a row the last is kept, so that papers with no better ones still give rows.
# The dataset card then shows which baseline strays from chance.
_MOST_DROPS_IN_A_ROW = 12


class BalanceCounts:
    """A tally counts the targets and the baselines' expected right answers in the rows of one task or subset."""

    def __init__(self) -> None:
        self.rows = 0
        self.dropped_in_a_row = 0
        self.targets: Counter[str] = Counter()
        """The targets are counted by letter, by order, and by the two together."""
        self.hits: dict[str, float] = defaultdict(float)

    def strays(self, names: list[str]) -> list[float]:
        """Return how far from chance each named baseline would be, in right answers, after one more wrong answer."""
        return [self.hits[name] - _CHANCE * (self.rows + 1) for name in names]

    def baselines(self) -> dict[str, float]:
        commonest = max(self.targets[letter] for letter in LETTERS) / self.rows
        order = {"commonest order": self._commonest_order()} if any(self.targets[each] for each in ORDERS) else {}
        shares = {name: hits / self.rows for name, hits in self.hits.items() if name not in ORDERS}
        return {name: round(share, 4) for name, share in {"commonest letter": commonest, **order, **shares}.items()}

    def _commonest_order(self) -> float:
        """Return the best accuracy of a solver who picks one fixed order wherever it is offered, and else guesses."""
        return max(self.hits[order] for order in ORDERS) / self.rows


class Balancer:
    def __init__(self) -> None:
        self.tasks: dict[str, BalanceCounts] = defaultdict(BalanceCounts)
        self.subsets: dict[str, BalanceCounts] = defaultdict(BalanceCounts)

    def row(self, draft: MeasuredDraft, subset: str, seed: str) -> dict[str, str] | None:
        """Make a row of the draft's best way. Return None if even that takes the baselines further past their limit."""
        task_tally = self.tasks[draft.task]
        subset_tally = self.subsets[subset]
        tallies = (task_tally, subset_tally)
        names = draft.names
        strays = task_tally.strays(names)
        # A debt is the credit that would bring a baseline back to chance, averaged over the task and the subset.
        debts = [-(first + second) / 2 for first, second in zip(strays, subset_tally.strays(names), strict=True)]
        way = min(draft.ways, key=lambda way: dist(way.balanced, debts))
        chances = way.balanced
        limit = _SLACK_ROWS + _SLACK_SHARE * task_tally.rows
        before = _excess(strays, [_CHANCE] * len(chances), limit)
        after = _excess(strays, chances, limit)
        task_tally.dropped_in_a_row = task_tally.dropped_in_a_row + 1 if after > before + 1e-9 else 0
        if task_tally.dropped_in_a_row % _MOST_DROPS_IN_A_ROW:
            return None
        letter, order = min(
            shuffled(product(LETTERS, ORDERS if way.orders else [""]), seed),
            key=lambda target: (
                [tally.targets[target[0]] + tally.targets[target[1]] for tally in (subset_tally, task_tally)]
                + [task_tally.targets["".join(target)]]
            ),
        )
        row = _laid_out(draft.task, way, letter, order, seed)
        credits = dict(zip(names, chances, strict=True)) | way.unbalanced
        offered = {row[each] for each in LETTERS}
        credits |= {each: float(each == order) if each in offered else _CHANCE for each in ORDERS if order}
        for tally in tallies:
            tally.rows += 1
            tally.targets.update({letter, order, letter + order} - {""})
            for name, credit in credits.items():
                tally.hits[name] += credit
        return row


def _excess(strays: list[float], chances: list[float], limit: float) -> float:
    return sum(max(0.0, abs(stray + chance) - limit) ** 2 for stray, chance in zip(strays, chances, strict=True))


def _laid_out(task: str, way: MeasuredWay, letter: str, labels: str, seed: str) -> dict[str, str]:
    """Make a row's fields. `labels` names the pieces in their true order, and so is the right option in `s` and `c`."""
    spelt = ["".join(labels[position] for position in order) for order in way.orders]
    right, *wrong = spelt or way.pieces
    options = shuffled(wrong, f"{seed} options")
    options.insert(LETTERS.index(letter), right)
    by_letter = dict(zip(LETTERS, options, strict=True))
    if task == "p":
        return {"context": way.around[0], **by_letter, "label": letter}
    pieces = "\n".join(f"**{label}**: {way.pieces[labels.index(label)]}" for label in sorted(labels))
    holes = f" {MASK} ".join(way.around).strip()
    passage = {"shuffled_text": pieces} if task == "s" else {"text_with_holes": holes, "text_candidates": pieces}
    return {**passage, **by_letter, "label": f"Selection {LETTERS.index(letter) + 1}"}
