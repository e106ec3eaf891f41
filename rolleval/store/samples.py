"""Read a scoring's samples, a shard at a time."""

from collections.abc import Iterator, Sequence

import pyarrow as pa

from rolleval.errors import InputError
from rolleval.results import RunResult
from rolleval.store import parquet, runs
from rolleval.store.files import Store


def sample_tables(store: Store, result: RunResult, columns: Sequence[str] | None = None) -> Iterator[pa.Table]:
    if not result.scoring_id:
        raise InputError(f"run {result.run_id} has no scores yet. To finish it: {result.resume_command}")
    folder = runs.scores_folder(result.run_id, result.scoring_id)
    sizes = {name: size for name, size in store.list(folder).items() if name.endswith(".parquet")}
    return (parquet.read_part(store, f"{folder}/{name}", columns, size) for name, size in sizes.items())
