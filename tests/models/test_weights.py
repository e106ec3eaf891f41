"""Weights load whole or are refused by name. The models are tiny Llamas with random weights."""

import re
import shutil
from contextlib import contextmanager
from dataclasses import replace

import pytest

import rolleval
from rolleval import InputError
from rolleval.config import ServerOptions
from rolleval.models.identity import identify
from rolleval.models.local.guard.rolleval_architecture import architecture_of
from rolleval.models.local.vllm_weight_check import Architecture, describe_unfit_weights, refusal_before_loading
from rolleval.models.local.weights import changes_its_base, locate_weights
from rolleval.pipeline.answering import direct_asker, preflight
from testkit.tiny_models import compiled, diverged, renamed, without, write_adapter, write_base, write_changed

pytestmark = pytest.mark.slow

ON_EMBEDDINGS = {"target_modules": ["q_proj", "embed_tokens", "lm_head"]}
NEW_TOKENS = {"new_tokens": ["<plan>", "</plan>"]}
SPOILT_MODELS = [
    (without("layers.1.mlp.down_proj"), "lack weights.*layers.1.mlp.down_proj.weight"),
    (without("lm_head"), "lack weights.*lm_head.weight"),
    (without("layers.1."), "lack weights.*layers.1."),
]
SPOILT_ADAPTERS = [
    (renamed("", "module."), "fit nothing.*module.base_model"),
    (renamed("layers.1", "layers.7"), "fit nothing.*layers.7"),
    (without("layers.1.self_attn.v_proj.lora_B"), "lack weights.*layers.1.self_attn.v_proj.lora_B"),
    (without("layers.0."), "lack weights.*layers.0.self_attn"),
]


@pytest.fixture
def base(snapshot, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    return write_base(tmp_path / "base", snapshot)


def logits_of(model):
    import torch

    with torch.inference_mode():
        return model(torch.tensor([[5, 600, 7000, 12]])).logits


def loaded(base, adapter=None):
    from rolleval.models.local.cpu_model import load_adapter, load_model

    model = load_model(str(base), "float32", {})
    if adapter:
        load_adapter(model, "adapter-1", str(adapter))
    return model


def left_out_by_vllm(folder):
    weights = locate_weights(str(folder))
    return describe_unfit_weights(weights, Architecture(**architecture_of(weights.location, None)))


def test_a_compiled_model_is_the_model(base, tmp_path):
    copy = write_changed(tmp_path / "copy", base, compiled)
    assert logits_of(loaded(copy)).equal(logits_of(loaded(base)))
    assert "torch.compile" in refusal_before_loading(locate_weights(str(copy)), "generate")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("is_tied", [False, True])
@pytest.mark.parametrize(
    "settings",
    [
        {},
        ON_EMBEDDINGS,
        NEW_TOKENS,
        NEW_TOKENS | ON_EMBEDDINGS,
        NEW_TOKENS | {"modules_to_save": ["embed_tokens", "lm_head"]},
        NEW_TOKENS | {"trainable_token_indices": [12, 49152, 49153]},
        {"use_dora": True, "modules_to_save": ["norm"]},
    ],
)
def test_an_adapter_gives_what_its_trainer_had_whether_compiled_or_not(snapshot, tmp_path, settings, is_tied):
    base = write_base(tmp_path / "base", snapshot, tie_word_embeddings=is_tied)
    expected = logits_of(write_adapter(tmp_path / "adapter", base, **settings))
    copy = write_changed(tmp_path / "copy", tmp_path / "adapter", compiled)
    for adapter in (tmp_path / "adapter", copy):
        assert logits_of(loaded(base, adapter)).allclose(expected, atol=1e-4)
    assert changes_its_base(locate_weights(str(tmp_path / "adapter")).adapter) == bool(settings)


@pytest.mark.parametrize(("spoil", "words"), SPOILT_MODELS)
def test_both_backends_name_what_a_model_lacks(base, tmp_path, spoil, words):
    copy = write_changed(tmp_path / "copy", base, spoil)
    with pytest.raises(Exception, match=words):
        loaded(copy)
    assert re.search(words, left_out_by_vllm(copy))


@pytest.mark.parametrize(("spoil", "words"), SPOILT_ADAPTERS)
def test_both_backends_name_what_does_not_fit_in_an_adapter(base, tmp_path, spoil, words):
    write_adapter(tmp_path / "adapter", base)
    copy = write_changed(tmp_path / "copy", tmp_path / "adapter", spoil)
    with pytest.raises(Exception, match=words):
        loaded(base, copy)
    assert re.search(words, left_out_by_vllm(copy))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("is_tied", [False, True])
@pytest.mark.parametrize(
    "settings", [ON_EMBEDDINGS, {"target_modules": "all-linear"}, {"target_modules": r".*1\.mlp\.up_proj"}]
)
def test_sound_weights_pass_the_checks_for_vllm(snapshot, tmp_path, settings, is_tied):
    write_adapter(
        tmp_path / "adapter", write_base(tmp_path / "base", snapshot, tie_word_embeddings=is_tied), **settings
    )
    assert refusal_before_loading(locate_weights(str(tmp_path / "adapter")), "letters") is None
    assert left_out_by_vllm(tmp_path / "adapter") is None


@pytest.mark.filterwarnings("ignore")
def test_what_vllm_cannot_take_from_an_adapter_is_named(base, tmp_path):
    write_adapter(tmp_path / "whole", base, **NEW_TOKENS, modules_to_save=["embed_tokens"])
    write_adapter(tmp_path / "longer", base, **NEW_TOKENS, **ON_EMBEDDINGS)
    assert "only LoRA matrices" in refusal_before_loading(locate_weights(str(tmp_path / "whole")), "generate")
    assert "lm_head" in refusal_before_loading(locate_weights(str(tmp_path / "longer")), "text")
    assert "adds tokens" in left_out_by_vllm(tmp_path / "longer")


@pytest.mark.filterwarnings("ignore")
def test_vllm_is_told_of_an_adapter_on_the_embeddings(base, tmp_path, evaluate, vllm):
    write_adapter(tmp_path / "adapter", base, target_modules=".*(embed_tokens|q_proj)")
    evaluate(**vllm.settings | {"model": tmp_path / "adapter"}, limit=1)
    assert "--lora-target-modules embed_tokens q_proj" in " ".join(vllm.starts()[0]["arguments"])
    assert identify(str(tmp_path / "adapter"), None, None, ServerOptions(backend="vllm")).identity["loading"]


def test_an_adapter_of_another_rank_than_its_config_says_is_refused(base, tmp_path):
    write_adapter(tmp_path / "adapter", base)
    config = tmp_path / "adapter" / "adapter_config.json"
    config.write_text(config.read_text().replace('"r": 4', '"r": 8'))
    with pytest.raises(Exception, match=r"do not fit its base.*q_proj\.lora_A"):
        loaded(base, tmp_path / "adapter")


def test_tensors_in_a_pickle_are_checked_too(base, tmp_path):
    import torch

    copy = tmp_path / "copy"
    shutil.copytree(base, copy, ignore=shutil.ignore_patterns("*.safetensors"))
    torch.save(compiled(loaded(base).state_dict()), copy / "pytorch_model.bin")
    assert logits_of(loaded(copy)).equal(logits_of(loaded(base)))


def test_only_a_compiled_model_has_another_identity_than_it_had(base, tmp_path):
    options = ServerOptions(backend="transformers")
    copy = write_changed(tmp_path / "copy", base, compiled)
    assert identify(str(copy), None, None, options).identity["loading"] == "compiled"
    assert "loading" not in identify(str(base), None, None, options).identity


@pytest.mark.parametrize("method", ["generate", "letters", "text"])
def test_nan_on_some_rows_is_named_under_every_method(base, tmp_path, store, method):
    def with_a_bad_token(tensors):
        from transformers import AutoTokenizer

        tensors["model.embed_tokens.weight"][AutoTokenizer.from_pretrained(base).encode(" barks")] = float("nan")
        return tensors

    (tmp_path / "quiz.csv").write_text("question,A,B,answer\nWhich animal barks?,dog,cat,A\n")
    model = write_changed(tmp_path / "copy", base, with_a_bad_token)
    quiz = {"datasets": ["quiz"], "data": {"quiz": tmp_path / "quiz.csv"}}
    with pytest.raises(InputError, match="outputs are NaN"):
        rolleval.run(rolleval.RunConfig(model=model, backend="transformers", method=method, store=store, **quiz))


@pytest.mark.parametrize(("spoil", "words"), [(diverged, "outputs are NaN"), (renamed("", "module."), "fit nothing")])
def test_stored_answers_of_unsound_weights_are_not_reused(base, tmp_path, evaluate, endpoint, spoil, words):
    @contextmanager
    def unchecked_server(model, _):
        yield replace(model, api_url=endpoint.url, served_name="local"), None

    settings = {"model": write_changed(tmp_path / "copy", base, spoil), "api_url": None, "backend": "transformers"}
    with pytest.MonkeyPatch.context() as without_checks:
        without_checks.setattr(direct_asker, "local_server", unchecked_server)
        without_checks.setattr(preflight, "_is_unchecked", lambda _: False)
        assert evaluate(**settings, limit=1).complete
    with pytest.raises(InputError, match=words):
        evaluate(**settings, limit=1)
