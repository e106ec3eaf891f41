"""The Parquet files in a run's folder: each scoring's samples, and the prompts that a retry asks again."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import chain
from zlib import crc32

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from rolleval.errors import MissingFileError
from rolleval.results import TEXT_METRICS, RunResult
from rolleval.store import legacy, parquet
from rolleval.store.answers import RetriedPrompt
from rolleval.store.files import Store
from rolleval.store.parquet import slices
from rolleval.store.runs import PRUNED_FILE, require_scores, why_no_samples

_SCORE_COLUMNS = ("acc", "exact_match", "judge_score", "right_probability", *TEXT_METRICS)


def sample_files(
    store: Store, result: RunResult, columns: Sequence[str] | None = None
) -> Iterator[tuple[str, pa.Table]]:
    """Read a scoring's files of samples one by one, and give each with its path."""
    folder = require_scores(result)
    names = store.list(folder)
    sizes = {f"{folder}/{name}": size for name, size in names.items() if name.endswith(".parquet")}
    if not sizes or PRUNED_FILE in names:
        raise MissingFileError(why_no_samples(store, result))

    def read_all() -> Iterator[tuple[str, pa.Table]]:
        lacking = sum(figures.samples for figures in result.benchmarks.values())
        for path, size in sizes.items():
            table = read_samples(store, result, path, columns or parquet.SAMPLES.names, size if columns else 0)
            lacking -= len(table)
            yield path, table if columns else legacy.with_method(table, result.method)
        if lacking > 0:
            raise MissingFileError(why_no_samples(store, result))

    return read_all()


def read_samples(store: Store, result: RunResult, path: str, columns: Sequence[str], size: int = 0) -> pa.Table:
    """Read one file of a scoring's samples. Earlier releases stored an incomplete run's missing replies as wrong."""
    if result.complete:
        return legacy.with_rewording(parquet.read_file(store, path, columns, size))
    samples = parquet.read_file(store, path, list(dict.fromkeys([*columns, "status"])), size)
    samples = legacy.with_rewording(samples)
    return unscored_where(samples, pc.equal(samples["status"], "failed")).select(columns)


def unscored_where(samples: pa.Table, lacks_reply: pa.Array) -> pa.Table:
    """Take the scores away from the samples that have yet to get a reply, which are neither right nor wrong."""
    for position, name in enumerate(samples.column_names):
        if name in _SCORE_COLUMNS:
            samples = samples.set_column(position, name, pc.if_else(lacks_reply, None, samples[name]))
    return samples


def sample_tables(store: Store, result: RunResult, columns: Sequence[str] | None = None) -> Iterator[pa.Table]:
    """Read a scoring's samples in their order, as tables of bounded size."""
    return chain.from_iterable(slices(table) for _, table in sample_files(store, result, columns))


def slots_of(subset: str, positions: pa.ChunkedArray) -> NDArray[np.int64]:
    """Number a subset's rows by their positions, so that a row has the same number in every run."""
    return np.asarray(positions.to_numpy() + (crc32(subset.encode()) << 31), np.int64)


def retried_path(run_id: str) -> str:
    return f"runs/{run_id}/retried.parquet"


def save_retried(store: Store, run_id: str, retried: Mapping[str, RetriedPrompt]) -> None:
    table = parquet.table_of([(key, *prompt) for key, prompt in retried.items()], parquet.RETRIED)
    store.put(retried_path(run_id), parquet.encode(table))


def read_retried(store: Store, run_id: str) -> dict[str, RetriedPrompt]:
    """Read how the run asks some of its prompts, by their usual cache keys."""
    columns = parquet.read_file(store, retried_path(run_id), parquet.RETRIED.names).to_pydict().values()
    return {key: RetriedPrompt(number, max_tokens) for key, number, max_tokens in zip(*columns, strict=True)}
