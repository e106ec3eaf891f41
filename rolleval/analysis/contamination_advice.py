"""For a test of contamination that a run does not allow, say why, and find the cheapest command that would."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import islice
from math import ceil
from statistics import fmean
from typing import Any, Literal

from rolleval.analysis.pairing import check_comparable
from rolleval.datasets import folders
from rolleval.datasets.arxivroll import ArxivRoll, split_subset
from rolleval.datasets.benchmark import Row, rotations_of
from rolleval.datasets.catalog import benchmark_named
from rolleval.datasets.own.benchmark import OwnSet
from rolleval.datasets.pinning import pinned_rows
from rolleval.datasets.sources import files_of, matching
from rolleval.errors import NotComparableError, RollevalError
from rolleval.models.rate_limits import tokens_in
from rolleval.results import Record
from rolleval.runs.command_line import has_endpoint, options_of_run, run_command, without_judge
from rolleval.runs.listing import RunFilter, listed_runs
from rolleval.runs.run import Run, open_run
from rolleval.scoring.memorised_keys import copies_of_key, is_cloze, shows_marked_rows
from rolleval.store import datasets
from rolleval.store.manifest import SelectedBenchmark
from rolleval.store.runs import command_for

Test = Literal["memorised_keys", "release_gaps", "option_order"]

OTHER_MODEL = "OTHER_MODEL"
"""What stands for the reference's name in a command, where the store has no run that could serve."""

_ROWS_OF_A_RELEASE: dict[Test, int] = {"memorised_keys": 400, "option_order": 600, "release_gaps": 1200}
"""So many rows show a leak of about 15% of them."""
_EXAMPLE_ROWS = 30
_NOT_NEEDED = ("name", "tag", "limit", "precision", "repeats", "rotate", "all_prompts", "subsets")
_OF_ONE_MODEL = ("model_id", "cutoff", "price", "thinking")


class NotRun(Record):
    """A test that the runs do not allow, or on too few rows to see anything."""

    test: Test
    reason: str
    command: str | None = None
    """The cheapest command that would allow the test. It is None if none would."""
    then: list[str] = []
    """The commands that make the test afterwards. They ask nothing."""
    rows: int = 0
    requests: int = 0
    """The most that the command asks. Answers that other runs have stored are reused too."""
    dollars: float | None = None
    """An estimate at the prices of the run's model. It is 0 for a local model, and None if the price is unknown."""


def is_above_chance(run: Run, benchmark: str) -> bool:
    """Tell whether a run can serve as a reference. A model that guesses scores the same on easy and hard releases."""
    figures = run.result.benchmarks[benchmark]
    acc = figures.metrics["acc"] or (figures.partial and figures.partial.acc)
    return bool(acc and acc.low > (figures.chance or 0))


class Adviser:
    """Advises on one benchmark of a run. It reads the store and lists the run's own folders, and asks no hub."""

    def __init__(self, run: Run, selected: SelectedBenchmark) -> None:
        self._run = run
        self._selected = selected
        self._benchmark = benchmark_named(selected.name)
        self._subsets = {subset.name: subset for subset in selected.subsets}
        self._has_releases = isinstance(self._benchmark, ArxivRoll)

    def on_keys(self, *, has_answers: bool) -> NotRun:
        """`has_answers` says that some marked rows were answered, though too few."""
        test: Test = "memorised_keys"
        manifest = self._run.manifest
        cloze = [name for name in self._subsets if is_cloze(self._benchmark, name)]
        is_mended = bool(cloze) and all(len(copies_of_key(row)) == 1 for _, row in self._examples(cloze))
        if not self._has_releases or self._benchmark.is_home_built or is_mended:
            reason = "It needs rows that offer their key several times, as ArxivRollBench's published cloze rows do."
            return NotRun(test=test, reason=f"{reason} These offer it once.")
        if not cloze:
            reason = "The run has no cloze rows."
        elif manifest.settings.method == "text":
            reason = "Under the method text, the model never sees a letter."
        elif not shows_marked_rows(self._benchmark, cloze[0], manifest.protocol, manifest.settings.method):
            reason = f"The protocol {manifest.protocol.name} does not show the published cloze rows whole."
        elif not has_answers:
            return NotRun(test=test, reason="No reply to a cloze row has a readable answer.")
        else:
            reason = "The run has too few answers to cloze rows."
        releases = sorted(self._releases(self._subsets) & self._releases(matching(self._offered, ["*_c"])))
        if not releases:
            return NotRun(test=test, reason=f"{reason} Its source has none of these releases either.")
        patterns = [f"{release}_*_c" for release in releases]
        if set(releases) == self._releases(self._offered):
            patterns = ["*_c"]
        return self._new_run(test, reason, patterns, self._as_published())

    def on_order(self, *, has_answers: bool) -> NotRun:
        """`has_answers` says that some rows were answered under all their rotations, though too few."""
        test: Test = "option_order"
        manifest = self._run.manifest
        examples = self._examples(list(self._subsets))
        rotations = fmean(rotations_of(self._benchmark, row) for _, row in examples)
        if rotations == 1:
            return NotRun(test=test, reason="Rows with several keys, or with options that name others, cannot rotate.")
        if has_answers:
            reason = "The run has too few rotated rows, or all have their key in one place."
        elif manifest.settings.method == "text":
            reason = "Under the method text, the model never sees the options' order."
        elif manifest.prompting.rotate:
            reason = "No row was answered under all the rotations of its published options."
        else:
            reason = "The run has not rotated the options."
        changes = self._as_published() | {"rotate": True}
        return self._new_run(test, reason, self._run.config.subsets, changes, rotations)

    def on_gaps(self, reason: str, *, is_for_lack_of_rows: bool = False) -> NotRun:
        """Advise where a reference is lacking or unfit, or where it shares too few rows with the run."""
        test: Test = "release_gaps"
        if not self._has_releases:
            return NotRun(test=test, reason="The set has no releases.")
        is_dated = self._benchmark.is_home_built
        if len(self._releases(self._subsets)) == 1 and not is_dated:
            reason = "The run has only one release."
            if len(self._releases(self._offered)) == 1:
                return NotRun(test=test, reason=f"{reason} So has its source.")
            return self._new_run(test, reason, [], {})
        own_rows = self._run.result.benchmarks[self._selected.name].rows
        if is_for_lack_of_rows and own_rows < _ROWS_OF_A_RELEASE[test] / 2:
            return self._new_run(test, reason, self._run.config.subsets, {})
        stored = None if is_for_lack_of_rows else self._stored_reference()
        if stored:
            command = f"{self._test_command(self._run.id)} --reference {stored.id}"
            reason += f" The store has a run of {stored.result.label} that can serve."
            return NotRun(test=test, reason=reason, command=command, dollars=0.0)
        reason += f" For {OTHER_MODEL}, take one of about the same strength that has seen no release."
        return self._new_run(test, reason, self._run.config.subsets, {"model": OTHER_MODEL})

    def _stored_reference(self) -> Run | None:
        """Find another model's run on the same rows: one of the largest, and of those the nearest in its score."""
        name = self._selected.name
        own = self._run.result.benchmarks[name]
        own_acc = own.metrics["acc"]
        found = []
        for listed in listed_runs(self._run.store, RunFilter(states=("complete",))):
            figures = listed.result and listed.result.benchmarks.get(name)
            if not (listed.manifest and figures) or listed.manifest.model.identity == self._run.manifest.model.identity:
                continue
            acc = figures.metrics["acc"]
            shared = figures.groups.get("subset", {}).keys() & self._subsets.keys()
            is_suspect = any(finding.is_flagged for finding in figures.memorised_keys)
            if acc and self._releases(shared) == self._releases(self._subsets) and not is_suspect:
                distance = abs(acc.value - own_acc.value) if own_acc else 0.0
                found.append((-min(figures.rows, own.rows), distance, listed.run_id))
        for *_, run_id in sorted(found):
            with suppress(NotComparableError):
                other = open_run(self._run.store, run_id)
                check_comparable(self._run, other, "acc", only=name)
                if is_above_chance(other, name):
                    return other
        return None

    def _as_published(self) -> dict[str, Any]:
        """Return the settings to change so that the model is shown the published options, with their letters."""
        manifest = self._run.manifest
        changes: dict[str, Any] = {}
        if manifest.settings.method == "text":
            # The method text uses no chat template, and the model may have none.
            changes |= {"method": "letters", "completions": True}
        if self._has_releases and not shows_marked_rows(self._benchmark, "c", manifest.protocol, "generate"):
            changes["protocol"] = "standard"
        return changes

    def _new_run(
        self, test: Test, reason: str, patterns: Sequence[str], changes: Mapping[str, Any], rotations: float = 1
    ) -> NotRun:
        """Advise a run like this one, with these changes, on just enough rows of the subsets that the patterns name."""
        run = self._run
        subsets = matching(self._offered, patterns) if self._has_releases else list(self._subsets)
        settings = self._settings() | {"subsets": list(patterns) if self._has_releases else []} | dict(changes)
        limit, sizes = self._enough_rows(test, subsets)
        is_reference = "model" in changes
        if is_reference:
            settings = {name: value for name, value in settings.items() if name not in _OF_ONE_MODEL}
            # Only the rows that both runs have can be paired.
            sizes = {name: min(sizes[name], self._subsets[name].selected) for name in sizes.keys() & self._subsets}
            limit = min(filter(None, (limit, run.manifest.limit)), default=None)
        if is_reference and run.manifest.sampling:
            settings |= {"limit": run.manifest.limit, "precision": run.manifest.sampling.precision}
            rows = self._selected.sampled or self._selected.population
        else:
            settings["limit"] = limit
            rows = sum(sizes.values())
        requests = round(rows * rotations)
        if changes.keys() <= {"rotate"} and not run.manifest.sampling and run.result.complete:
            own_rotations = rotations if run.manifest.prompting.rotate else 1
            reused = sum(min(sizes[name], self._subsets[name].selected) for name in sizes.keys() & self._subsets)
            requests -= round(reused * own_rotations)
        if requests <= 0:
            return NotRun(test=test, reason=f"{reason} Asking more would not help.")
        if not has_endpoint(run):
            return NotRun(test=test, reason=f"{reason} The run was imported, so rolleval cannot ask its model.")
        if run.manifest.sends_no_key and run.model.api_url:
            reason += " Give the command the API key that the run had."
        defaults = {} if "protocol" in changes else run.manifest.protocol.defaults
        return NotRun(
            test=test,
            reason=reason,
            command=run_command(settings, defaults, run.store.uri),
            then=self._then(is_reference=is_reference),
            rows=rows,
            requests=requests,
            dollars=self._dollars(requests, subsets),
        )

    def _settings(self) -> dict[str, Any]:
        """Return the run's settings for this benchmark alone, and without what only costs more."""
        name = self._selected.name
        settings = without_judge(options_of_run(self._run))
        settings = {option: value for option, value in settings.items() if option not in _NOT_NEEDED}
        if name in settings["datasets"] or self._benchmark.is_sample:
            settings["datasets"] = [name]
            settings["data"] = {dataset: path for dataset, path in settings["data"].items() if dataset == name}
        if not isinstance(self._benchmark, OwnSet):
            settings.pop("columns", None)
        if self._selected.split != settings.get("split"):
            settings.pop("split", None)
        return settings

    def _enough_rows(self, test: Test, subsets: Sequence[str]) -> tuple[float | None, dict[str, int]]:
        """Choose a `--limit`, and count the rows of each subset under it. One that is not pinned may have fewer."""
        wanted = _ROWS_OF_A_RELEASE[test]
        if self._has_releases:
            wanted *= len(self._releases(subsets))
        limit = ceil(wanted / len(subsets))
        sizes = {name: min(limit, self._subsets[name].scorable) if name in self._subsets else limit for name in subsets}
        if all(name in self._subsets and self._subsets[name].scorable <= limit for name in subsets):
            return None, sizes
        first = self._selected.subsets[0]
        if first.subject_group:
            # A whole number would apply to each subject.
            return float(f"{limit / first.rows:.2g}"), sizes
        return limit, sizes

    def _then(self, *, is_reference: bool) -> list[str]:
        if is_reference:
            return [f"{self._test_command(self._run.id)} --reference latest"]
        name = self._selected.name
        scoring = self._run.scoring_config
        commands = [self._test_command("latest")]
        if len(scoring.keys.get(name, {})) > scoring.corrected_keys.get(name, 0):
            rescore = command_for("rescore", "latest", self._run.store.uri)
            commands.insert(0, f"{rescore} --keys {self._run.id}")
        return commands

    def _test_command(self, run_id: str) -> str:
        cutoff = self._run.scoring_config.cutoff
        command = command_for("contamination", run_id, self._run.store.uri)
        return f"{command} --cutoff {cutoff}" if cutoff else command

    def _dollars(self, requests: int, subsets: Sequence[str]) -> float | None:
        """Estimate a price from the length of the subsets' first prompts, and that of the run's replies."""
        model = self._run.model
        usage = self._run.result.usage
        answers = max(1, usage.answers)
        if not model.price and model.is_local:
            return 0.0
        if not model.price:
            return None if usage.dollars is None else usage.dollars * requests / answers
        sizes = [len(self._benchmark.prompt(subset, row).encode()) for subset, row in self._examples(subsets)]
        prompt_tokens = usage.prompt_tokens / answers
        if sizes:
            prompt_tokens = tokens_in(round(fmean(sizes))) * (1 + self._run.manifest.prompting.shots)
        reply_tokens = usage.completion_tokens / answers
        return model.price.of(
            round(requests * prompt_tokens), 0, round(requests * reply_tokens), is_batched=model.batch
        )

    def _examples(self, subsets: Sequence[str]) -> list[tuple[str, Row]]:
        """Return the first rows of one subset for each task, among those that the run has pinned."""
        by_task = {self._benchmark.task_of(name): self._subsets[name] for name in subsets if name in self._subsets}
        return [
            (subset.name, row)
            for subset in by_task.values()
            for row in islice(pinned_rows(self._run.store, self._selected.name, subset), _EXAMPLE_ROWS)
        ]

    @cached_property
    def _offered(self) -> list[str]:
        """The subsets that the run's source has, as far as that is known without asking a hub."""
        offered = set(self._subsets)
        location = files_of(self._benchmark, self._run.config)
        with suppress(RollevalError):
            if not location:
                listing = datasets.read_listing(self._run.store, self._selected.name, self._selected.split)
                offered.update(listing.offered if listing else ())
            elif not location.startswith(folders.ON_THE_HUB):
                offered.update(folders.offer(self._benchmark, self._selected.split, location))
        return sorted(offered)

    @staticmethod
    def _releases(subsets: Iterable[str]) -> set[str]:
        return {split_subset(subset)[0] for subset in subsets}
