"""Texts that share a beginning get the log-probabilities of plain transformers, and it is read once."""

import random

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from rolleval.models.local import prefix_tree
from rolleval.models.local.cpu_model import BatchedModel, Scoring
from testkit.tiny_models import write_adapter, write_base
from tests.models.plain_model import PlainModel

pytestmark = pytest.mark.slow

SIZES = {
    "vocab_size": 100,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "max_position_embeddings": 256,
    "initializer_range": 0.2,
    "pad_token_id": 0,
}
MIXED_WINDOWS = {"sliding_window": 40, "layer_types": ["sliding_attention", "full_attention"]}
LONG_ROPE = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [4.0] * 4}
# Each has its settings, and whether it shares short texts and long ones.
ARCHITECTURES = {
    "llama": ({}, True, True),
    "gpt2": ({}, True, True),
    "qwen3_moe": ({"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}, True, True),
    "gemma3_text": (MIXED_WINDOWS, True, False),
    "gpt_oss": (MIXED_WINDOWS | {"num_local_experts": 4, "num_experts_per_tok": 2}, True, False),
    "phi3": ({"rope_parameters": LONG_ROPE, "original_max_position_embeddings": 40}, True, False),
    "lfm2": ({"layer_types": ["conv", "full_attention"]}, False, False),
    "dory": ({}, False, False),
    "mamba": ({}, False, False),
    "bloom": ({}, False, False),
}


def served(location):
    return BatchedModel(str(location), None, None, "float32", trust_remote_code=False)


def score(model, texts):
    """Return the texts' log-probabilities, and how many tokens were read and how many got logits."""
    # This makes the tree, whose trial passes must not be counted.
    model.next_batch([Scoring([1, 2], 1)])
    read = []
    predicting = []

    def count(_, __, inputs, output):
        read.append(inputs["input_ids"].numel())
        predicting.append(output.logits.shape[:2].numel())

    hook = model._model.register_forward_hook(count, with_kwargs=True)
    works = [Scoring(ids, first_scored) for ids, first_scored in texts]
    waiting = works
    while waiting:
        model.run(model.next_batch(waiting))
        waiting = [work for work in waiting if not work.result.done()]
    hook.remove()
    return [work.result.result() for work in works], sum(read), sum(predicting)


def assert_plain(model, texts, found):
    for (ids, first_scored), logprobs in zip(texts, found, strict=True):
        with torch.inference_mode():
            table = model(torch.tensor([ids]), use_cache=False).logits[0].log_softmax(-1)
        expected = [float(table[at - 1, ids[at]]) for at in range(first_scored, len(ids))]
        assert logprobs == pytest.approx(expected, abs=0.001)
        assert sum(logprobs) == pytest.approx(sum(expected), abs=0.001)


def rows_after(shot_tokens, rows=3):
    """Make rows whose shots have this many tokens. Their three options begin alike, and one ends inside another."""
    chance = random.Random(shot_tokens)
    shots = chance.choices(range(100), k=shot_tokens)
    texts = []
    for row in range(rows):
        context = [*shots, row, *chance.choices(range(100), k=4)]
        texts += [(context + option, len(context)) for option in ([7, 8, 9, 10], [7, 8, 11], [7, 8])]
    return texts


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_each_architecture_shares_only_what_keeps_its_values(architecture, snapshot, tmp_path):
    settings, shares_short, shares_long = ARCHITECTURES[architecture]
    torch.manual_seed(0)
    plain = AutoModelForCausalLM.from_config(AutoConfig.for_model(architecture, **SIZES, **settings)).eval()
    plain.save_pretrained(tmp_path)
    model = BatchedModel(str(tmp_path), None, str(snapshot), "float32", trust_remote_code=False)
    for shot_tokens, shares in ((10, shares_short), (60, shares_long)):
        texts = rows_after(shot_tokens)
        found, read, _ = score(model, texts)
        assert_plain(plain, texts, found)
        assert (read < len(texts) * shot_tokens) == shares


def test_shared_tokens_are_read_once_and_only_scored_ones_get_logits(snapshot, tmp_path):
    model = served(write_base(tmp_path, snapshot))
    texts = rows_after(600)
    # A row has five tokens of its own, and its options have three that another follows.
    _, read, predicting = score(model, texts[:3])
    assert read == 600 + 5 + 3
    assert predicting == 4
    _, read, _ = score(model, texts[3:])
    assert read == 2 * (5 + 3)


def test_values_hold_while_a_small_cache_overflows(snapshot, tmp_path, monkeypatch):
    monkeypatch.setattr(prefix_tree, "_MOST_KEPT_TOKENS", 24)
    monkeypatch.setattr(prefix_tree, "_TOKENS_A_PASS", 7)
    model = served(write_base(tmp_path, snapshot))
    chance = random.Random(0)
    texts = []
    for _ in range(80):
        beginning = chance.choice(texts)[0][: chance.randrange(24)] if texts else []
        ids = beginning + chance.choices(range(3), k=chance.randint(1, 8))
        texts.append((ids, chance.randint(1, len(ids))))
    found, _, _ = score(model, texts)
    assert_plain(model._model, texts, found)
    assert len(model._tree._by_last_use) == 24


def test_nothing_read_with_one_adapter_is_used_with_another(snapshot, tmp_path):
    base = write_base(tmp_path / "base", snapshot)
    adapted = write_adapter(tmp_path / "adapter", base)
    model = served(base)
    texts = rows_after(10, rows=1)
    score(model, texts)
    model.load_adapter("adapter-1", str(tmp_path / "adapter"))
    assert_plain(adapted, texts, score(model, texts)[0])
    model.unload_adapter("adapter-1")
    assert_plain(PlainModel(base).model, texts, score(model, texts)[0])


def test_the_real_model_keeps_its_values_after_shots(snapshot):
    model = served(snapshot)
    shots = "Question: What do bees make?\nAnswer: honey\n\nQuestion: What melts ice?\nAnswer: heat\n\n"
    rows = {
        "Why is there day and night?": ["The Earth turns.", "The Earth is flat.", "The Sun goes out."],
        "What do plants need?": ["light", "light and water", "sand"],
    }
    for question, options in rows.items():
        context = f"{shots}Question: {question}\nAnswer:"
        start = len(model.tokenizer.encode(context))
        texts = [(model.tokenizer.encode(f"{context} {option}"), start) for option in options]
        assert_plain(model._model, texts, score(model, texts)[0])
