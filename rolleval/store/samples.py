"""Read a scoring's samples, a shard at a time."""

from collections.abc import Iterator, Sequence

import pyarrow as pa

from rolleval.errors import InputError, MissingFileError
from rolleval.results import RunResult
from rolleval.store import parquet, runs
from rolleval.store.files import Store, open_store


def require_scores(result: RunResult) -> str:
    """Returns the scoring's folder."""
    if not result.scoring_id:
        raise InputError(f"run {result.run_id} has no scores yet. To finish it: {result.resume_command}")
    return runs.scores_folder(result.run_id, result.scoring_id)


def sample_parts(
    store: Store, result: RunResult, columns: Sequence[str] | None = None
) -> Iterator[tuple[str, pa.Table]]:
    """Each with its path."""
    folder = require_scores(result)
    sizes = {f"{folder}/{name}": size for name, size in store.list(folder).items() if name.endswith(".parquet")}
    if not sizes:
        raise MissingFileError(
            f"the samples in {store.locate(folder)} are missing; `rolleval rescore` writes them anew"
        )
    return ((path, parquet.read_part(store, path, columns, size)) for path, size in sizes.items())


def sample_tables(store: Store, result: RunResult, columns: Sequence[str] | None = None) -> Iterator[pa.Table]:
    return (table for _, table in sample_parts(store, result, columns))


def all_samples(result: RunResult) -> pa.Table:
    return pa.concat_tables(sample_tables(open_store(result.store), result))
