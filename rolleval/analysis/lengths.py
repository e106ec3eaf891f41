"""Break a run's accuracy down by the length of its prompts, and by the length of the model's thinking."""

from collections import Counter
from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from rolleval.results import Metric
from rolleval.runs.run import Run
from rolleval.scoring.statistics import Rows, mean_of_rows
from rolleval.scoring.thinking import without_thinking
from rolleval.store.run_tables import read_samples, sample_files, slots_of

_MOST_BINS = 5
_FEWEST_IN_A_BIN = 5
_MOST_FILES_OF_TEXT = 24
"""Where the endpoint gave no token counts, texts are measured, and those of a large run would take minutes to read."""


class LengthBin(NamedTuple):
    shortest: int
    longest: int
    samples: int
    acc: Metric


class ByLength(NamedTuple):
    subject: Literal["prompt", "thinking"]
    unit: Literal["tokens", "characters"]
    bins: list[LengthBin]
    is_partial: bool
    """Only some of the samples were measured."""


class _File(NamedTuple):
    path: str
    numbers: pa.Table


def accuracy_by_length(run: Run, benchmark: str) -> list[ByLength]:
    """Return the breakdowns that have at least two bins."""
    columns = ["benchmark", "subset", "place", "acc", "prompt_tokens", "reasoning_tokens"]
    files = [
        _File(path, table)
        for path, table in sample_files(run.store, run.result, columns)
        if table["benchmark"][0].as_py() == benchmark
    ]
    found = [_by_prompt(run, files), _by_thinking(run, files)]
    return [one for one in found if one and len(one.bins) > 1]


def _by_prompt(run: Run, files: Sequence[_File]) -> ByLength:
    # A prompt that was rejected for its length has no token count, and must not drop out of this of all tables.
    has_counts = all(pc.all(pc.greater(file.numbers["prompt_tokens"].fill_null(0), 0)).as_py() for file in files)
    # Under the method text, the count adds up the prompt once for each option.
    if has_counts and run.result.method != "text":
        lengths = [file.numbers["prompt_tokens"].to_numpy() for file in files]
        return ByLength("prompt", "tokens", _bins(files, lengths), is_partial=False)
    measured = _spread(files)
    prompts = (read_samples(run.store, run.result, file.path, ["prompt"])["prompt"] for file in measured)
    lengths = [pc.utf8_length(texts).fill_null(0).to_numpy() for texts in prompts]
    return ByLength("prompt", "characters", _bins(measured, lengths), len(measured) < len(files))


def _by_thinking(run: Run, files: Sequence[_File]) -> ByLength | None:
    lengths = [file.numbers["reasoning_tokens"].fill_null(0).to_numpy() for file in files]
    if any(of_file.any() for of_file in lengths):
        return ByLength("thinking", "tokens", _bins(files, lengths), is_partial=False)
    if not _thinking_chars(run, files[0]).any():
        return None
    measured = _spread(files)
    lengths = [_thinking_chars(run, file) for file in measured]
    return ByLength("thinking", "characters", _bins(measured, lengths), len(measured) < len(files))


def _thinking_chars(run: Run, file: _File) -> NDArray[np.int64]:
    """Measure the thinking of a file's samples, whether it came apart from the reply or inside it."""
    texts = read_samples(run.store, run.result, file.path, ["reasoning", "reply"])
    apart = pc.utf8_length(texts["reasoning"]).fill_null(0).to_numpy()
    inside = [len(reply) - len(without_thinking(reply)) for reply in texts["reply"].fill_null("").to_pylist()]
    return np.asarray(apart + inside, np.int64)


def _spread(files: Sequence[_File]) -> list[_File]:
    chosen = np.linspace(0, len(files) - 1, min(len(files), _MOST_FILES_OF_TEXT)).round().astype(int)
    return [files[index] for index in chosen]


def _bins(files: Sequence[_File], lengths_by_file: Sequence[NDArray[np.int64]]) -> list[LengthBin]:
    """Divide the scored samples into bins of about equal size. Samples of the same length share a bin."""
    acc = np.concatenate([file.numbers["acc"].to_numpy() for file in files])
    slots = np.concatenate([slots_of(file.numbers["subset"][0].as_py(), file.numbers["place"]) for file in files])
    is_scored = ~np.isnan(acc)
    lengths = np.concatenate(lengths_by_file)[is_scored]
    count = min(_MOST_BINS, len(lengths) // _FEWEST_IN_A_BIN)
    if count < 2:
        return []
    upper_ends = np.quantile(lengths, np.arange(1, count) / count, method="lower")
    # If most samples have the greatest length, the shorter ones still get a bin.
    upper_ends = np.minimum(upper_ends, lengths.max() - 1)
    bin_numbers = np.searchsorted(upper_ends, lengths)
    bins = []
    for number in np.unique(bin_numbers):
        inside = bin_numbers == number
        mean = _mean_by_row(slots[is_scored][inside], acc[is_scored][inside])
        bins.append(LengthBin(int(lengths[inside].min()), int(lengths[inside].max()), int(inside.sum()), mean))
    return bins


def _mean_by_row(slots: NDArray[np.int64], acc: NDArray[np.float64]) -> Metric:
    """Return the mean over rows, since a row's rotations and repeats are not independent."""
    _, row_of_sample = np.unique(slots, return_inverse=True)
    samples = np.bincount(row_of_sample)
    means = np.bincount(row_of_sample, acc) / samples
    alike = Counter(zip(means.tolist(), samples.tolist(), strict=True))
    return mean_of_rows([Rows(mean, number, samples_each) for (mean, samples_each), number in alike.items()])
