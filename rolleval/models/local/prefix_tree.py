"""Score texts with a transformers model, reading each beginning that they share only once.

The texts form a tree of tokens. One pass reads the unread tokens of several texts as a single sequence, in which each
token has its own position and sees only its ancestors. The keys and values of the tokens last used are kept.
"""

import inspect
from collections import OrderedDict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from transformers import DynamicCache
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

_MOST_KEPT_BYTES = 1 << 30
_MOST_KEPT_TOKENS = 8192
# Attention is computed between all tokens of a pass, whichever text they are of, so a longer pass wastes more.
_TOKENS_A_PASS = 320
_MOST_TOKENS_BESIDE_THE_FIRST_TEXT = 1024


class Text(NamedTuple):
    """Tokens, of which those from `first_scored` on need a log-probability. The very first token has none."""

    ids: list[int]
    first_scored: int


@dataclass(eq=False, slots=True)
class _Node:
    token: int
    position: int
    parent: "_Node | None"
    children: "dict[int, _Node]" = field(default_factory=dict)
    slot: int | None = None
    """Where its keys and values are kept, once it has been read."""
    logprob: float | None = None


@dataclass
class _Pass:
    paths: list[list[_Node]] = field(default_factory=list)
    """The tokens of each text that the pass works on."""
    read: dict[_Node, None] = field(default_factory=dict)
    """The tokens to give to the model, as an ordered set."""
    predicting: set[_Node] = field(default_factory=set)
    """Those of them whose logits are needed."""


class PrefixTree:
    def __init__(self, model: Any, layers: Sequence[Any], most_tokens: int) -> None:
        """`layers` are those of a cache that the model has filled, and give the shapes of its keys and values."""
        self._model = model
        token_bytes = sum(layer.keys.nbytes + layer.values.nbytes for layer in layers) // layers[0].keys.shape[2]
        self._capacity = min(_MOST_KEPT_TOKENS, _MOST_KEPT_BYTES // token_bytes)
        self.most_tokens = min(most_tokens, self._capacity)
        """The length of the longest text that it can score."""
        self._states = [(self._room_for(layer.keys), self._room_for(layer.values)) for layer in layers]
        self._clear()

    def _room_for(self, states: Any) -> Any:
        _, heads, _, width = states.shape
        return states.new_empty(1, heads, self._capacity, width)

    def _clear(self) -> None:
        self._root = _Node(token=-1, position=-1, parent=None)
        self._by_last_use: OrderedDict[_Node, None] = OrderedDict()
        self._free_slots = list(reversed(range(self._capacity)))

    def advance(self, texts: Sequence[Text]) -> dict[int, list[float]]:
        """Make one pass over the first texts, and return the log-probabilities of the finished ones by their index.

        The others must be given again, in the same order. What has been computed for them stays in the tree.
        """
        step = self._plan(texts)
        self._make_room(step.paths)
        try:
            if step.read:
                self._read(step)
        except Exception:
            # The pass may have left tokens that have a slot and nothing in it.
            self._clear()
            raise
        finished = {}
        for index, path in enumerate(step.paths):
            scored = path[texts[index].first_scored :]
            logprobs = [node.logprob for node in scored if node.logprob is not None]
            if len(logprobs) == len(scored):
                finished[index] = logprobs
        return finished

    def _plan(self, texts: Sequence[Text]) -> _Pass:
        step = _Pass()
        held: set[_Node] = set()
        most_held = min(self.most_tokens, len(texts[0].ids) + _MOST_TOKENS_BESIDE_THE_FIRST_TEXT)
        for ids, first_scored in texts:
            path = self._known_beginning(ids)
            added = len(ids) - len(held.intersection(path))
            if len(step.read) == _TOKENS_A_PASS or len(held) + added > most_held:
                break
            self._extend(path, ids)
            held.update(path)
            step.paths.append(path)
            for node, following in pairwise(path):
                # Logits are too large to keep, so a token is read again when a new one is scored after it.
                is_predicting = following.position >= first_scored and following.logprob is None
                if is_predicting or node.slot is None:
                    if node not in step.read and len(step.read) == _TOKENS_A_PASS:
                        break
                    step.read[node] = None
                if is_predicting:
                    step.predicting.add(node)
        return step

    def _known_beginning(self, ids: list[int]) -> list[_Node]:
        path = []
        node = self._root
        for token in ids:
            if token not in node.children:
                break
            node = node.children[token]
            path.append(node)
        return path

    def _extend(self, path: list[_Node], ids: list[int]) -> None:
        for position in range(len(path), len(ids)):
            parent = path[-1] if path else self._root
            node = _Node(ids[position], position, parent)
            parent.children[node.token] = node
            path.append(node)

    def _make_room(self, paths: list[list[_Node]]) -> None:
        """Forget the tokens that have been unused for longest. A token counts as used after its descendants."""
        for path in paths:
            for node in reversed(path):
                self._by_last_use[node] = None
                self._by_last_use.move_to_end(node)
        while len(self._by_last_use) > self._capacity:
            node, _ = self._by_last_use.popitem(last=False)
            assert node.parent
            del node.parent.children[node.token]
            if node.slot is not None:
                self._free_slots.append(node.slot)

    def _read(self, step: _Pass) -> None:
        read = sorted(step.read, key=lambda node: node.position)
        on_paths = dict.fromkeys(node for path in step.paths for node in path)
        kept = [node for node in on_paths if node.slot is not None and node not in step.read]
        rows = [row for row, node in enumerate(read) if node in step.predicting]
        slots = _indices(node.slot for node in kept)
        cache = DynamicCache([(keys[:, :, slots], values[:, :, slots]) for keys, values in self._states])
        device = self._model.device
        output = self._model(
            input_ids=_indices(node.token for node in read)[None].to(device),
            position_ids=_indices(node.position for node in read)[None].to(device),
            attention_mask=_mask(step.paths, kept, read, self._model.dtype).to(device),
            cache=cache,
            use_cache=True,
            logits_to_keep=_indices(rows),
        )
        self._keep(read, cache)
        for row, logits in zip(rows, output.logits[0], strict=True):
            children = read[row].children
            logprobs = logits.float().log_softmax(-1)[list(children)].tolist()
            for child, logprob in zip(children.values(), logprobs, strict=True):
                child.logprob = logprob

    def _keep(self, read: list[_Node], cache: Any) -> None:
        for node in read:
            if node.slot is None:
                node.slot = self._free_slots.pop()
        slots = _indices(node.slot for node in read)
        for (keys, values), layer in zip(self._states, cache.layers, strict=True):
            keys[:, :, slots] = layer.keys[:, :, -len(read) :]
            values[:, :, slots] = layer.values[:, :, -len(read) :]


def prefix_tree_for(model: Any, context_length: int) -> PrefixTree | None:
    """Return a tree, or None for a model whose state is more than a key and a value for each token.

    A sliding window makes no difference to a text that fits into it, so such a model shares only those texts.
    """
    # Models that allow any attention backend take the order of their tokens from the positions and the mask alone.
    parameters = inspect.signature(model.forward).parameters.keys()
    if not (model.is_backend_compatible() and parameters >= {"cache", "position_ids", "logits_to_keep"}):
        return None
    cache = model(input_ids=torch.tensor([[0]], device=model.device), use_cache=True).get("cache")
    if type(cache) is not DynamicCache:
        return None
    if any(type(layer) not in (DynamicLayer, DynamicSlidingWindowLayer) for layer in cache.layers):
        return None
    limits = [context_length]
    limits += [layer.sliding_window for layer in cache.layers if layer.is_sliding]
    rope = getattr(model.config.get_text_config(), "rope_parameters", None) or {}
    # LongRoPE encodes even the first positions differently once a text is longer than this.
    if rope.get("rope_type") == "longrope":
        limits.append(rope["original_max_position_embeddings"])
    try:
        tree = PrefixTree(model, cache.layers, min(limits))
        tree.advance([Text([0, 1, 2], first_scored=2)])
        tree.advance([Text([0, 1, 3, 4], first_scored=2)])
    except Exception:  # A model that fills its cache in a way of its own, as one with loops does, may raise anything.
        return None
    return tree


def _mask(paths: list[list[_Node]], kept: list[_Node], read: list[_Node], dtype: Any) -> Any:
    """Return the mask to add to the attention scores, under which each token sees only itself and its ancestors."""
    column_of = {node: column for column, node in enumerate([*kept, *read])}
    is_hidden = np.ones((len(read), len(column_of)), dtype=bool)
    for path in paths:
        columns = np.array([column_of[node] for node in path if node in column_of])
        for position, column in enumerate(columns):
            if column >= len(kept):
                is_hidden[column - len(kept), columns[: position + 1]] = False
    mask = torch.zeros(1, 1, *is_hidden.shape, dtype=dtype)
    return mask.masked_fill_(torch.from_numpy(is_hidden), torch.finfo(dtype).min)


def _indices(values: Iterable[int | None]) -> Any:
    return torch.tensor(list(values), dtype=torch.long)
