"""Put a row and its shots into the messages that a run's method sends."""

from collections.abc import Sequence

from rolleval.datasets.benchmark import (
    CONTEXT,
    OPTION,
    Benchmark,
    Message,
    OptionTexts,
    Row,
    has_shots,
    options_of,
    valid_replies,
)
from rolleval.datasets.lm_eval import lm_eval_task_of, lm_eval_texts, mmlu_heading
from rolleval.store.manifest import Manifest, Protocol
from rolleval.text import filled


def option_texts(benchmark: Benchmark, subset: str, protocol: Protocol, row: Row) -> OptionTexts | None:
    """Return what `--method text` scores, or None for a row that cannot be turned into text."""
    lm_eval_task = lm_eval_task_of(benchmark, protocol)
    if lm_eval_task:
        return lm_eval_texts(lm_eval_task, row)
    rules = protocol.rules_for(benchmark.task_of(subset))
    texts = benchmark.option_texts(subset, row)
    if not texts:
        return None
    if rules.text_template:
        # The template says where an option stands, so it fills no blank.
        if texts.space is not None:
            texts = OptionTexts("", tuple(options_of(benchmark, row)), "characters")
        texts = texts._replace(context=filled(rules.text_template, benchmark.fields(row)).rstrip(" "))
    if texts.ending and rules.normalisation not in (None, "none"):
        # These ways of weighing an option need it to be part of the scored text.
        texts = texts._replace(options=tuple(option + texts.ending for option in texts.options), ending="")
    return texts._replace(normalisation=rules.normalisation or texts.normalisation)


class Wording:
    """Writes the messages for one subset's rows. They are part of the cache key, so a change makes users pay again."""

    def __init__(self, manifest: Manifest, benchmark: Benchmark, subset: str) -> None:
        self._benchmark = benchmark
        self._subset = subset
        self._selected = manifest.benchmarks
        self._protocol = manifest.protocol
        self._settings = manifest.settings
        self._system_prompt = manifest.prompting.system_prompt
        self._template = manifest.protocol.rules_for(benchmark.task_of(subset)).template

    def messages(self, row: Row, shots: Sequence[Row]) -> list[Message]:
        if self._settings.method == "text":
            return self._texts(row, shots)
        messages = [{"role": "system", "content": self._system_prompt}] if self._system_prompt else []
        for shot in shots:
            if self._settings.has_cue:
                messages.append({"role": "user", "content": f"{self._question(shot)} {shot.target}"})
            else:
                messages += [{"role": "user", "content": self._question(shot)}, self._solution(shot)]
        messages.append({"role": "user", "content": self._question(row)})
        return messages

    def valid_replies(self, row: Row) -> tuple[str, ...]:
        """List the replies that `--constrain` allows. After a cue, they lack the marker that the prompt has."""
        replies = valid_replies(self._benchmark, row)
        if self._settings.has_cue:
            return tuple(reply.removeprefix(self._benchmark.answer_marker) for reply in replies)
        return replies

    def shown(self, row: Row, messages: Sequence[Message]) -> str:
        """Return the prompt as a sample shows it, which is without its shots."""
        texts = self._texts_of(row) if self._settings.method == "text" else None
        if not texts:
            return messages[-1]["content"]
        options = [f"{letter}) {option}" for letter, option in zip(row.letters, texts.options, strict=True)]
        context = texts.context + texts.spaced("_") + texts.ending if texts.ending else texts.context
        return "\n\n".join(filter(None, [context, *options]))

    def _question(self, row: Row) -> str:
        benchmark = self._benchmark
        has_cue = self._settings.has_cue
        wants_a_letter = self._settings.method == "letters" and not has_cue
        if self._template:
            text = filled(self._template, benchmark.fields(row))
            if wants_a_letter:
                text += f"\n\n{benchmark.letter_request}"
        elif wants_a_letter:
            text = benchmark.letter_prompt(self._subset, row)
        else:
            text = benchmark.prompt(self._subset, row)
        if not has_cue:
            return text
        # A trailing space would be a token of its own, which a model has rarely seen before a letter.
        text = text.rstrip()
        marker = benchmark.answer_marker
        is_cued = (self._template or "").rstrip().endswith(":") or text.lower().endswith(f"\n{marker.lower()}")
        return text if is_cued else f"{text}\n\n{marker}"

    def _solution(self, shot: Row) -> Message:
        # MERA defines its shots' replies as the bare letters. Other shots reply in the form that their prompt asks for.
        is_bare = has_shots(self._benchmark) or self._settings.method == "letters"
        marker = "" if is_bare else f"{self._benchmark.answer_marker} "
        return {"role": "assistant", "content": f"{marker}{shot.target}"}

    def _texts_of(self, row: Row) -> OptionTexts | None:
        return option_texts(self._benchmark, self._subset, self._protocol, row)

    def _heading(self, row: Row) -> str | None:
        if lm_eval_task_of(self._benchmark, self._protocol) != "mmlu":
            return None
        selected = next(one for one in self._selected if one.name == self._benchmark.name)
        return mmlu_heading(row, selected.subsets[0])

    def _texts(self, row: Row, shots: Sequence[Row]) -> list[Message]:
        """Write the messages of `--method text`: each context, followed by the options that are scored after it."""
        texts = self._texts_of(row)
        if not texts:
            return [{"role": CONTEXT, "content": self._benchmark.prompt(self._subset, row)}]
        solved = []
        for shot in shots:
            of_shot = self._texts_of(shot)
            if of_shot:
                right_option = of_shot.options[shot.letters.index(shot.target or "")]
                solved.append(of_shot.context + of_shot.spaced(right_option) + of_shot.ending)
        context = "\n\n".join([*filter(None, [self._system_prompt, self._heading(row)]), *solved, texts.context])
        if texts.ending:
            messages = []
            for option in texts.distinct:
                messages.append({"role": CONTEXT, "content": context + texts.spaced(option)})
                messages.append({"role": OPTION, "content": texts.ending})
            return messages
        messages = [{"role": CONTEXT, "content": context}]
        messages += ({"role": OPTION, "content": texts.continuation(option)} for option in texts.distinct)
        if texts.normalisation == "unconditional":
            messages.append({"role": CONTEXT, "content": ""})
            messages += ({"role": OPTION, "content": option} for option in texts.distinct)
        return messages
