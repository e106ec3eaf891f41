"""What is checked and said before a model is asked or its stored answers are reused, while nothing is paid for."""

import logging
import re
from contextlib import suppress
from urllib.parse import urlsplit

import orjson

from rolleval import providers
from rolleval.control import Control
from rolleval.errors import InputError, StoreError
from rolleval.models.local.server import local_server
from rolleval.models.model import Model
from rolleval.models.next_tokens import LetterMass
from rolleval.pipeline.answering.plan import Plan
from rolleval.secrets import hidden_url
from rolleval.store.answer_files import key_array
from rolleval.store.answers import namesakes
from rolleval.store.files import Store

log = logging.getLogger(__name__)

_LOOPBACK = re.compile(r"(.+\.)?localhost(\.localdomain)?|127(\.\d+){1,3}|0\.0\.0\.0|::1?")


def check_before_asking(store: Store, model: Model) -> None:
    """Prove that answers can be stored, and warn of those that are about to be paid for a second time."""
    if not (model.api_url or model.is_local):
        remedy = " To ask one of your own, rescore with --judge-model." if model.role == "judge" else ""
        raise InputError(f"some answers of {model.record.name} are missing, and it has no endpoint here.{remedy}")
    path = f"answers/{model.record.folder}/.write-check"
    store.put(path, b"")
    with suppress(StoreError):
        store.delete([path])
    notice = spelling_notice(store, model)
    if notice:
        log.warning("%s", notice)


def spelling_notice(store: Store, model: Model) -> str | None:
    """Say so if the store has this model's answers under another spelling of its endpoint."""
    url = model.record.identity.get("base_url")
    if not url:
        return None
    for identity in namesakes(store, model.record):
        known = identity.get("base_url")
        if known and _plain_spelling(known) == _plain_spelling(url):
            return (
                f"The store has answers of {model.record.name} from {hidden_url(known)}, which looks like the same "
                f"endpoint. They are not reused, so rows may be paid for again. To reuse them, give that spelling as "
                f"{model.flag('api_url')}."
            )
    return None


def _plain_spelling(url: str) -> tuple[str, int | None, str]:
    parts = urlsplit(url)
    host = (parts.hostname or "").rstrip(".")
    host = providers.FORMER_HOSTS.get(host, host)
    return "localhost" if _LOOPBACK.fullmatch(host) else host, parts.port, parts.path.removesuffix("/v1")


def check_letters(plan: Plan, *, is_finished: bool) -> None:
    """Judge the plan's stored answers. `is_finished` says that no more will be asked, so that even a few decide."""
    prompts = plan.prompts
    if prompts.model.settings.method != "letters" or not (is_finished or plan.reused.total()):
        return
    mass = LetterMass()
    for partition, shards in prompts.by_partition(plan.shards).items():
        index = prompts.index(partition)
        for shard in shards:
            rows = {prompt.key: prompt.row for prompt in prompts.load(shard)}
            for key, answer in index.load(key_array(rows)).items():
                if answer.logprobs:
                    mass.add(rows[key].letters, orjson.loads(answer.logprobs)["tokens"], answer.reply)
            if mass.is_enough:
                return
    if mass.is_too_little(is_finished=is_finished):
        raise InputError(mass.refusal(prompts.model))


def check_stored_weights(plan: Plan, control: Control) -> None:
    """Load a model once whose answers are all stored, if nothing says that it has passed the checks at its start."""
    model = plan.prompts.model
    # The driver of a cluster may have neither the weights nor a GPU.
    if plan.jobs or not plan.reused.total() or model.ray not in (None, "local") or not _is_unchecked(plan):
        return
    log.info("The stored answers of %s are reused once its weights have been seen to load.", model.record.name)
    control.progress.phase = "loading"
    with local_server(model, control.stop):
        if control.stop.reason:
            control.stop.cancel(control.stop.reason)
        else:
            plan.prompts.run.store.put(_mark(plan), b"")


def note_loaded_weights(plan: Plan, control: Control) -> None:
    """Record that a model which has just given replies, and so has passed those checks, need not be loaded again."""
    if control.progress.by_role[plan.prompts.model.role].replies and _is_unchecked(plan):
        plan.prompts.run.store.put(_mark(plan), b"")


def _is_unchecked(plan: Plan) -> bool:
    is_known_by_weights = plan.prompts.model.record.identity["kind"] == "local"
    return is_known_by_weights and plan.prompts.run.store.get(_mark(plan)) is None


def _mark(plan: Plan) -> str:
    return f"answers/{plan.prompts.model.record.folder}/weights-loaded"
