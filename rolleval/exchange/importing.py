"""`rolleval import`: store replies that were got elsewhere, each under the very prompt and settings that it had."""

import hashlib
import json
import shlex
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import orjson

from rolleval.config import BUILT_IN_PROTOCOLS, RunConfig, flag_of, validated
from rolleval.control import Stop
from rolleval.datasets.benchmark import Message
from rolleval.datasets.protocols import protocol_named
from rolleval.errors import InputError
from rolleval.exchange.reply_files import Author, Reply, conversation_in, lines_of, other_models, reply_files
from rolleval.exchange.request_files import RequestId, draft_for_files, for_reasoning_model
from rolleval.models.dialect import Dialect, PromptNeeds
from rolleval.models.model import CacheKeys, Model, Prompt, as_one_text
from rolleval.models.responses import Cause, Completion, Fault, reinterpret_without_quotes
from rolleval.models.retries import AnswerMaker, CircuitBreaker, Workload, final_outcome
from rolleval.pipeline.prepare import record_run, shared_run
from rolleval.results import ImportSummary, Skipped
from rolleval.runs.prompts import Prompts, shards_of
from rolleval.runs.run import Run
from rolleval.store.answer_files import AnswerSpool, key_array, write_answers
from rolleval.store.answers import Answer, Partition, State, record_epoch, reply_limit_in, without_cost
from rolleval.text import counted, excerpt

_SETTINGS = ("temperature", "max_tokens", "extra_body")
_NO_ROW = "their prompts are not among this run's"
_NOT_THE_ROWS_FAULT = "their requests were refused, and the rows do not seem to be at fault"
_REFUSAL_ADVICE = (
    "Mend the requests and send them again. If a setting was refused, see --max-tokens, and --reasoning-model of "
    "`rolleval prompts`. If this is a batch's error file, import it together with the batch's output."
)

_OF_ERRORS = 1
_OF_REPLIES = 2


class _Wanted(NamedTuple):
    partition: Partition
    key: str
    repeat: int
    prompt_bytes: int


class _Taken(NamedTuple):
    """Where the reply that was taken for a prompt stands."""

    path: Path
    text_hash: int


class _Error(NamedTuple):
    """A line that has no reply for its prompt, but a refusal or a failure."""

    reply: Reply
    path: Path
    place: str


def import_replies(config: RunConfig, locations: Sequence[str]) -> tuple[Run, ImportSummary]:
    """Store the files' replies, and return the run that they belong to.

    The same command goes on with the same run, unless it has `--fresh`. Nothing is stored until every file is read.
    """
    files = reply_files(locations)
    first_replies = _first_replies(files, config)
    others = other_models([author for author in first_replies if author], config.model, config.model_id)
    ours = [found for author, found in first_replies.items() if author not in others]
    adopted = _settings_to_adopt(*ours[0], config) if ours else {}
    config = config.model_copy(update={"part": None, **adopted})
    importer = _Importer(draft_for_files(config), config, others)
    if adopted:
        importer.note(f"Taken from the files: {_as_flags(adopted)}.")
    for path in files:
        importer.read(path)
    return importer.finish()


def _first_replies(files: Sequence[Path], config: RunConfig) -> dict[Author | None, tuple[Path, Reply]]:
    """Read the files through, and return each model's first reply with its file."""
    found: dict[Author | None, tuple[Path, Reply]] = {}
    for path in files:
        for line in lines_of(path, config.encoding):
            for reply in line.replies:
                found.setdefault(reply.author, (path, reply))
    if not found:
        raise InputError(f"{files[0]} is empty")
    return found


def _settings_to_adopt(path: Path, reply: Reply, config: RunConfig) -> dict[str, Any]:
    """Return the settings that a reply was asked with, where the user has stated none and the default differs."""
    if not config.completions:
        reply = _without_template(reply, config.system_prompt)
    adopted = {
        name: value
        for name, value in (reply.usual_settings | (reply.settings or {})).items()
        if name not in config.model_fields_set and value != getattr(config, name)
    }
    labels = {name: f"{path}: its {name}" for name in adopted}
    checked = validated(RunConfig, {"model": "any", "datasets": "any", **adopted}, labels)
    return {name: getattr(checked, name) for name in adopted}


def _without_template(reply: Reply, system_prompt: str | None) -> Reply:
    """Give a reply whose prompt is inside a chat template the request that a chat API would have got."""
    conversation = conversation_in(reply.prompt) if isinstance(reply.prompt, str) else None
    if not conversation:
        return reply
    messages = conversation.messages(system_prompt, has_only_default_system_text=reply.lacks_system_prompt)
    settings = reply.settings
    if settings and conversation.forbids_thinking:
        extra_body = settings["extra_body"] | {"chat_template_kwargs": {"enable_thinking": False}}
        settings = settings | {"extra_body": extra_body}
    return reply._replace(prompt=messages, settings=settings)


class _Importer:
    """Matches replies with a run's prompts as it reads them. `finish` stores what has matched."""

    def __init__(self, draft: Run, config: RunConfig, others: set[Author]) -> None:
        self._draft = draft
        self._config = config
        self._other_models = others
        self._model = draft.model
        self._usual_settings = Dialect(self._model.settings, self._model.kind, streams=False).settings_for(
            PromptNeeds(0)
        )
        self._maker = AnswerMaker(self._model, "imported")
        """A reply was paid for elsewhere, so it is on no run's bill."""
        self._epochs = {self._variant_in(epoch): epoch for epoch in range(self._model.epoch + 2)}
        """The epoch in which `prompts` wrote a request, by the variant in its id."""
        self._by_key: dict[str, _Wanted] = {}
        self._rows_by_key: Counter[str] = Counter()
        self._keys_by_prompt: dict[bytes, dict[int, str]] = defaultdict(dict)
        self._keys_by_epoch: dict[int, dict[str, str]] = {}
        self._stored: set[str] = set()
        self._seen: set[int] = set()
        self._times: Counter[bytes] = Counter()
        self._taken: dict[str, _Taken] = {}
        self._new_replies = AnswerSpool()
        self._rejected_earlier: set[str] = set()
        self._errors: dict[str, _Error] = {}
        self._known = 0
        self._skipped: dict[str, Skipped] = {}
        self._strays: Counter[bytes | str] = Counter()
        """The prompts, or the cache keys, of the replies that belong to no row."""
        self._stray_system_prompt: str | None = None
        self._notes: dict[str, None] = {}
        self._look_up()

    def note(self, sentence: str) -> None:
        self._notes[sentence] = None

    def read(self, path: Path) -> None:
        for line in lines_of(path, self._config.encoding):
            if not line.replies:
                self._skip("they cannot be read", line.place)
            for reply in line.replies:
                if not self._is_duplicate(reply):
                    self._take(reply, path, line.place)

    def finish(self) -> tuple[Run, ImportSummary]:
        """Store the answers and record their run. Files of which nothing can be used leave nothing behind."""
        if _NO_ROW in self._skipped:
            self._skipped[_NO_ROW] = self._skipped[_NO_ROW].model_copy(update=self._what_would_match())
        refusals = self._judged_refusals()
        if not (self._taken or any(answer.outcome == "rejected" for answer in refusals)):
            sentences = (skipped.sentence for skipped in self._skipped.values())
            raise InputError(" ".join(["no reply was imported.", *sentences]))
        self._note_differing_replies()
        # The epoch is opened first, so that the runs of earlier ones are no longer joined.
        record_epoch(self._draft.store, self._model.record, self._model.epoch)
        run = shared_run(self._draft, self._config.model_copy(update={"fresh": False}), rejoins_complete=True)
        record_run(run)
        for partition, keys in self._by_partition(self._new_replies).items():
            write_answers(run.store, partition, (self._new_replies[key] for key in keys))
        added = len(self._new_replies) + self._store_refusals(run, refusals)
        if self._config.fresh and len(self._new_replies) + len(refusals) < len(self._by_key):
            self.note("To add the other replies to these, leave --fresh out of `prompts` and `import` from here on.")
        skipped = list(self._skipped.values())
        return run, ImportSummary(added=added, known=self._known, skipped=skipped, notes=list(self._notes))

    def _look_up(self) -> None:
        prompts = Prompts(self._draft)
        for partition, shards in prompts.by_partition(shards_of(self._draft.manifest)).items():
            index = prompts.index(partition)
            for loaded in filter(None, map(prompts.load, shards)):
                for prompt, state in zip(loaded, index.states(key_array(p.key for p in loaded)), strict=True):
                    self._by_key.setdefault(prompt.key, _Wanted(partition, prompt.key, prompt.repeat, prompt.size))
                    self._rows_by_key[prompt.key] += 1
                    self._index_prompt(prompt)
                    if state == State.REPLIED:
                        self._stored.add(prompt.key)
                    elif state == State.REJECTED_EARLIER:
                        self._rejected_earlier.add(prompt.key)

    def _index_prompt(self, prompt: Prompt) -> None:
        self._keys_by_prompt[_digest(_sent(prompt, self._model.kind))][prompt.repeat] = prompt.key
        # A prompt that is taken out of a chat template has lost the white space around its messages.
        trimmed = [{"role": message["role"], "content": message["content"].strip()} for message in prompt.messages]
        if self._model.kind == "chat" and trimmed != prompt.messages:
            self._keys_by_prompt[_digest(trimmed)].setdefault(prompt.repeat, prompt.key)

    def _variant_in(self, epoch: int) -> str:
        return CacheKeys(replace(self._model, epoch=epoch)).partition("", "").variant

    def _is_duplicate(self, reply: Reply) -> bool:
        """Tell whether this very reply has been read before, under another filter or in a copy of its file."""
        if reply.identity is None:
            return False
        is_of_other_model = reply.author in self._other_models
        identity = hash((reply.identity, is_of_other_model, _digest(reply.prompt or ""), _text_hash(reply)))
        is_duplicate = identity in self._seen
        self._seen.add(identity)
        return is_duplicate

    def _take(self, reply: Reply, path: Path, place: str) -> None:
        if self._model.kind == "chat":
            reply = _without_template(reply, self._draft.manifest.prompting.system_prompt)
        objection = self._objection(reply)
        if objection:
            self._skip(objection, place)
            return
        wanted = self._match(reply)
        if not wanted:
            self._skip(_NO_ROW, place)
            return
        if final_outcome(reply.outcome)[0] == "reply":
            self._take_reply(wanted, reply, path, place)
        elif wanted.key in self._stored:
            self._known += 1
        else:
            self._errors[wanted.key] = _Error(reply, path, place)

    def _take_reply(self, wanted: _Wanted, reply: Reply, path: Path, place: str) -> None:
        earlier = self._taken.get(wanted.key)
        taken = _Taken(path, _text_hash(reply))
        # A batch's id vouches for its model. A harness's files may be of other weights under the same name.
        needs_one_reply = reply.prompt is not None and self._rows_by_key[wanted.key] == 1
        if earlier and needs_one_reply and earlier.path != path and earlier.text_hash != taken.text_hash:
            raise InputError(
                f"{place} and {earlier.path} have different replies to one prompt, so they are of different runs. "
                "Name only one run's files, or give --repeats to count them all."
            )
        self._taken.setdefault(wanted.key, taken)
        if earlier or wanted.key in self._stored:
            self._known += 1
        else:
            self._new_replies.add([self._answer(wanted, reply, path)])

    def _objection(self, reply: Reply) -> str | None:
        """Say why a reply cannot stand for an answer of this model under these settings, if it cannot."""
        if reply.custom_id is not None:
            return self._objection_to_id(RequestId.parse(reply.custom_id))
        if reply.author and reply.author in self._other_models:
            reason = f"they are those of the model {excerpt(reply.author.name, 80)}"
            return f"{reason}. If it is the same, import them alone, with a --model-id"
        ours = self._model.settings.model_dump(include=set(_SETTINGS))
        if reply.settings is None:
            self.note(f"Some files do not say their settings, which are taken to be {_as_flags(ours)}.")
        else:
            differing = {name: value for name, value in reply.settings.items() if value != ours[name]}
            if differing:
                return f"they were asked with other settings: {_as_flags(differing)}"
        if isinstance(reply.outcome, Completion) and (reply.outcome.completion_tokens or 0) > ours["max_tokens"]:
            is_its_limit = "max_tokens" in (reply.settings or {})
            return None if is_its_limit else f"they are longer than --max-tokens {ours['max_tokens']}"
        return None

    def _objection_to_id(self, request_id: RequestId | None) -> str | None:
        if not request_id:
            return "their custom_id is not from `rolleval prompts`, and a batch's output has no prompt to go by"
        epoch = self._epochs.get(request_id.variant)
        if epoch is None:
            return "they are for another model or other settings. Give the flags that `prompts` had"
        if epoch == self._model.epoch or self._config.fresh:
            return None
        if epoch > self._model.epoch:
            return "their requests were written with --fresh. Give that here too"
        return "their requests are from before the last --fresh. Import all the files that belong together with --fresh"

    def _match(self, reply: Reply) -> _Wanted | None:
        request_id = RequestId.parse(reply.custom_id or "")
        if request_id:
            key = self._present_key(request_id)
            if key not in self._by_key:
                self._strays[key] += 1
            return self._by_key.get(key)
        digest = _digest(reply.prompt or "")
        keys = self._keys_by_prompt.get(digest)
        if not keys:
            self._strays[digest] += 1
            if isinstance(reply.prompt, list) and reply.prompt[0]["role"] == "system":
                self._stray_system_prompt = reply.prompt[0]["content"]
            return None
        # Further replies to one prompt are its repeats. Beyond the last of those, they are answers that we have.
        self._times[digest] += 1
        return self._by_key[keys[min(self._times[digest], len(keys)) - 1]]

    def _present_key(self, request_id: RequestId) -> str:
        """Return a request's cache key in this run's epoch, which `--fresh` may have opened since it was written."""
        epoch = self._epochs[request_id.variant]
        if epoch == self._model.epoch:
            return request_id.key
        if epoch not in self._keys_by_epoch:
            keys = CacheKeys(replace(self._model, epoch=epoch))
            self._keys_by_epoch[epoch] = {
                keys.of(prompt.messages, prompt.repeat): prompt.key for prompt in _all_prompts(self._draft)
            }
        return self._keys_by_epoch[epoch].get(request_id.key, request_id.key)

    def _answer(self, wanted: _Wanted, reply: Reply, path: Path) -> Answer:
        sent = dict(self._usual_settings)
        outcome = reply.outcome
        request_id = RequestId.parse(reply.custom_id or "")
        if request_id and request_id.is_for_reasoning_model:
            sent = for_reasoning_model(sent)
        elif isinstance(outcome, Completion) and outcome.finish_reason == "length" and reply.prompt:
            # A reply that a lower limit has cut must give way to one that has room.
            limit = (reply.settings or {}).get("max_tokens") or outcome.completion_tokens or 1
            sent["max_tokens"] = min(sent["max_tokens"], limit)
        answer = self._maker.answer(wanted.key, wanted.repeat, 0, outcome, sent)
        return answer._replace(imported_from=f"{reply.source}: {path.name}")

    def _judged_refusals(self) -> list[Answer]:
        """Return the refusals of prompts that have no reply: as rejections, or as failures if they are doubted."""
        refusals = {}
        for prompt, error in self._unanswered_prompts():
            outcome = reinterpret_without_quotes(as_one_text(prompt.messages), error.reply.outcome)
            ending, words = final_outcome(outcome)
            if ending == "failed":
                self._skip("their requests failed", f"{error.place}: {excerpt(words or '', 200)}")
                continue
            fault = outcome if isinstance(outcome, Fault) else Fault(Cause.FILTERED, words or "")
            answer = self._answer(self._by_key[prompt.key], error.reply._replace(outcome=outcome), error.path)
            refusals[answer] = Refusal(fault, prompt.size, prompt.key in self._rejected_earlier)
        doubted = doubted_refusals(
            self._model,
            {answer.key: refusal for answer, refusal in refusals.items()},
            stored=len(self._stored.difference(self._taken)),
            replies=len(self._taken),
        )
        for answer in refusals:
            if answer.key in doubted:
                words = excerpt(answer.error or "", 200).rstrip(".")
                self._skip(_NOT_THE_ROWS_FAULT, f"{self._errors[answer.key].place}: {words}", _REFUSAL_ADVICE)
        return [answer._replace(outcome="failed") if answer.key in doubted else answer for answer in refusals]

    def _unanswered_prompts(self) -> Iterator[tuple[Prompt, _Error]]:
        """Yield the prompts for which the files have only an error. An error may quote its prompt, so it needs that."""
        errors = {key: error for key, error in self._errors.items() if key not in self._taken}
        if not errors:
            return
        for prompt in _all_prompts(self._draft):
            if prompt.key in errors:
                yield prompt, errors.pop(prompt.key)

    def _store_refusals(self, run: Run, refusals: list[Answer]) -> int:
        """Store the refusals that a run lacks, since each holds only for its own run. Return the new rejections."""
        by_key = {answer.key: answer for answer in refusals}
        added = 0
        for partition, keys in self._by_partition(by_key).items():
            states = Prompts(run).index(partition).states(key_array(keys))
            new = []
            for key, state in zip(keys, states, strict=True):
                answer = by_key[key]
                if state == (State.REJECTED if answer.outcome == "rejected" else State.FAILED):
                    self._known += 1
                else:
                    new.append(without_cost(answer)._replace(run_id=run.id))
            write_answers(run.store, partition, new)
            added += sum(answer.outcome == "rejected" for answer in new)
        return added

    def _note_differing_replies(self) -> None:
        """Say so if the score will rest on stored replies that are not those in the files."""
        differing = 0
        for partition, keys in self._by_partition(self._stored.intersection(self._taken)).items():
            stored = Prompts(self._draft).index(partition).load(key_array(keys))
            differing += sum(hash(answer.reply) != self._taken[key].text_hash for key, answer in stored.items())
        if differing:
            self.note(
                f"For {counted(differing, 'prompt')} the store has another reply than the files, and that one counts. "
                "To score the files' replies, give --fresh."
            )

    def _by_partition(self, keys: Iterable[str]) -> dict[Partition, list[str]]:
        grouped = defaultdict(list)
        for key in keys:
            grouped[self._by_key[key].partition].append(key)
        return grouped

    def _skip(self, reason: str, place: str, advice: str | None = None) -> None:
        earlier = self._skipped.get(reason) or Skipped(reason=reason, lines=0, first=place, advice=advice)
        self._skipped[reason] = earlier.model_copy(update={"lines": earlier.lines + 1})

    def _what_would_match(self) -> dict[str, str | None]:
        """Try the built-in protocols, and the other way of sending a prompt, on the replies that matched no row."""
        manifest = self._draft.manifest
        found: Counter[tuple[str, str]] = Counter()
        other_kind = "completion" if manifest.kind == "chat" else "chat"
        for name in BUILT_IN_PROTOCOLS:
            trial = replace(self._draft, manifest=manifest.model_copy(update={"protocol": protocol_named(name)}))
            untried = {kind: self._strays.copy() for kind in (manifest.kind, other_kind)}
            for prompt in _all_prompts(trial):
                for kind, strays in untried.items():
                    by_key = strays.pop(prompt.key, 0) if kind == manifest.kind else 0
                    found[name, kind] += strays.pop(_digest(_sent(prompt, kind)), 0) + by_key
        (name, kind), count = max(found.items(), key=lambda pair: pair[1])
        if not count and self._stray_system_prompt not in (None, manifest.prompting.system_prompt):
            return {
                "advice": f"Some have a system prompt, for --system-prompt: {excerpt(self._stray_system_prompt or '')}"
            }
        if not count:
            return {
                "advice": "No built-in protocol has them. They may be of other rows (see --limit and --subsets), have "
                "shots or a system prompt, or need a protocol file, such as that of ArxivRoll's authors."
            }
        way = {"chat": " without --completions", "completion": " with --completions --bare-prompt"}[kind]
        return {
            "protocol": name,
            "advice": f"--protocol {name}{way if kind == other_kind else ''} would match {count:,} of them.",
        }


def _all_prompts(run: Run) -> Iterator[Prompt]:
    prompts = Prompts(run)
    return (prompt for shard in shards_of(run.manifest) for prompt in prompts.load(shard))


def _sent(prompt: Prompt, kind: str) -> list[Message] | str:
    return prompt.messages if kind == "chat" else as_one_text(prompt.messages)


def _digest(prompt: list[Message] | str) -> bytes:
    return hashlib.sha256(orjson.dumps(prompt, option=orjson.OPT_SORT_KEYS)).digest()[:16]


def _text_hash(reply: Reply) -> int:
    return hash(reply.outcome.reply if isinstance(reply.outcome, Completion) else None)


def _as_flags(settings: dict[str, Any]) -> str:
    pairs = ((flag_of(name), json.dumps(value, ensure_ascii=False)) for name, value in settings.items())
    return shlex.join(word for pair in pairs for word in pair)


class Refusal(NamedTuple):
    fault: Fault
    prompt_bytes: int
    was_rejected_earlier: bool


def doubted_refusals(model: Model, refusals: Mapping[str, Refusal], *, stored: int, replies: int) -> set[str]:
    """Return the cache keys of the refusals that a run which asks directly would not count as wrong answers.

    `stored` is the number of the run's replies that the store had, and `replies` the number of those in the files.
    """
    if not stored and not replies:
        return set(refusals)
    breaker = CircuitBreaker(model, Workload(replies + len(refusals), stored, 0, 0), Stop())
    # A file's order means nothing, so any reply in it counts as having followed the refusals.
    for _ in range(replies):
        breaker.on_reply(0, _OF_REPLIES)
    doubted = set()
    for key, refusal in refusals.items():
        if _would_be_sent_again(model, refusal, have_others_passed=replies > 0):
            doubted.add(key)
            continue
        breaker.on_rejection(refusal.fault, refusal.prompt_bytes, was_rejected_earlier=True)
        if refusal.fault.cause is Cause.REQUEST and not refusal.was_rejected_earlier:
            breaker.on_unexplained_rejection(refusal.fault, key, _OF_ERRORS)
    breaker.on_finish()
    return doubted | {key for key in refusals if breaker.doubts(key)}


def _would_be_sent_again(model: Model, refusal: Refusal, *, have_others_passed: bool) -> bool:
    """Tell whether a refusal is of a setting, which the request loop would change."""
    dialect = Dialect(model.settings, model.kind, streams=False)
    demands = PromptNeeds(refusal.prompt_bytes)
    usual = dialect.settings_for(demands)
    if not dialect.adapt(refusal.fault.own_words, usual, demands):
        return False
    # A setting that other rows have passed with is not at fault, except for a limit that a long prompt has no room for.
    return not have_others_passed or reply_limit_in(dialect.settings_for(demands)) != reply_limit_in(usual)
