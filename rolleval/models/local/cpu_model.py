"""Load a transformers model whole, and run it on batches of prompts: to score their tokens, or to generate replies."""

import inspect
import re
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import Future
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from transformers import AutoModelForCausalLM, AutoTokenizer

from rolleval.models.local.prefix_tree import PrefixTree, Text, prefix_tree_for
from rolleval.models.local.tensors import COMPILED_PREFIX, is_compiled, mismatch, tensors_in
from rolleval.text import excerpt

_WRAPPER_PREFIX = "base_model.model."
# PEFT saves resized embeddings once more under this name, and never reads them.
_SECOND_COPY = ".modules_to_save.weight"
_TIED_TOKENS = ".lm_head.token_adapter.trainable_tokens_delta"
# A checkpoint may hold parts that play no role in text: other senses, drafts of later tokens, and a trainer's critic.
_UNUSED_PART = re.compile(r"(^|\.)(visual|vision\w*|audio\w*|multi_modal_projector|mtp\w*|v_head|value_head)\.")
# Older checkpoints also hold masks and positions, which a model computes by itself.
_UNUSED_BUFFER = re.compile(r"(\.(attn|attention)\.(masked_)?bias|\.inv_freq|\.position_ids)$")

# Few CPUs compute in 16 bits, and the others are several times slower in them. Larger models need the memory more.
_MOST_PARAMETERS_IN_FLOAT32 = 2e9
_TOKENS_A_PASS = 1024
_TOKENS_A_GENERATION = 8192
_MOST_REPLIES = 32
_LOOP_CHECK_TOKENS = 16
_HAS_ONEDNN_WITH_AVX512 = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"

_SHORTEST_STRETCH = 128
_MOST_NEW_SHARE = 0.2


class WeightsError(Exception):
    """Some weights did not load. `server_log` knows this class by its name in the server's log."""


def load_model(location: str, dtype: str, source: dict[str, Any]) -> Any:
    """`source` has the revision, and whether the repository's code is trusted."""
    renaming = {re.escape(COMPILED_PREFIX): ""} if is_compiled(tensors_in(Path(location))) else None
    model, loaded = AutoModelForCausalLM.from_pretrained(
        location,
        dtype=dtype,
        device_map="auto",
        key_mapping=renaming,
        # With this, weights of another shape are listed, and can be named below.
        ignore_mismatched_sizes=True,
        output_loading_info=True,
        **source,
    )
    misshapen = [f"{key} (of shape {list(saved)}, not {list(own)})" for key, saved, own in loaded["mismatched_keys"]]
    _check(loaded["missing_keys"], [*loaded["unexpected_keys"], *misshapen])
    return model


def load_adapter(model: Any, name: str, folder: str) -> Any:
    """Put an adapter into a model's own layers. Returns PEFT's wrapper, whose `unload` takes it out again.

    PEFT loads it, since transformers' own method leaves out some kinds of weight, such as those of DoRA.
    """
    from peft import PeftConfig, PeftModel, load_peft_weights, set_peft_model_state_dict

    tensors = {
        _WRAPPER_PREFIX + key.replace(COMPILED_PREFIX, "").removeprefix(_WRAPPER_PREFIX): tensor
        for key, tensor in load_peft_weights(folder, device="cpu").items()
        if not key.endswith(_SECOND_COPY)
    }
    _fit_vocabulary(model, tensors)
    wrapper = PeftModel(model, PeftConfig.from_pretrained(folder), adapter_name=name, autocast_adapter_dtype=False)
    try:
        loaded = set_peft_model_state_dict(wrapper, tensors, adapter_name=name)
    except KeyError as error:
        raise WeightsError(mismatch(error.args, [])) from None
    except RuntimeError as error:
        raise WeightsError(f"Its weights do not fit its base: {excerpt(str(error), 400)}") from None
    # A weight that is tied to another is loaded through only one of its names.
    weights = wrapper.state_dict(keep_vars=True)
    absent = set(loaded.missing_keys)
    filled = {id(weight) for key, weight in weights.items() if key not in absent}
    missing = [
        key.replace(f".{name}", "") for key in absent if name in key.split(".") and id(weights[key]) not in filled
    ]
    unexpected = [key.replace(f".{name}", "") for key in loaded.unexpected_keys]
    if getattr(model.config, "tie_word_embeddings", False):
        unexpected = [key for key in unexpected if not key.endswith(_TIED_TOKENS)]
    _check(missing, unexpected)
    wrapper.eval()
    return wrapper


def _fit_vocabulary(model: Any, tensors: dict[str, Any]) -> None:
    """Give the embeddings as many rows as those that an adapter brings, whose values then replace them."""
    embeddings = model.get_input_embeddings()
    layer = next(name for name, module in model.named_modules() if module is embeddings)
    for key, tensor in tensors.items():
        if key.startswith(f"{_WRAPPER_PREFIX}{layer}.") and key.endswith(".weight"):
            if len(tensor) != embeddings.num_embeddings:
                model.resize_token_embeddings(len(tensor), mean_resizing=False)
            return


def _check(missing: Collection[str], unexpected: Collection[str]) -> None:
    unmatched = [key for key in unexpected if not (_UNUSED_PART.search(key) or _UNUSED_BUFFER.search(key))]
    fault = mismatch(missing, unmatched)
    if fault:
        raise WeightsError(fault)


@dataclass
class Scoring:
    """A request for the log-probabilities of a prompt's last tokens, or for all those of the token after it."""

    ids: list[int]
    first_scored: int
    """The first token to score, which for the token after the prompt is the prompt's length."""
    is_for_next_token: bool = False
    result: Future[Any] = field(default_factory=Future)


@dataclass
class Generation:
    """A request for a reply. Its result is the text, the number of tokens and the finish reason."""

    ids: list[int]
    max_tokens: int
    temperature: float
    stops: Sequence[str]
    options: dict[str, Any] = field(default_factory=dict)
    """Further settings of transformers' generation config, such as `top_p`."""
    seed: int | None = None
    reply: list[int] = field(default_factory=list)
    result: Future[tuple[str, int, str]] = field(default_factory=Future)


Work = Scoring | Generation


def _padded_batch(waiting: Sequence[Work]) -> list[Work]:
    """Pick the oldest request, and as many others of its kind and about its length as fit beside it."""
    first = waiting[0]
    batch: list[Work] = []
    is_scoring = isinstance(first, Scoring)
    # A pass costs as much for padding as for text. A generation spends most of its time after the prompt.
    most_tokens, most_ratio = (_TOKENS_A_PASS, 1.15) if is_scoring else (_TOKENS_A_GENERATION, 2.0)
    alike = (work for work in waiting if _kind(work) == _kind(first))
    for work in sorted(alike, key=lambda work: abs(len(work.ids) - len(first.ids))):
        lengths = [len(member.ids) for member in (*batch, work)]
        fits = max(lengths) * len(lengths) <= most_tokens and max(lengths) <= most_ratio * min(lengths)
        if not batch or (fits and (is_scoring or len(batch) < _MOST_REPLIES)):
            batch.append(work)
    return batch


def _kind(work: Work) -> object:
    if isinstance(work, Scoring):
        return ("scoring", work.is_for_next_token)
    # Replies in one batch draw from the same random numbers, so one with a seed is generated alone.
    is_seeded = work.temperature and work.seed is not None
    return id(work) if is_seeded else ("generation", work.temperature, work.options)


class _LinearLayersByOneDnn(TorchFunctionMode):  # type: ignore[misc]
    """PyTorch leaves products in float32 to Intel's MKL, which on AMD's processors has half of oneDNN's speed."""

    def __torch_function__(
        self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if function is torch.nn.functional.linear and not kwargs:
            inputs, weight, *bias = args
            is_plain = type(weight) is torch.nn.Parameter and weight.dtype == torch.float32 and weight.is_cpu
            if is_plain and inputs.numel():
                return function(inputs.to_mkldnn(), weight, *bias).to_dense()
        return function(*args, **(kwargs or {}))


class BatchedModel:
    def __init__(
        self, location: str, revision: str | None, tokenizer: str | None, dtype: str, *, trust_remote_code: bool
    ) -> None:
        source = {"revision": revision, "trust_remote_code": trust_remote_code}
        self.tokenizer = AutoTokenizer.from_pretrained(tokenizer or location, **source)
        model = load_model(location, dtype, source)
        is_small = model.device.type == "cpu" and model.num_parameters() <= _MOST_PARAMETERS_IN_FLOAT32
        self._model = model.float() if dtype == "auto" and is_small else model
        self._adapters: dict[str, Any] = {}
        self.context_length: int = getattr(model.config.get_text_config(), "max_position_embeddings", None) or 1 << 20
        ends = model.generation_config.eos_token_id
        self._end_tokens = {*(ends if isinstance(ends, list) else [ends]), self.tokenizer.eos_token_id}
        self._parameters = inspect.signature(model.forward).parameters.keys()
        # A reasoning model may repeat itself for long and still come to an answer, so it is never stopped for that.
        self._may_reason = bool(re.search("think|thought|reasoning", str(self.tokenizer.chat_template), re.I))

    def load_adapter(self, name: str, folder: str) -> None:
        self.forget_texts()
        self._adapters[name] = load_adapter(self._model, name, folder)

    def unload_adapter(self, name: str) -> None:
        self.forget_texts()
        self._adapters.pop(name).unload()

    def forget_texts(self) -> None:
        vars(self).pop("_tree", None)

    @cached_property
    def _tree(self) -> PrefixTree | None:
        with torch.inference_mode():
            return prefix_tree_for(self._model, self.context_length)

    def next_batch(self, waiting: Sequence[Work]) -> list[Work]:
        """Pick the oldest request, and others that can run with it."""
        if self._fits_the_tree(waiting[0]):
            return [work for work in waiting if self._fits_the_tree(work)]
        return _padded_batch([work for work in waiting if not self._fits_the_tree(work)])

    def _fits_the_tree(self, work: Work) -> bool:
        if not isinstance(work, Scoring) or work.is_for_next_token:
            return False
        return self._tree is not None and len(work.ids) <= self._tree.most_tokens

    @torch.inference_mode()  # type: ignore[untyped-decorator]
    def run(self, batch: Sequence[Work]) -> None:
        """Work on a batch from `next_batch`. A request that is then still without a result must be run again."""
        scorings = [work for work in batch if isinstance(work, Scoring)]
        if scorings:
            score = self._score_in_the_tree if self._fits_the_tree(batch[0]) else self._score
            with _LinearLayersByOneDnn() if _HAS_ONEDNN_WITH_AVX512 else nullcontext():
                score(scorings)
            return
        if isinstance(batch[0], Generation) and batch[0].seed is not None:
            torch.manual_seed(batch[0].seed)
        if "cache" in self._parameters:
            self._generate([work for work in batch if isinstance(work, Generation)])
        else:
            for work in batch:
                assert isinstance(work, Generation)
                self._generate_alone(work)

    def _score_in_the_tree(self, batch: Sequence[Scoring]) -> None:
        assert self._tree
        finished = self._tree.advance([Text(work.ids, work.first_scored) for work in batch])
        for index, logprobs in finished.items():
            _checked(torch.tensor(logprobs))
            batch[index].result.set_result(logprobs)

    def _score(self, batch: Sequence[Scoring]) -> None:
        # The padding is on the right, where a causal model's earlier tokens cannot see it, so no mask is needed.
        longest = max(len(work.ids) for work in batch)
        ids = self._tensor([work.ids + [0] * (longest - len(work.ids)) for work in batch])
        unscored = min(work.first_scored for work in batch) - 1
        logits = self._model(input_ids=ids, use_cache=False, **self._keeping(longest - unscored)).logits
        left_out = longest - logits.shape[1]
        for row, work in enumerate(batch):
            own = logits[row, work.first_scored - 1 - left_out : len(work.ids) - left_out].float()
            if work.is_for_next_token:
                work.result.set_result(_checked(own[-1].log_softmax(-1)).cpu())
            else:
                scored = ids[row, work.first_scored : len(work.ids)]
                losses = torch.nn.functional.cross_entropy(own[:-1], scored, reduction="none")
                work.result.set_result((-_checked(losses)).tolist())

    def _generate(self, batch: list[Generation]) -> None:
        def decode(model: Any, ids: Any, logits_processor: Callable[[Any, Any], Any], **_: Any) -> None:
            """Drop each reply from the batch as it ends, where `generate` itself would go on computing it."""
            active = batch
            unread = ids
            seen = mask
            cache = None
            while active:
                inputs = {"input_ids": unread, "attention_mask": seen, "cache": cache, **self._keeping(1)}
                if "position_ids" in self._parameters:
                    inputs["position_ids"] = (seen.cumsum(-1) - 1).clamp(min=0)[:, -unread.shape[1] :]
                output = model(**inputs, use_cache=True)
                scores = logits_processor(ids, _checked(output.logits[:, -1].float()))
                cache = output.cache
                unread = scores.softmax(-1).multinomial(1) if batch[0].temperature else scores.argmax(-1, keepdim=True)
                ids = torch.cat([ids, unread], 1)
                seen = torch.cat([seen, torch.ones_like(unread)], 1)
                rows = [row for row, work in enumerate(active) if self._goes_on(work, int(unread[row]))]
                if 0 < len(rows) < len(active):
                    kept = self._tensor(rows)
                    cache.reorder_cache(kept)
                    ids = ids[kept]
                    seen = seen[kept]
                    unread = unread[kept]
                active = [active[row] for row in rows]

        longest = max(len(work.ids) for work in batch)
        # A prompt is padded with its own first token, since a penalty on repeated tokens would count any other.
        padded = self._tensor([work.ids[:1] * (longest - len(work.ids)) + work.ids for work in batch])
        mask = self._tensor([[0] * (longest - len(work.ids)) + [1] * len(work.ids) for work in batch])
        # Going through `generate` applies the model's own generation config.
        self._model.generate(padded, attention_mask=mask, custom_generate=decode, **_sampling(batch[0]))

    def _generate_alone(self, work: Generation) -> None:
        """Generate with a model that keeps its state in a way of its own, as a repository's own code may."""

        def has_ended(ids: Any, *_: Any, **__: Any) -> Any:
            return self._tensor([not self._goes_on(work, int(ids[0, -1]))])

        checks = {"stopping_criteria": [has_ended], "logits_processor": [lambda _, scores: _checked(scores)]}
        self._model.generate(self._tensor([work.ids]), **checks, **_sampling(work))

    def _goes_on(self, work: Generation, token: int) -> bool:
        """Add a token to a reply, and give the request its result if the reply has ended."""
        work.reply.append(token)
        count = len(work.reply)
        is_last = token in self._end_tokens
        may_loop = not (work.temperature or self._may_reason or count % _LOOP_CHECK_TOKENS)
        is_cut = count >= work.max_tokens or (may_loop and is_looping(work.reply))
        if not (is_last or is_cut or work.stops):
            return True
        # Special tokens stay, since some mark a model's thinking.
        text = self.tokenizer.decode(work.reply[: count - is_last])
        ends = [text.index(stop) for stop in work.stops if stop in text]
        if is_last or is_cut or ends:
            work.result.set_result((text[: min(ends, default=None)], count, "stop" if is_last or ends else "length"))
        return not work.result.done()

    def _keeping(self, positions: int) -> dict[str, int]:
        return {"logits_to_keep": positions} if "logits_to_keep" in self._parameters else {}

    def _tensor(self, values: Sequence[Any]) -> Any:
        return torch.tensor(values, device=self._model.device)


def _sampling(work: Generation) -> dict[str, Any]:
    temperature = {"temperature": work.temperature} if work.temperature else {}
    return {"max_new_tokens": work.max_tokens, "do_sample": bool(work.temperature), **temperature, **work.options}


def _checked(values: Any) -> Any:
    """Refuse NaN, from which a greedy choice would take the vocabulary's first token without an error."""
    if values.isnan().any():
        # These are vLLM's words, so that both servers are understood alike.
        raise FloatingPointError("NaNs detected in logits")
    return values


def is_looping(tokens: Sequence[int]) -> bool:
    """Tell whether some last stretch of a reply says the same five times over, going by its runs of three tokens."""
    length = _SHORTEST_STRETCH
    while length <= len(tokens):
        stretch = tokens[-length:]
        if len(set(zip(stretch, stretch[1:], stretch[2:], strict=False))) <= _MOST_NEW_SHARE * length:
            return True
        length += length // 4
    return False
