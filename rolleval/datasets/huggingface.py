"""Fetch rows from Hugging Face, where each subset is a repository that is pinned by its commit."""

import logging
import re
import threading
from collections.abc import Callable
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any, TypeVar

from huggingface_hub import HfApi, get_session
from huggingface_hub.errors import GatedRepoError, HfHubHTTPError, RepositoryNotFoundError

from rolleval.datasets import folders
from rolleval.datasets.benchmark import Benchmark
from rolleval.datasets.file_formats import LocalFile
from rolleval.datasets.hub_faults import NotOnHubError, call_with_retries, explain_hub_errors, is_passing_status
from rolleval.datasets.pinning import Offer, Snapshot
from rolleval.errors import InputError
from rolleval.text import excerpt

log = logging.getLogger(__name__)

T = TypeVar("T")

_TIMEOUT_SECONDS = 20
_LOCATION = re.compile(r"hf://(?:datasets/)?([\w.-]+/[\w.-]+)(?:@([\w.-]+))?(/.*)?")


def offer(benchmark: Benchmark, split: str) -> Offer:
    listed = _list_repos(benchmark)
    repos = benchmark.layout.huggingface_repos(listed)
    snapshot = _snapshot_if_there if listed is None else _snapshot
    return {subset: partial(snapshot, benchmark, split, subset, repo) for subset, repo in repos.items()}


def offer_of_repo(benchmark: Benchmark, split: str, location: str) -> Offer:
    """Offer the rows at `hf://OWNER/SET[@REVISION][/PATH]`, where the path is a folder, a file or a glob."""
    repo, revision, inside = _parts_of(location)
    with explain_hub_errors("huggingface", benchmark, repo):
        commit, paths, card = _contents(repo, revision)
    chosen = _paths_inside(paths, inside)
    found = folders.files_by_subset(benchmark, split, repo, chosen, None if inside else card)
    if not found:
        data = excerpt(", ".join(path for path in paths if folders.may_hold_rows(PurePosixPath(path))), 300)
        raise InputError(f"{location} holds no rows of {benchmark.name}. The repository has: {data or 'no data file'}")
    return {
        subset: partial(
            _snapshot_of, benchmark, repo, commit, folders.files_to_read(benchmark, subset, repo, files, paths), inside
        )
        for subset, files in found.items()
    }


def snapshot_of_shots(benchmark: Benchmark, location: str) -> Snapshot | None:
    """Find the shots of a user's set, anywhere in its repository."""
    repo, revision, inside = _parts_of(location)
    with explain_hub_errors("huggingface", benchmark, repo):
        commit, paths, _ = _contents(repo, revision)
    files, has_subjects = folders.files_of_shots(repo, _paths_inside(paths, inside), paths, may_be_shared=True)
    if not files:
        return None
    return replace(_snapshot_of(benchmark, repo, commit, files, inside), has_subject_files=has_subjects)


def _parts_of(location: str) -> tuple[str, str | None, str]:
    """Return a location's repository, its revision, and the path inside it."""
    match = _LOCATION.fullmatch(location)
    if not match:
        raise InputError(
            f"--data takes hf://OWNER/SET, perhaps with @REVISION and /PATH, and not {excerpt(location, 80)}"
        )
    return match[1], match[2], (match[3] or "").strip("/")


def _paths_inside(paths: list[str], inside: str) -> list[str]:
    return [path for path in paths if not inside or fnmatchcase(path, inside) or path.startswith(f"{inside}/")]


def _list_repos(benchmark: Benchmark) -> list[str] | None:
    if not benchmark.layout.huggingface_owner:
        return None
    what = f"the subsets of {benchmark.name}"
    owner = benchmark.layout.huggingface_owner
    with explain_hub_errors("huggingface", benchmark, what):
        api = HfApi()
        # The listing has no deadline and retries a lost connection at length, so a quick request first finds out
        # whether the hub is blocked.
        call_with_retries("huggingface", what, lambda: get_session().head(api.endpoint, timeout=_TIMEOUT_SECONDS))
        try:
            repos = _ask(what, lambda: [dataset.id for dataset in api.list_datasets(author=owner)])
        except HfHubHTTPError as error:
            if error.response.status_code not in (403, 404, 405, 501):
                raise
            repos = []
    if not benchmark.layout.huggingface_repos(repos):
        log.warning("The hub does not list the subsets of %s, so only the known releases are used.", benchmark.name)
        return None
    return repos


def _snapshot_if_there(benchmark: Benchmark, split: str, subset: str, repo: str) -> Snapshot:
    try:
        return _snapshot(benchmark, split, subset, repo)
    except InputError as error:
        # Without a token, the hub answers alike for a repository that is private and for one that does not exist.
        if isinstance(error.__cause__, RepositoryNotFoundError) and not isinstance(error.__cause__, GatedRepoError):
            raise NotOnHubError(str(error)) from error.__cause__
        raise


def _snapshot(benchmark: Benchmark, split: str, subset: str, repo: str) -> Snapshot:
    with explain_hub_errors("huggingface", benchmark, repo):
        commit, paths, card = _contents(repo, None)
        files = folders.files_by_subset(benchmark, split, repo, paths, card).get(subset)
        if not files:
            raise LookupError(f"the repository has no files of the split {split}")
        return _snapshot_of(benchmark, repo, commit, folders.files_to_read(benchmark, subset, repo, files, paths))


def _contents(repo: str, revision: str | None) -> tuple[str, list[str], str | None]:
    """Return a repository's commit, its files and its card."""
    info = _ask(repo, lambda: HfApi().dataset_info(repo, revision=revision, timeout=_TIMEOUT_SECONDS))
    if not info.sha:
        raise LookupError("the hub names no commit")
    card = f"---\n{info.card_data.to_yaml()}\n---" if info.card_data else None
    return info.sha, [file.rfilename for file in info.siblings or []], card


def _snapshot_of(benchmark: Benchmark, repo: str, commit: str, files: list[str], inside: str = "") -> Snapshot:
    def download(scratch: Path) -> list[LocalFile]:
        get = partial(HfApi().hf_hub_download, repo, repo_type="dataset", revision=commit, cache_dir=scratch)
        with explain_hub_errors("huggingface", benchmark, repo):
            return [LocalFile(Path(_ask(repo, partial(get, file))), f"{repo}/{file}") for file in files]

    origin = f"huggingface:{repo}/{inside}" if inside else f"huggingface:{repo}"
    return Snapshot(origin, commit, download)


def _ask(what: str, request: Callable[[], T]) -> T:
    """Make a request under rolleval's retries, in place of the client's, which differ from one call to the next."""
    thread = threading.get_ident()

    def raise_past_the_client(response: Any) -> None:
        # The client catches only its own errors, so this one of its HTTP library ends the call at once.
        if threading.get_ident() == thread and is_passing_status(response.status_code):
            response.raise_for_status()

    def attempt() -> T:
        hooks = get_session().event_hooks["response"]
        hooks.append(raise_past_the_client)
        try:
            return request()
        finally:
            hooks.remove(raise_past_the_client)

    return call_with_retries("huggingface", what, attempt)
