"""What only the stores of earlier releases need. Nothing here is written into a new store."""

import json
import re
from collections.abc import Callable, Iterable, Set
from contextlib import suppress
from dataclasses import dataclass
from math import exp, fsum
from typing import TYPE_CHECKING, Any

import orjson

from rolleval.config import RunConfig
from rolleval.errors import DamagedFileError, MissingFileError
from rolleval.results import PartResult, Record
from rolleval.secrets import hidden_url, revealed_url
from rolleval.store import runs
from rolleval.store.answers import EpochRecord, Partition, are_logprobs, current_epoch, record_epoch, spellings_of
from rolleval.store.batches import Order
from rolleval.store.files import Store
from rolleval.store.manifest import Manifest, ModelRecord, digest_of, run_digest

if TYPE_CHECKING:
    import pyarrow as pa

_SPARE_TOKENS = 1024
_SHIFT_FILE = "moving.json"
_NAMES_A_MODEL = re.compile(
    r"runs/[^/]+/(manifest|attempts/[^/]+|scores/[^/]+/marking)\.json|claims/.+|leaderboards/[^/]+/leaderboard\.json"
)


def part_receipts(store: Store, run_id: str) -> list[PartResult]:
    """Return the receipts that job parts once left at their start and their end, oldest first."""
    folder = f"runs/{run_id}/parts"
    receipts = (store.get_record(f"{folder}/{name}", PartResult) for name in store.list(folder))
    return [receipt for receipt in receipts if receipt]


def stated_config(manifest: Manifest) -> dict[str, Any]:
    """Return a run's config as it would be stated today. `--completions` once had only the bare prompt."""
    return {"bare_prompt": manifest.kind == "completion", **manifest.config}


def with_method(samples: "pa.Table", method: str) -> "pa.Table":
    """Fill in the method, which samples once did not name."""
    position = samples.column_names.index("method")
    return samples.set_column(position, "method", samples["method"].fill_null(method))


def with_rewording(samples: "pa.Table") -> "pa.Table":
    """Fill in the rewording. Before samples named it, each was asked under its row's own prompt."""
    if "rewording" not in samples.column_names:
        return samples
    position = samples.column_names.index("rewording")
    return samples.set_column(position, "rewording", samples["rewording"].fill_null(0))


def is_released_lease(content: bytes) -> bool:
    """Tell whether nobody holds a lease's file. A holder once marked its file at the end, rather than delete it."""
    return bool(orjson.loads(content).get("is_released"))


def is_miscounted(logprobs: str | None, sent: str | None) -> bool:
    """Tell whether a stored answer lacks something that its score needs, so that its row must be asked again.

    Only answers without a version can. They hold just the spellings that are one token, have values above 0 cut off
    at 0, and lack the sampled token if the endpoint gave that apart from its list.
    """
    stored = orjson.loads(logprobs or "{}")
    tokens = stored.get("tokens")
    if not tokens or "version" in stored:
        return False
    if not are_logprobs(tokens.values()):
        return True
    request = orjson.loads(sent or "{}")
    if "logprob_token_ids" in request:
        letters = {token.strip().upper() for token in tokens if not token.startswith("token_id:")}
        return any(spelling not in tokens for letter in letters for spelling in spellings_of(letter))
    # A list that is short of a token matters only if that token could be likelier than all those on it.
    wanted = request.get("top_logprobs") or request.get("logprobs") or 0
    unlisted = 1 - fsum(map(exp, tokens.values()))
    return len(tokens) < wanted and unlisted > exp(max(tokens.values()))


def may_have_had_short_rope(max_tokens: int, short_context: int | None) -> bool:
    """Tell whether 7d3c612 may have run a LongRoPE model with its short factors, where today's are the long ones.

    It gave vLLM a context of the longest prompt, `max_tokens` and some spare tokens.
    """
    return max_tokens + _SPARE_TOKENS < (short_context or 0)


def roll_claim(store: Store, draft: Manifest) -> Manifest | None:
    """Find a roll's or a pick's run that was claimed without its step, as that of a single folder once was."""
    if draft.model.step is None:
        return None
    claimed = runs.latest_claim(store, run_digest(draft, without={"step"}))[1]
    return claimed if claimed and claimed.model.step in (None, draft.model.step) else None


def parts_claim(store: Store, draft: Manifest, asked_for: RunConfig) -> Manifest | None:
    """Find the run that job parts or an import claimed under the digest of 7d3c612 and 2a24f3a.

    That digest leaves out the cutoff and more, so the caller must check that the run is the same.
    """
    hidden = {name: draft.config[name] for name in ("api_url", "judge_api_url")}
    whole = {name: url and revealed_url(url) for name, url in hidden.items()}
    for urls in (hidden, whole):
        claimed = runs.latest_claim(store, _parts_digest(draft, asked_for, **urls))[1]
        if claimed:
            return claimed
    return None


def _parts_digest(draft: Manifest, asked_for: RunConfig, api_url: str | None, judge_api_url: str | None) -> str:
    weights = draft.model.weights
    of_model = {"model", "model_id", "backend", "dtype", "server_args", "trust_remote_code", "fresh"}
    of_judge = {name: draft.config[name] for name in ("judge_model", "judge_scale", "judge_max_tokens")}
    facts = [
        asked_for.model_dump(include=of_model) | {"api_url": api_url},
        weights.revision if weights and weights.in_folder else None,
        draft.kind,
        draft.settings.as_request(),
        [[b.name, b.split, [[s.name, s.revision, s.selected] for s in b.subsets]] for b in draft.benchmarks],
        [b.shots and b.shots.revision for b in draft.benchmarks],
        draft.model_dump(
            mode="json", include={"sampling", "protocol", "prompting"}, exclude={"prompting": {"all_prompts"}}
        ),
        of_judge | {"judge_api_url": judge_api_url},
        draft.marking.judge and draft.marking.judge.prompt,
        *filter(None, [asked_for.judge_extra_body, asked_for.deterministic]),
    ]
    if weights and weights.adapter:
        facts.append(weights.adapter.revision)
    return digest_of(facts, 32)


def former_record(model: ModelRecord, pipeline_stages: str | None) -> ModelRecord:
    """Return a model as 7d3c612 knew it, with any key in its URL, and with `-pp` as an option that changes answers."""
    identity = dict(model.identity)
    if identity.get("base_url"):
        identity["base_url"] = revealed_url(identity["base_url"])
    if identity["kind"] == "local" and pipeline_stages:
        identity["server_options"] = {**identity["server_options"], "pp": pipeline_stages}
    return _with_identity(model, identity)


def present_record(model: ModelRecord, api_keys: Iterable[str]) -> ModelRecord:
    """Undo `former_record`."""
    identity = dict(model.identity)
    if identity.get("base_url"):
        identity["base_url"] = hidden_url(identity["base_url"], api_keys)
    if identity["kind"] == "local":
        identity["server_options"] = {name: value for name, value in identity["server_options"].items() if name != "pp"}
    return _with_identity(model, identity)


def _with_identity(model: ModelRecord, identity: dict[str, Any]) -> ModelRecord:
    if identity == model.identity:
        return model
    label = model.folder.rpartition("-")[0]
    return model.model_copy(update={"identity": identity, "folder": f"{label}-{digest_of(identity)}"})


def hide_url_of_stated_model(store: Store, manifest: Manifest, api_keys: Iterable[str]) -> bool:
    """Take a key out of the URL of a run with `--model-id`, whose answers stay where they are. Say if it had one."""
    url: str | None = manifest.config["api_url"]
    if manifest.model.identity["kind"] != "stated" or not url:
        return False
    hidden = hidden_url(url, api_keys)
    if hidden != url:
        runs.save_manifest(store, manifest.model_copy(update={"config": manifest.config | {"api_url": hidden}}))
    return bool(hidden != url)


def run_with_open_batch(store: Store, model: ModelRecord) -> str | None:
    """Return the id of a run that waits for a batch of this model, whose requests are named by their cache keys."""
    paths = store.sizes(f"batches/{model.folder}")
    for path in paths:
        if path.endswith(".order.json") and path.replace(".order.json", ".collected.json") not in paths:
            order = store.get_record(path, Order)
            if order:
                return order.run_id
    return None


class EpochShift(Record):
    by: int


@dataclass(frozen=True)
class Move:
    """The move of a model's answers from its former identity to its present one.

    The steps are `begin`, `copy_answers`, `rewrite_records` and `finish`. Each is safe to repeat, and the last alone
    deletes answers. So a killed move is made again, and two processes may make it at once without a lease.
    """

    store: Store
    former: ModelRecord
    present: ModelRecord
    epoch_shift: int
    """Both identities may have answers. Adding this to the former's epochs makes the current ones of both the same."""

    @classmethod
    def begin(cls, store: Store, former: ModelRecord, present: ModelRecord) -> "Move":
        former_epoch = current_epoch(store, former.folder)
        shift = EpochShift(by=0)
        if _epoch_paths(store, present):
            shift = EpochShift(by=current_epoch(store, present.folder) - former_epoch)
        # The first shift is kept, since the move itself and any later --fresh change the present epoch.
        path = f"answers/{former.folder}/{_SHIFT_FILE}"
        store.put(path, shift.model_dump_json().encode(), only_if_absent=True)
        shift = store.get_record(path, EpochShift) or shift
        if _epoch_paths(store, former):
            record_epoch(store, present, former_epoch + shift.by)
        return cls(store, former, present, shift.by)

    def copy_answers(
        self, source: Partition, target: Partition, new_keys: Callable[[Set[str]], dict[str, str]]
    ) -> list[str]:
        """Copy a partition's answers under the keys that `new_keys` gives for theirs, and return the files to delete.

        A copy keeps its answer's id, so one that is made twice is still one answer, and is billed once.
        Answers without a new key stay in the former folder.
        """
        # Commands that only read a result start faster without PyArrow.
        import pyarrow as pa
        import pyarrow.compute as pc

        from rolleval.store import parquet

        names = (name for name in self.store.list(source.folder) if name.startswith(f"{source.variant}-"))
        paths = [f"{source.folder}/{name}" for name in names]
        stored: set[str] = set()
        # A file vanishes only once another process has copied all of them. A damaged one is left to `verify`.
        for path in paths:
            with suppress(MissingFileError, DamagedFileError):
                stored.update(parquet.read_file(self.store, path, ["key"])["key"].to_pylist())
        keys = new_keys(stored)
        copied = []
        for path in paths:
            with suppress(MissingFileError, DamagedFileError):
                table = parquet.read_file(self.store, path)
                renamed = pa.array([keys.get(key) for key in table["key"].to_pylist()], pa.string())
                if renamed.null_count == len(table):
                    continue
                epochs = pc.add(table["epoch"], pa.scalar(self.epoch_shift, pa.int32()))
                moved = table.replace_schema_metadata(None)
                for name, column in (("key", renamed), ("epoch", epochs)):
                    moved = moved.set_column(moved.schema.get_field_index(name), moved.schema.field(name), column)
                self.store.put(target.new_file_path(), parquet.encode(moved.filter(renamed.is_valid())))
                if renamed.null_count:
                    self.store.put(source.new_file_path(), parquet.encode(table.filter(renamed.is_null())))
                copied.append(path)
        return copied

    def rewrite_records(self) -> None:
        """Point manifests, claims and leaderboards at the present identity, and take the URL's key out of them."""
        paths = [path for top in ("claims", "leaderboards", "runs") for path in self.store.sizes(top)]
        url = self.former.identity.get("base_url")
        marks = [self.former.folder, *filter(None, [url])]
        for path in paths:
            is_page = bool(url) and path.endswith(".html")
            if not (is_page or _NAMES_A_MODEL.fullmatch(path)):
                continue
            content = self.store.get(path) or b""
            if not any(mark.encode() in content for mark in marks):
                continue
            if url and is_page:
                self.store.put(path, content.replace(url.encode(), self.present.identity["base_url"].encode()))
            else:
                # A damaged record is left to `verify`.
                with suppress(ValueError):
                    self._rewrite_record(path, content)

    def _rewrite_record(self, path: str, content: bytes) -> None:
        rewritten = json.dumps(self._moved(json.loads(content)), ensure_ascii=False).encode()
        if path.startswith("claims/"):
            # A roll's or a pick's claim is named after a digest that covers the identity.
            before = Manifest.model_validate_json(content)
            after = Manifest.model_validate_json(rewritten)
            is_of_a_roll = path.split("/")[1] in (run_digest(before), run_digest(before, without={"step"}))
            if is_of_a_roll and run_digest(after) != run_digest(before):
                runs.claim(self.store, run_digest(after), 0, after)
                self.store.delete_with_folders([path])
                return
        self.store.put(path, rewritten)

    def _moved(self, value: Any) -> Any:
        """Return a JSON value with the present identity, folder, URL and epoch wherever it has the former's."""
        if value == self.former.identity:
            return self.present.identity
        if value == self.former.folder:
            return self.present.folder
        if value and value == self.former.identity.get("base_url"):
            return self.present.identity["base_url"]
        if isinstance(value, list):
            return [self._moved(inner) for inner in value]
        if not isinstance(value, dict):
            return value
        moved = {name: self._moved(inner) for name, inner in value.items()}
        model = value.get("model")
        folder = model.get("folder") if isinstance(model, dict) else value.get("model_folder")
        if folder == self.former.folder:
            moved["epoch"] += self.epoch_shift
        return moved

    def finish(self, copied: list[str]) -> None:
        """Delete the copied files, and the former folder unless it holds answers that no run has claimed."""
        self.store.delete_with_folders([*copied, *self.store.sizes(f"batches/{self.former.folder}")])
        folder = f"answers/{self.former.folder}"
        rest = list(self.store.sizes(folder))
        if any(path.endswith(".parquet") for path in rest):
            for epoch, path in _epoch_paths(self.store, self.former).items():
                self.store.put_record(path, EpochRecord(epoch=epoch, identity=self.present.identity))
        else:
            self.store.delete_with_folders([*rest, f"{folder}/.write-check"])


def _epoch_paths(store: Store, model: ModelRecord) -> dict[int, str]:
    folder = f"answers/{model.folder}"
    matches = (re.fullmatch(r"epoch-(\d+)\.json", name) for name in store.list(folder))
    return {int(match[1]): f"{folder}/{match[0]}" for match in matches if match}
