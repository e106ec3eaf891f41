"""`--thinking` becomes each API's or chat template's own field, and is refused where there is none."""

import json
import zlib

import pytest
from aiohttp import web

import rolleval
from rolleval import InputError
from rolleval.config import RunConfig
from rolleval.models.thinking_switch import has_only_a_switch_added
from rolleval.pipeline.prepare import draft_run
from rolleval.report.html import views
from rolleval.runs.command_line import command_of
from rolleval.runs.run import open_run
from rolleval.service.forms import EvaluateForm, model_for, schema_of
from rolleval.service.watch_file import read_watch
from rolleval.store.files import open_store
from testkit.batches import BatchStandIn
from testkit.endpoint import StandIn, completion, error, reasoning_model
from tests.support import FULL

OPENAI = "https://api.openai.com/v1"
ANTHROPIC = "https://api.anthropic.com/v1"
GEMINI = "https://generativelanguage.googleapis.com/v1beta/openai"
DEEPSEEK = "https://api.deepseek.com/v1"
OPENROUTER = "https://openrouter.ai/api/v1"

# These model-written templates keep only the ways in which real ones treat thinking.
TURNS = "{% for message in messages %}{{ bos_token + message.content }}{% endfor %}"
AS_QWEN = TURNS + "{% if enable_thinking is defined and enable_thinking is false %}<think></think>{% endif %}"
AS_DEEPSEEK = "{% if not thinking is defined %}{% set thinking = false %}{% endif %}" + TURNS + "{{ thinking }}"
AS_SEED = "{% generation %}{% if thinking_budget == 0 %}Do not think.{% endif %}{% endgeneration %}"
AS_GPT_OSS = "{% for message in messages %}{% set thinking = message.thinking %}{{ thinking }}{% endfor %}"


@pytest.fixture
def endpoint():
    with BatchStandIn() as stand_in:
        yield stand_in


@pytest.fixture
def settings_of(store):
    """Draft a run, which sends nothing to an API that is known by its host."""

    def settings_of(model, api_url=None, **options):
        config = RunConfig(model=model, api_url=api_url, datasets=["sample_arxivrollbench"], store=store, **options)
        return draft_run(config, will_ask=False).manifest.settings

    return settings_of


@pytest.fixture
def folder_with(tmp_path):
    def folder_with(files):
        folder = tmp_path / "model"
        folder.mkdir()
        for name, text in ({"config.json": "{}"} | files).items():
            (folder / name).write_text(text)
        return folder

    return folder_with


class TemplateServer(StandIn):
    """A vLLM or a llama.cpp whose chat template reads one variable."""

    def __init__(self, variable, route="/tokenize", field="tokens"):
        super().__init__()

        async def apply_template(request):
            value = (await request.json())["chat_template_kwargs"].get(variable)
            return web.json_response({field: [zlib.crc32(repr(value).encode())]})

        self.app.router.add_post(route, apply_template)


@pytest.mark.parametrize(
    ("model", "api_url", "thinking", "fields"),
    [
        ("gpt-6-luna", OPENAI, "off", {"reasoning_effort": "none"}),
        ("gpt-5.4-mini", OPENAI, "on", {"reasoning_effort": "medium"}),
        ("my-deployment", "https://mine.openai.azure.com/openai/v1", "off", {"reasoning_effort": "none"}),
        ("claude-sonnet-5", ANTHROPIC, "off", {"thinking": {"type": "disabled"}}),
        ("claude-opus-4-8", ANTHROPIC, "on", {"thinking": {"type": "adaptive"}}),
        ("claude-haiku-4-5-20251001", ANTHROPIC, "on", {"thinking": {"type": "enabled", "budget_tokens": 4096}}),
        ("claude-fable-5", ANTHROPIC, "on", {}),
        ("gemini-2.5-flash", GEMINI, "off", {"reasoning_effort": "none"}),
        ("deepseek-v4-pro", DEEPSEEK, False, {"thinking": {"type": "disabled"}}),
        ("openai/gpt-6-luna", OPENROUTER, True, {"reasoning": {"enabled": True}}),
        ("qwen3.5:4b", "http://localhost:11434/v1", "off", {"reasoning_effort": "none"}),
    ],
)
def test_each_api_gets_its_own_field(settings_of, model, api_url, thinking, fields):
    assert settings_of(model, api_url, thinking=thinking).extra_body == fields


@pytest.mark.parametrize(
    ("model", "api_url", "options", "reason"),
    [
        ("gpt-6.2-astra", OPENAI, {}, "cannot stop thinking"),
        ("gpt-5-mini-2025-08-07", OPENAI, {}, "cannot stop thinking"),
        ("claude-opus-5-5", ANTHROPIC, {}, "cannot stop thinking"),
        ("gemini-3.8-flash", GEMINI, {}, "cannot stop thinking"),
        ("openai/gpt-oss-120b", OPENROUTER, {}, "cannot stop thinking"),
        ("gpt-4.1", OPENAI, {"thinking": "on"}, "does not think"),
        ("gpt-6-luna", OPENAI, {"completions": True}, "no chat template"),
        ("gpt-6-luna", OPENAI, {"method": "text"}, "no chat template"),
        ("gpt-6-luna", OPENAI, {"method": "letters", "thinking": "on"}, "needs --method generate"),
        ("gpt-6-luna", OPENAI, {"extra_body": {"reasoning_effort": "low"}}, "contradicts reasoning_effort"),
        ("gpt-6-luna", OPENAI, {"thinking": "on", "extra_body": {"reasoning_effort": "none"}}, "contradicts"),
        ("deepseek-flash", DEEPSEEK, {"extra_body": {"reasoning_effort": "high"}}, "contradicts"),
        ("qwen/qwen3-14b", OPENROUTER, {"extra_body": {"reasoning": {"effort": "low"}}}, "contradicts reasoning.eff"),
        ("gpt-6-astra", OPENAI, {"thinking": None, "method": "letters"}, "cannot stop thinking.*--method generate"),
        ("gpt-5.5-pro", OPENAI, {"thinking": None, "batch": True}, "Responses API"),
    ],
)
def test_what_cannot_work_is_refused_before_any_request(settings_of, model, api_url, options, reason):
    with pytest.raises(InputError, match=reason):
        settings_of(model, api_url, **{"thinking": "off"} | options)


def test_a_stated_effort_stays(settings_of):
    stated = {"reasoning_effort": "high", "top_p": 0.9}
    assert settings_of("gpt-6-luna", OPENAI, thinking="on", extra_body=stated).extra_body == stated


@pytest.mark.parametrize(
    ("files", "variables"),
    [
        ({"chat_template.jinja": AS_QWEN}, {"enable_thinking": False}),
        ({"tokenizer_config.json": json.dumps({"chat_template": AS_DEEPSEEK})}, {"thinking": False}),
        ({"chat_template.json": json.dumps({"chat_template": AS_SEED})}, {"thinking_budget": 0}),
        ({"config.json": json.dumps({"architectures": ["DeepseekV4ForCausalLM"]})}, {"enable_thinking": False}),
    ],
)
def test_a_local_template_gets_the_variable_that_it_reads(settings_of, folder_with, files, variables):
    stated = {"chat_template_kwargs": {"name": "Ada"}}
    settings = settings_of(folder_with(files), thinking="off", extra_body=stated)
    assert settings.extra_body == {"chat_template_kwargs": {"name": "Ada"} | variables}
    assert has_only_a_switch_added(settings, stated)
    assert not has_only_a_switch_added(settings, {})


@pytest.mark.parametrize(
    ("template", "reason"), [(AS_GPT_OSS, "has no switch"), ("", "has no switch"), ("{% if", "cannot be read")]
)
def test_a_local_template_without_a_switch_is_refused(settings_of, folder_with, template, reason):
    with pytest.raises(InputError, match=reason):
        settings_of(folder_with({"chat_template.jinja": template}), thinking="off")


def test_a_template_in_the_server_args_counts_in_place_of_the_models(settings_of, folder_with, tmp_path):
    folder = folder_with({"chat_template.jinja": AS_QWEN})
    (tmp_path / "other.jinja").write_text(AS_DEEPSEEK)
    settings = settings_of(folder, thinking="on", server_args=f"--chat-template {tmp_path}/other.jinja")
    assert settings.extra_body == {"chat_template_kwargs": {"thinking": True}}


@pytest.mark.parametrize("route", [("/tokenize", "tokens"), ("/apply-template", "prompt")])
def test_a_server_is_asked_for_its_switch_and_answers_from_a_field_by_hand_are_reused(evaluate, settings_of, route):
    by_hand = {"chat_template_kwargs": {"thinking": False}}
    with TemplateServer("thinking", *route) as server:
        url = server.url
        assert evaluate(api_url=url, limit=1, extra_body=by_hand).thinking is None
        assert evaluate(api_url=url, limit=1, thinking="off").asked == 0
        assert evaluate(api_url=url, limit=1, thinking="on").reused == 0
    # `merge` and `leaderboard` need the settings too, when the server may be gone.
    assert settings_of("m", url, thinking="off").extra_body == by_hand
    with pytest.raises(InputError, match="that the server is up"):
        settings_of("another", url, thinking="off")


def test_a_server_without_a_switch_and_an_unknown_endpoint_are_asked_nothing(evaluate, endpoint):
    with TemplateServer("unrelated") as server, pytest.raises(InputError, match="has no switch"):
        evaluate(api_url=server.url, thinking="off")
    with pytest.raises(InputError, match=r"knows no switch.*--extra-body"):
        evaluate(thinking="off")
    assert server.requests + server.probes == 0
    assert endpoint.requests + endpoint.probes == 0


def test_results_and_reports_say_the_setting(cli, flags, endpoint, store):
    endpoint.behaviour = reasoning_model()
    done = cli("run", *flags[2:], "--model", "gpt-6-luna", "--limit", 1, "--thinking", "off")
    assert "Thinking was off" in done.stdout
    assert cli("show", "latest", "--store", store, "--json").json()["thinking"] == "off"
    assert cli("runs", "--store", store, "--json").json()[0]["thinking"] == "off"
    run = open_run(open_store(str(store)), "latest")
    assert views.settings_of(run)["Thinking"] == "off"
    assert "--thinking off" in command_of(run)


def test_batches_and_written_requests_have_the_field(evaluate, endpoint, cli, flags, tmp_path):
    evaluate(model="openai/gpt-6-luna", thinking="off", batch=True, limit=1)
    assert {line["body"]["reasoning_effort"] for line in endpoint.submitted[0]} == {"none"}
    target = tmp_path / "requests.jsonl"
    cli("prompts", *flags[4:], "--model", "gpt-6-luna", "--thinking", "off", "--output", target)
    body = json.loads(target.read_text().splitlines()[0])["body"]
    assert body["reasoning_effort"] == "none"
    assert body["temperature"] == 0


@pytest.mark.parametrize("batch", [False, True])
def test_a_refused_field_stops_the_run_and_is_never_dropped(evaluate, endpoint, batch):
    bodies = []

    def refuse(body):
        bodies.append(body)
        return error(400, "Unsupported value: 'reasoning_effort' does not support 'none' with this model.")

    endpoint.behaviour = endpoint.probe_behaviour = lambda call: refuse(call.body)
    endpoint.respond = lambda _, line: refuse(line["body"])
    with pytest.raises(InputError, match=r"refuses to turn this model's thinking off.*without --thinking"):
        evaluate(model="gpt-7", thinking="off", batch=batch)
    assert {body.get("reasoning_effort") for body in bodies} == {"none"}


def test_an_endpoint_that_ignores_the_switch_gives_no_score(evaluate, endpoint, store):
    endpoint.behaviour = lambda _: completion("ANSWER: A", reasoning="Hm.")
    with pytest.raises(InputError, match="ignores the switch"):
        evaluate(model="deepseek-flash", thinking="off")
    endpoint.behaviour = None
    result = rolleval.resume(store=store)
    assert result.reused == 0
    assert result.benchmarks[FULL].answered == 60


@pytest.mark.parametrize(
    ("status", "words"),
    [
        (404, "This model is only supported in v1/responses and not in v1/chat/completions."),
        (404, "This is not a chat model and thus not supported in the v1/chat/completions endpoint."),
        (400, "The chatCompletion operation does not work with the specified model, o3-pro."),
    ],
)
def test_a_model_that_needs_the_responses_api_is_told_so(evaluate, endpoint, status, words):
    endpoint.behaviour = lambda _: error(status, words)
    with pytest.raises(InputError, match=r"needs the Responses API.*choose another --model"):
        evaluate()


def test_a_watch_file_has_it_in_a_matrix_and_the_form_overrides_it(tmp_path):
    path = tmp_path / "watch.toml"
    path.write_text(
        f'datasets = ["sample"]\n[[models]]\nmodel = "gpt-6-luna"\napi_url = "{OPENAI}"\n'
        'matrix.thinking = ["on", "off"]'
    )
    watch = read_watch(path)
    assert [model.config.thinking for model in watch.models] == ["on", "off"]
    assert schema_of(EvaluateForm, watch)["properties"]["thinking"]["enum"] == ["on", "off"]
    name = "gpt-6-luna thinking=on"
    assert model_for(EvaluateForm(model=name, thinking="off"), watch).config.thinking == "off"
    assert model_for(EvaluateForm(model=name, method="text"), watch).config.thinking is None
