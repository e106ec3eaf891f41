"""Fetch rows from ModelScope, where each subset is a config of one repository, pinned by its files' SHA-256."""

from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from modelscope_hub import HubApi

from rolleval.datasets import folders
from rolleval.datasets.benchmark import Benchmark
from rolleval.datasets.file_formats import LocalFile
from rolleval.datasets.hub_faults import call_with_retries, explain_hub_errors
from rolleval.datasets.pinning import Offer, Snapshot
from rolleval.store.files import unique_name
from rolleval.store.manifest import digest_of


def offer(benchmark: Benchmark, split: str, repo: str) -> Offer:
    with explain_hub_errors("modelscope", benchmark, repo):
        api = HubApi()
        listed = call_with_retries("modelscope", repo, lambda: api.list_repo_files(repo, "dataset"))
        hashes = {file.path: file.sha256 for file in listed if not file.is_dir}

    def download_file(path: str, scratch: Path) -> LocalFile:
        # The hash check refuses a file that changed after the listing.
        get = partial(api.download_file, repo, "dataset", path, cache_dir=scratch, expected_sha256=hashes[path] or None)
        with explain_hub_errors("modelscope", benchmark, repo):
            return LocalFile(call_with_retries("modelscope", f"{repo}/{path}", get), f"{repo}/{path}")

    def download(paths: list[str], scratch: Path) -> list[LocalFile]:
        return [download_file(path, scratch) for path in paths]

    def snapshot(subset: str, files: list[str]) -> Snapshot:
        paths = folders.files_to_read(benchmark, subset, repo, files, list(hashes))
        # A file listed without a hash is never taken to be unchanged.
        revision = digest_of([hashes[path] or unique_name() for path in paths], 32)
        return Snapshot(f"modelscope:{repo}", revision, partial(download, paths))

    card = None
    if folders.CARD_FILE in hashes:
        with TemporaryDirectory(prefix="rolleval-") as scratch:
            card = download_file(folders.CARD_FILE, Path(scratch)).path.read_text("utf-8", "replace")
    found = folders.files_by_subset(benchmark, split, repo, list(hashes), card)
    if not found:
        with explain_hub_errors("modelscope", benchmark, repo):
            raise LookupError("neither its card's configs nor its file names give any subset")
    return {subset: partial(snapshot, subset, files) for subset, files in found.items()}
