"""The warnings that a reader of a run's scores must see."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from rolleval.advice import command_in, for_the_reader, option_name, option_with, way_to_ask_anew
from rolleval.datasets.catalog import benchmark_named
from rolleval.datasets.instructions import HOW_TO_LIST_PROMPTS
from rolleval.datasets.mera import PUBLISHED_PROMPTS
from rolleval.datasets.protocols import GENERATION_DEFAULTS
from rolleval.results import STATUSES, BenchmarkResult
from rolleval.runs.run import Run
from rolleval.scoring.samples import PartialScores
from rolleval.scoring.symptoms import Symptoms
from rolleval.store import runs
from rolleval.store.answers import BY_CONTEXT
from rolleval.store.checks import KeyCheck, find_key_check
from rolleval.store.files import Store
from rolleval.store.manifest import Manifest, PinnedSubset
from rolleval.text import counted, excerpt

# Rows without keys have no score that could move, so there the share of samples without an answer decides.
_NOTABLE_SHARE = 0.05
_FEWEST_CONTRADICTIONS = 3
_LOW_CEILING = 0.9
_LITTLE_MASS = 0.5
_MOST_FINGERPRINTS = 4
LOW_WELL_FORMED = 0.95

_Results = Mapping[str, BenchmarkResult]
_Seen = Mapping[str, list[str]]


class Evidence(NamedTuple):
    """What scoring has noticed about a run's answers, besides their scores."""

    seen: _Seen
    symptoms: Mapping[str, Symptoms]
    """The symptoms are listed by benchmark."""

    def has_default_temperature(self, manifest: Manifest) -> bool:
        """Whether some replies were written without the run's temperature."""
        sent = (names.split() for names in self.seen.get("sent_names", []))
        return manifest.settings.method == "generate" and any("temperature" not in names for names in sent)


def evidence_in(scores: Sequence[PartialScores]) -> Evidence:
    names = {name for of_subset in scores for name in of_subset.seen}
    benchmarks = dict.fromkeys(name for of_subset in scores for name in of_subset.symptoms)
    return Evidence(
        {name: sorted({value for of_subset in scores for value in of_subset.seen[name]}) for name in names},
        {name: Symptoms.total(of_subset.symptoms[name] for of_subset in scores) for name in benchmarks},
    )


def score_warnings(
    run: Run, results: _Results, evidence: Evidence, *, has_every_answer: bool, has_scores: bool
) -> list[str]:
    """List a scoring's warnings. A run that has every answer still has no scores while it lacks a verdict."""
    manifest = run.manifest
    export = runs.command_for("export", run.id, run.store.uri)
    seen = evidence.seen
    return [
        *contradictions(run),
        *_about_rows(run, results, export),
        *_about_corrected_keys(run),
        *_about_the_cutoff(run, results),
        *_about_the_protocol(run),
        *_about_all_prompts(manifest),
        *_about_the_aggregation(manifest, results),
        *_about_likelihoods(results, evidence),
        *_about_ceilings(run, results),
        *_about_unanswered_rows(run, results, evidence, has_scores),
        *_about_forms(results, evidence),
        *_about_errors(results, seen, has_every_answer),
        *_about_the_judge(results, evidence, export),
        *_about_sampling(manifest, evidence.has_default_temperature(manifest)),
        *_about_settings(seen, manifest),
        *_about_the_endpoint(manifest, evidence),
        *_about_a_local_server(seen, "model"),
        *_about_a_local_server(seen, "judge"),
        *(
            f"{path} was damaged. It has been moved to damaged/, and was not used."
            for path in run.store.set_aside_paths
        ),
    ]


def protocol_warnings(run: Run) -> list[str]:
    """List the warnings that follow from how a run asks, for a dry run."""
    return [
        *contradictions(run),
        *_about_the_protocol(run),
        *_about_all_prompts(run.manifest),
        *_about_sampling(run.manifest, has_default_temperature=False),
    ]


def _about_the_protocol(run: Run) -> Iterator[str]:
    manifest = run.manifest
    protocol = manifest.protocol
    prompting = manifest.prompting
    subsets = {selected.name: [subset.name for subset in selected.subsets] for selected in manifest.benchmarks}
    yield from dict.fromkeys(
        text for name in subsets for text in benchmark_named(name).warnings(subsets[name], protocol)
    )
    yield from grounds_for_repair(run)
    unused = () if manifest.settings.method == "generate" else GENERATION_DEFAULTS
    stated = {name: value for name, value in protocol.defaults.items() if name not in unused}
    body = {name: manifest.settings.extra_body.get(name) for name in protocol.defaults.get("extra_body", ())}
    used = {**manifest.config, "extra_body": body}
    changed = [option_name(name) for name, value in stated.items() if used[name] != value]
    if changed:
        yield f"The run departs from the protocol {protocol.name} by {', '.join(changed)}."
    if not prompting.shots:
        return
    for selected in manifest.benchmarks:
        spared = sum(subset.rows - subset.scorable for subset in selected.subsets)
        if spared:
            yield f"The shots of {selected.name} are its subsets' last rows, so {spared:,} of those are never scored."
        elif not selected.shots:
            yield f"There are no shots for {selected.name}, so {option_name('shots')} does not apply there."


def _about_all_prompts(manifest: Manifest) -> Iterator[str]:
    if not manifest.prompting.all_prompts:
        return
    option = option_name("all_prompts")
    unchanged = [selected.name for selected in manifest.benchmarks if not selected.instructions]
    if unchanged:
        yield f"{option} does not apply to {', '.join(unchanged)}, where none of MERA's prompts is sent."
    for selected in manifest.benchmarks:
        found = len(selected.instructions)
        if 0 < found < PUBLISHED_PROMPTS:
            yield f"{option} finds only {found} prompts in the rows of {selected.name}. {HOW_TO_LIST_PROMPTS}"


def _about_forms(results: _Results, evidence: Evidence) -> Iterator[str]:
    for name, result in results.items():
        flaws = evidence.symptoms[name].flaws
        if not flaws or result.well_formed is None or result.well_formed >= LOW_WELL_FORMED:
            continue
        replies = result.answered + result.unparsed + result.truncated
        forms = [f"{count:,} with {flaw}" for flaw, count in sorted(flaws.items(), key=lambda pair: (-pair[1], pair))]
        if result.truncated:
            forms.append(f"{result.truncated:,} cut before the answer")
        yield (
            f"In {name}, well_formed is only {result.well_formed:.1%}. MERA's exact_match fails "
            f"{flaws.total() + result.truncated:,} of {replies:,} replies for their form, whatever the key: "
            f"{'; '.join(forms)}. It wants a reply to end like `Ответ: Б`."
        )


def _about_sampling(manifest: Manifest, has_default_temperature: bool) -> Iterator[str]:
    is_repeated = manifest.prompting.repeats > 1
    in_vain = f"{option_name('repeats')} mostly gets the same reply each time"
    if has_default_temperature:
        yield (
            "The endpoint refuses a temperature, or ignores it while the model thinks, so the replies were sampled at "
            "its own default."
        )
    if is_repeated and not (manifest.settings.temperature or has_default_temperature):
        yield f"At temperature 0, {in_vain}. {for_the_reader('Give', 'Raise')} {option_name('temperature')}."
    elif is_repeated and "seed" in manifest.settings.extra_body:
        yield f"With a seed in the request, {in_vain}."


def _about_the_aggregation(manifest: Manifest, results: _Results) -> Iterator[str]:
    for name, result in results.items():
        if manifest.protocol.aggregation != "rows" and "protocol_score" not in result.metrics:
            yield f"The protocol's aggregation does not apply to {name}, which has no subjects to take a mean over."


def _about_likelihoods(results: _Results, evidence: Evidence) -> Iterator[str]:
    for name, result in results.items():
        mass = result.metrics.get("letter_mass")
        if mass and mass.value < _LITTLE_MASS:
            yield (
                f"In {name}, only {mass.value:.1%} of the probability fell on the options' letters, so the model would "
                f"rather begin with something else. Try {option_with('method', 'text')}, {option_name('shots')}, or "
                "for a reasoning model generate."
            )
        cut = evidence.symptoms[name].cut_texts
        if cut:
            yield f"In {counted(cut, 'row')} of {name}, a text was longer than the context, and was scored in windows."


def _about_the_cutoff(run: Run, results: _Results) -> Iterator[str]:
    cutoff = run.scoring_config.cutoff
    if not cutoff:
        return
    dated = {name: result for name, result in results.items() if benchmark_named(name).tasks}
    if not dated:
        yield f"{option_name('cutoff')} gives no gap here: only ArxivRollBench's rows can be dated."
    for name, result in dated.items():
        for side in ("after", "before"):
            if side not in result.groups["cutoff"]:
                setting = option_with("cutoff", str(cutoff))
                yield f"{setting} gives no gap on {name}: no paper is known to be from {side} it."
                break


def _about_rows(run: Run, results: _Results, export: str) -> Iterator[str]:
    manifest = run.manifest
    if any(benchmark_named(name).is_sample for name in results):
        yield "The sample rows are model-written and only show that the pipeline works. This is not a real score."
    for selected in manifest.benchmarks:
        yield from (warning for subset in selected.subsets for warning in subset.warnings)
        if manifest.sampling and not manifest.sampling.is_of_a_pick and not results[selected.name].sample:
            precision = for_the_reader("--precision", "The precision")
            yield f"{precision} needed every row of {selected.name}, so its intervals are those of an ordinary run."
    withheld = {n: f"{r.rows - r.scored:,} of {r.rows:,} rows of {n}" for n, r in results.items() if r.scored < r.rows}
    later = f"`{runs.command_for('rescore', run.id, run.store.uri)} --keys FILE` scores them once you have the keys."
    for warning in dict.fromkeys(benchmark_named(name).withheld_warning for name in withheld):
        rows = (words for name, words in withheld.items() if benchmark_named(name).withheld_warning == warning)
        text = warning.format(rows=" and ".join(rows), export=export, shots=option_with("split", "shots"))
        yield f"{text} {later}"


def _about_corrected_keys(run: Run) -> Iterator[str]:
    for name, count in run.scoring_config.corrected_keys.items():
        yield f"`rescore --keys` has corrected {counted(count, 'key')} of {name}, so scores on its own keys may differ."


def _about_ceilings(run: Run, results: _Results) -> Iterator[str]:
    for name, result in results.items():
        benchmark = benchmark_named(name)
        tasks = result.groups["task"] if benchmark.tasks else {}
        groups = {benchmark.tasks[task]: group for task, group in tasks.items()} or {"it": result}
        ceilings = {label: group.ceiling for label, group in groups.items() if group.ceiling is not None}
        low = [f"{ceiling:.0%} on {label}" for label, ceiling in ceilings.items() if ceiling < _LOW_CEILING]
        if low:
            remedy = f"`{runs.command_for('audit', run.id, run.store.uri)}` shows why"
            if benchmark.faults:
                remedy += f", and {option_with('protocol', 'repaired')} mends them"
            yield f"Faulty rows in {name}: a perfect solver would score only {' and '.join(low)}. {remedy}."


def _about_the_judge(results: _Results, evidence: Evidence, export: str) -> Iterator[str]:
    seen = evidence.seen
    plain = Symptoms.total(evidence.symptoms.values()).plain_verdicts
    if plain[True] >= max(_FEWEST_CONTRADICTIONS, _NOTABLE_SHARE * plain.total()):
        yield (
            f"The judge contradicts the key on {plain[True]:,} of the {plain.total():,} judged replies with a readable "
            f"answer, so judge_score is in doubt. Read its verdicts with `{export}`, or rescore with a stronger "
            f"{for_the_reader('--judge-model', 'judge')}."
        )
    for status, meaning in (("judge_failed", "gave no readable verdict on"), ("missing", "has yet to judge")):
        count = sum(getattr(result.verdicts, status) for result in results.values() if result.verdicts)
        if count:
            example = f" For example: {excerpt(seen[status][0], 200)}" if seen.get(status) else ""
            yield f"The judge {meaning} {counted(count, 'sample')}, which judge_score leaves out.{example}"


def _about_unanswered_rows(run: Run, results: _Results, evidence: Evidence, is_complete: bool) -> Iterator[str]:
    for name, result in results.items():
        symptoms = evidence.symptoms[name]
        acc = result.metrics["acc"]
        counts = {status: getattr(result, status) for status in STATUSES[1:] if getattr(result, status)}
        if not is_complete:
            counts.pop("failed", None)
        unanswered = sum(counts.values())
        unit = "rows" if result.samples == result.rows else "samples"
        if acc and result.acc_at_most is not None and is_complete:
            is_notable = bool(counts) and result.acc_at_most > acc.high
            span = f"from {acc.value:.1%} to {result.acc_at_most:.1%}"
            effect = f", and count as wrong. With answers, acc could lie anywhere {span}"
        else:
            is_notable = unanswered >= max(1, _NOTABLE_SHARE * (result.samples - result.failed))
            effect = ""
        if is_notable:
            kinds = ", ".join(f"{count:,} {status}" for status, count in counts.items())
            facts = f"{unanswered:,} of {result.samples:,} {unit} in {name} have no readable answer ({kinds}){effect}."
            yield " ".join([facts, *_causes(run, result, symptoms)])
        elif symptoms.only_reasoning:
            yield f"In {name}: {_only_reasoning(symptoms)}"


def _causes(run: Run, result: BenchmarkResult, symptoms: Symptoms) -> Iterator[str]:
    """Name the likely causes of samples without a readable answer, each with its remedy."""
    manifest = run.manifest
    retry = runs.command_for("retry", run.id, run.store.uri)
    # An imported run has no endpoint to ask again.
    can_retry = not manifest.bundled_scoring
    unexplained = result.unparsed - symptoms.empty - symptoms.only_reasoning
    if symptoms.looping:
        yield f"In {symptoms.looping:,} the model repeats itself without end, which more tokens would hardly change."
    if result.truncated > symptoms.looping:
        limit = run.model.most_reply_tokens
        other = "other " if symptoms.looping else ""
        yield f"The {other}truncated replies ran into {option_name('max_tokens')} (now {limit}) or the model's context."
        command = f"`{retry} --only truncated --max-tokens {2 * limit}` asks just those again."
        if can_retry:
            yield for_the_reader(command, f"Start a new run with more. In a terminal, {command}")
    canned = symptoms.canned_text()
    if canned:
        unexplained -= canned[1]
        yield (
            f"{canned[1]:,} replies are one canned text, “{excerpt(canned[0], 120)}”, which may be the endpoint's "
            "and not the model's."
        )
        if can_retry:
            yield f"`{retry} --matching TEXT` asks just those again."
    if symptoms.only_reasoning:
        yield _only_reasoning(symptoms)
    if symptoms.empty:
        yield f"The reply is empty in {symptoms.empty:,}."
        if can_retry:
            yield f"`{retry} --only empty` asks just those again."
    if unexplained and manifest.settings.method == "letters":
        yield "In the unparsed ones, no letter was among the likeliest tokens that the endpoint listed."
    elif unexplained:
        remedy = f"With vLLM, {option_with('constrain', True)} limits replies to the valid answers."
        if any(rules.answer_pattern for rules in manifest.protocol.tasks.values()):
            remedy = f"They are read by the patterns of the protocol {manifest.protocol.name}."
        elif manifest.settings.constrain:
            remedy = f"The endpoint seems to ignore {option_name('constrain')}."
        export = runs.command_for("export", run.id, run.store.uri)
        yield f"Unparsed replies name no single answer; read them with `{export}`. {remedy}"


def _only_reasoning(symptoms: Symptoms) -> str:
    return (
        f"The content is empty, and only `reasoning` came, in {symptoms.only_reasoning:,}. Thinking is never read "
        "for an answer, so check the server's --reasoning-parser and chat template."
    )


def _about_errors(results: _Results, seen: _Seen, is_complete: bool) -> Iterator[str]:
    accepting = option_with("accept_failed", True)
    failed = f"failed every try, and count as wrong ({accepting})" if is_complete else "have no reply yet"
    for status, meaning in (("rejected", "were rejected by the endpoint, and count as wrong"), ("failed", failed)):
        counts = ((name, getattr(result, status), result.samples) for name, result in results.items())
        shares = ", ".join(f"{count:,} of {samples:,} in {name}" for name, count, samples in counts if count)
        # The counts beside the partial score already say what is merely still to ask.
        if shares and (status == "rejected" or is_complete or seen.get(status)):
            example = f" For example: {excerpt(seen[status][0], 300)}" if seen.get(status) else ""
            advice = ""
            if status == "failed" and example and not (is_complete or any(r.unasked for r in results.values())):
                advice = f" If they always fail, {for_the_reader('resume', 'press Retry')} with {accepting}."
            yield f"Some rows {meaning}: {shares}.{advice}{example}"


def _about_a_local_server(seen: _Seen, role: str) -> Iterator[str]:
    def contexts(name: str) -> list[tuple[int, ...]]:
        return [tuple(map(int, note.split())) for note in seen.get(f"{role}_{name}", [])]

    # A smaller context of an earlier run no longer matters once all that it limited has been asked again.
    context, whole = min(contexts("limiting_context"), default=max(contexts("context"), default=(0, 0)))
    if context < whole:
        yield (
            f"The {role}'s server had room for a context of only {context:,} of its {whole:,} tokens. With more GPU "
            "memory, a rerun asks again whatever that has cut or rejected."
        )
    for warning in seen.get(f"{role}_server_warning", []):
        yield f"The {role}'s server warned: {warning}"


def _about_settings(seen: _Seen, manifest: Manifest) -> Iterator[str]:
    sent = [names.split() for names in seen.get("sent_names", [])]
    limits = set(map(int, seen.get("lowered_limit", [])))
    if manifest.settings.method != "generate":
        return
    max_tokens = option_name("max_tokens")
    if any("max_completion_tokens" in names for names in sent):
        yield f"The endpoint refuses max_tokens, so {max_tokens} was sent as max_completion_tokens."
    if BY_CONTEXT in limits:
        yield f"The model's context had no room for {max_tokens}, so replies were limited by the context instead."
    lowered = limits - {BY_CONTEXT}
    if lowered:
        some = "as few as " if len(lowered) > 1 else ""
        yield f"The endpoint allows {some}{min(lowered):,} tokens a reply, so {max_tokens} was lowered to that."


def _about_the_endpoint(manifest: Manifest, evidence: Evidence) -> Iterator[str]:
    if manifest.model.weights:
        return
    for name, symptoms in evidence.symptoms.items():
        cut = symptoms.cut_prompts()
        if cut:
            yield (
                f"The server seems to have cut {counted(cut.prompts, 'prompt')} of {name} to fit its context: it "
                f"counted {cut.tokens:,} prompt tokens for each, however long. Ollama does so silently; raise "
                f"OLLAMA_CONTEXT_LENGTH, and ask anew with {way_to_ask_anew()}."
            )
    remedy = f"ask anew with {for_the_reader('--fresh or a new --model-id', way_to_ask_anew())}."
    models = evidence.seen.get("served_model", [])
    if len(models) > 1:
        names = excerpt(", ".join(models), 200)
        yield f"The answers came from several served models: {names}. If they differ, {remedy}"
    replies = Symptoms.total(evidence.symptoms.values()).fingerprints
    totals = {fingerprint: replies[fingerprint, True] + replies[fingerprint, False] for fingerprint, _ in replies}
    if len(totals) > 1:
        shown = ", ".join(
            f"{excerpt(name, 60)} ({replies[name, False]:,} of {totals[name]:,} replies without an answer)"
            for name in sorted(totals, key=lambda name: (-replies[name, False], -totals[name]))[:_MOST_FINGERPRINTS]
        )
        more = f" and {len(totals) - _MOST_FINGERPRINTS} more" if len(totals) > _MOST_FINGERPRINTS else ""
        yield f"The endpoint's system_fingerprint changed: {shown}{more}. If the model changed with it, {remedy}"


def sequencing_revisions(name: str, subsets: Sequence[PinnedSubset]) -> dict[str, dict[str, str]]:
    """Return the revisions of those of a benchmark's subsets whose keys may be inverted, by release and subset."""
    benchmark = benchmark_named(name)
    releases = defaultdict[str, dict[str, str]](dict)
    for subset in subsets:
        if benchmark.faults and benchmark.task_of(subset.name) == "s":
            releases[benchmark.subset_groups(subset.name)["release"]][subset.name] = subset.revision
    return releases


def stored_checks(store: Store, name: str, subsets: Sequence[PinnedSubset]) -> Iterator[tuple[str, KeyCheck | None]]:
    for release, revisions in sequencing_revisions(name, subsets).items():
        yield release, find_key_check(store, release, revisions)


def contradictions(run: Run) -> Iterator[str]:
    for _, release, check in _checks(run):
        if check and check.contradicts_repair:
            standard = option_with("protocol", "standard")
            harm, remedy = (
                ("keeps wrong keys", "Remove sound_keys from the rows")
                if check.declares_sound_keys
                else ("makes right keys wrong", f"Use {standard}, or give the rows the field sound_keys")
            )
            yield (
                f"DO NOT TRUST THE SEQUENCING SCORE OF {release}. The audit found its keys {check.verdict} "
                f"({check.evidence}), so the protocol {run.manifest.protocol.name} {harm}. {remedy}."
            )


def grounds_for_repair(run: Run) -> Iterator[str]:
    unchecked: dict[str, list[str]] = defaultdict(list)
    for name, release, check in _checks(run):
        if check and check.verdict != "unknown":
            if not check.contradicts_repair:
                yield (
                    f"The audit of {check.checked_at:%Y-%m-%d} found the sequencing keys of {release} {check.verdict}, "
                    f"as the protocol assumes: {check.evidence}."
                )
        elif not benchmark_named(name).is_home_built:
            unchecked[name].append(release + f" (an audit was not clear: {check.evidence})" if check else release)
    for name, releases in unchecked.items():
        data = ["--data", f"{name}={run.config.data[name]}"] if name in run.config.data else []
        audit = command_in(run.store.uri, "audit", name, *data, "--model", "NAME")
        yield (
            f"The correction of the sequencing keys is inferred from the authors' generator, and is not confirmed for "
            f"{', '.join(releases)}. Rows that declare sound_keys keep theirs. `{audit}` tests the keys "
            "with a local model."
        )


def _checks(run: Run) -> Iterator[tuple[str, str, KeyCheck | None]]:
    if not run.manifest.protocol.repairs_rows:
        return
    for selected in run.manifest.benchmarks:
        yield from ((selected.name, *found) for found in stored_checks(run.store, selected.name, selected.subsets))
