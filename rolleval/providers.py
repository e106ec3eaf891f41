"""What is known of each provider's responses, as data. Every entry names where it comes from.

Where one provider's wording stands, the patterns also allow its usual paraphrases.
"""

import re
from collections.abc import Mapping
from enum import Enum, auto
from functools import lru_cache
from typing import Any, NamedTuple


class Finish(Enum):
    """What a `finish_reason` says about a reply."""

    GOOD = auto()
    CUT = auto()
    FILTERED = auto()
    FAILED = auto()
    UNKNOWN = auto()


class Fact(NamedTuple):
    pattern: str
    source: str


def _any_of(*facts: Fact) -> re.Pattern[str]:
    return re.compile("|".join(f"(?:{fact.pattern})" for fact in facts), re.I)


_OPENAI = "OpenAI's API reference and error guide"
_LITELLM_FINISHES = "LiteLLM 1.108, which lists them by provider in litellm_core_utils/core_helpers.py"
_LITELLM_SEEN = "LiteLLM 1.108, as run in tests/models/test_litellm.py"
_REPORTS = "responses quoted in public bug reports"

_FINISHES = {
    Finish.GOOD: _any_of(
        Fact("stop|tool_calls|function_call", _OPENAI),
        Fact("end_turn|stop_sequence|tool_use|complete|tool_call|eos|eos_token", _LITELLM_FINISHES),
        Fact("completed", "OpenRouter's recorded responses, as the native reason of OpenAI's models"),
    ),
    Finish.CUT: _any_of(
        Fact("length", _OPENAI),
        Fact("max_tokens", _LITELLM_FINISHES),
        Fact("model_length", "Mistral's API reference"),
        Fact("model_context_window_exceeded", "Anthropic's guide to stop reasons"),
        Fact("repetition", "vLLM 0.32, v1/engine/__init__.py"),
    ),
    Finish.FILTERED: _any_of(
        Fact(".*content.?(filter|policy).*|.*moderat.*", f"{_OPENAI}. Gemini adds its own reason after a colon"),
        Fact(".*(safety|recitation|prohibited|block.?list|blocked|guardrail|toxic).*", _LITELLM_FINISHES),
        Fact("spii|language|refusal|sensitive", _LITELLM_FINISHES),
        Fact("black.?list", "GigaChat's API reference"),
    ),
    Finish.FAILED: _any_of(
        Fact("abort|error", "vLLM 0.32, v1/engine/__init__.py"),
        Fact("insufficient_system_resource", "DeepSeek's API reference"),
        Fact("network_error|malformed_response", _LITELLM_FINISHES),
    ),
}


@lru_cache(maxsize=256)
def finish_of(reason: str | None) -> Finish:
    """Classify a finish reason. Some servers give none at all, which says nothing against a reply."""
    if not reason:
        return Finish.GOOD
    return next((finish for finish, known in _FINISHES.items() if known.fullmatch(reason.strip())), Finish.UNKNOWN)


THROTTLED_AS_QUOTA = _any_of(
    Fact(r"error-code#(token|rate)-limit|allocated quota exceeded", "DashScope's list of error codes"),
)
"""These limits a minute come with the code of a spent quota."""

SPENT = _any_of(
    Fact("insufficient_quota|billing_hard_limit|billing_not_active", _OPENAI),
    Fact(
        r"credit balance is too low|reached your .{0,20}usage limit|spend(ing)?.?(limit|cap)", f"Anthropic, {_REPORTS}"
    ),
    Fact(
        r"insufficient.(credits?|balance|funds)|out of credits|key limit exceeded",
        f"DeepSeek and OpenRouter, {_REPORTS}",
    ),
    Fact(r"arrearage|exceeded_current_quota|all available credits", f"DashScope, Kimi and xAI, {_REPORTS}"),
    Fact(
        r"(?<!thinking.)(?<!token.)budget.{0,10}(exceeded|exhausted)|(exceeded|crossed|over).{0,6}budget(?!_tokens)",
        "LiteLLM 1.108, proxy/auth/auth_checks.py and router_strategy/budget_limiter.py",
    ),
)

DAILY_LIMIT = _any_of(
    Fact(r"per.?(day|month)|\b(daily|monthly).{0,20}(limit|quota)", f"Gemini, Groq and OpenRouter, {_REPORTS}"),
)
"""A 429 with these words does not pass soon, unless the response says when it does."""

BAD_KEY = _any_of(
    Fact(r"(invalid|incorrect).(x-)?api.?key", _OPENAI),
    Fact(r"api.?key (is )?(not valid|invalid|expired)", f"Gemini, {_REPORTS}"),
    Fact("no_db_connection", f"{_LITELLM_SEEN}: without a database, its 400 for any key but the master key"),
)

NO_ACCESS = _any_of(
    Fact(r"(no|not have) access|unsupported_country|deactivated", _OPENAI),
    # LiteLLM labels every 403 that it passes on as a permission_error or a PermissionDeniedError.
    Fact("permission(?!_error|DeniedError)", _OPENAI),
    Fact("not allowed to access model", "LiteLLM 1.108, proxy/auth/auth_checks.py"),
    Fact(r"\b(api.?key|token|credentials?)\b.{0,40}(expired|invalid|revoked|missing|disabled)|authenticat", _REPORTS),
)
"""With these words a 403 is about the account. Without them it may be about one row."""

UNKNOWN_MODEL = _any_of(
    Fact(r"model_not_found|model\b.{0,120}\b(not exist|not found)", _OPENAI),
    Fact("(unknown|invalid|no such|unsupported) model|not a valid model", f"gateways, {_REPORTS}"),
    Fact("server is pinned to", "transformers 5, cli/serving"),
)

TOO_LONG = _any_of(
    Fact("context.(length|window|size)|too (long|large|many tokens)|token limit", f"{_OPENAI}; llama.cpp's server"),
    Fact("max.model.len|maximum (model|prompt) length", "vLLM 0.32"),
)

FILTERED = _any_of(
    Fact("content.?(filter|policy|management)|invalid_prompt", f"OpenAI and Azure, {_REPORTS}"),
    Fact("moderation|flagged", "OpenRouter's guide to errors"),
    Fact("inappropriate|data_?inspection_?failed", "DashScope's list of error codes"),
    Fact("content exists risk|prohibited_content|blockReason|guardrail", f"DeepSeek, Gemini and gateways, {_REPORTS}"),
)

NO_CHAT_TEMPLATE = _any_of(
    Fact("chat.template is (not set|no longer allowed)|(not have a|has no) chat.template", "vLLM and transformers"),
)

LIMIT_USED_UP = _any_of(
    Fact("could not finish the message because max_tokens", f"OpenAI, {_REPORTS}"),
)
"""This refusal stands for a reply whose thinking took all of `max_tokens`."""

# The following patterns read refusals of a setting. A group catches a number of tokens.

TEMPERATURE_REFUSED = _any_of(
    Fact("unsupported|not support|only the default|unrecognized", f"OpenAI, {_REPORTS}"),
    Fact(r"not allowed|deprecated|only \S+ is allowed|may only be set to", f"Anthropic and Kimi, {_REPORTS}"),
)

FIELD_REFUSED = _any_of(
    Fact("unsupported|not support|not allowed|deprecated|unrecognized", f"OpenAI and Azure, {_REPORTS}"),
)

STREAM_ONLY = _any_of(
    Fact("only supports? stream|stream(ing)? (is required|must be)", f"DashScope and Anthropic, {_REPORTS}"),
)

ABOUT_REPLY_LENGTH = _any_of(
    Fact("max_(completion_|new_|output_)?tokens|(in|for) the (completion|output)|output tokens", "all of those below"),
)

CONTEXT_TOKENS = _any_of(
    Fact(r"context (?:length|window|limit)(?: is| of)?(?: only)? ?\(?(\d+)", "OpenAI, SGLang and vLLM 0.32"),
    Fact(r"max_model_len=(?:max_total_tokens=)?(\d+)", "vLLM 0.32"),
    Fact(r"max_new_tokens`? must be <= ?(\d+)", f"Together, {_REPORTS}"),
)

PROMPT_TOKENS = _any_of(
    Fact(r"(\d+) (?:in the messages|tokens from the input|input tokens)|resulted in (\d+)", "OpenAI, SGLang and vLLM"),
    Fact(r"(\d+) (?:of text input|`inputs` tokens)", f"OpenRouter and Together, {_REPORTS}"),
)

MOST_REPLY_TOKENS = _any_of(
    Fact(r"(?:at most|less than or equal to|<=|maximum (?:value )?(?:is|of)) ?`?(\d+)", f"OpenAI and Groq, {_REPORTS}"),
    Fact(r"\d > (\d+)", f"Anthropic, {_REPORTS}"),
    Fact(r"range of max_tokens (?:is|should be) \[1, ?(\d+)", f"DeepSeek and DashScope, {_REPORTS}"),
)

OVER_A_MINUTES_TOKENS = _any_of(
    Fact(r"too large.{0,200}per min.{0,20}Limit (\d+), Requested (\d+)", f"Groq and OpenAI, {_REPORTS}"),
)
"""One request, with its `max_tokens`, is larger than the limit for a whole minute."""

BATCH_QUEUE_FULL = _any_of(
    Fact("token_limit_exceeded|enqueued token", "OpenAI's and Azure's guides to the Batch API"),
)

BATCH_QUEUE_TOKENS = _any_of(
    Fact(r"limit(?: of|:)? \(?(\d[\d,]*)\)? enqueued tokens", f"OpenAI, {_REPORTS}"),
)


class RateHeaders(NamedTuple):
    """The names of the headers about a limit a minute, with `{}` for `limit`, `remaining` or `reset`."""

    requests: str
    tokens: str
    source: str


RATE_HEADERS = (
    RateHeaders("x-ratelimit-{}-requests", "x-ratelimit-{}-tokens", "OpenAI's, Azure's and Groq's guides to limits"),
    RateHeaders("anthropic-ratelimit-requests-{}", "anthropic-ratelimit-tokens-{}", "Anthropic's guide to limits"),
    RateHeaders("x-ratelimit-{}-requests-minute", "x-ratelimit-{}-tokens-minute", "Cerebras's guide to limits"),
)

FORMER_HOSTS = {"api.together.ai": "api.together.xyz"}
"""The earlier address of an API that has moved, by its SDK. genai-prices 0.4 knows only that one."""

DEAREST_ACCOUNT_TIER = "priority"
"""By OpenAI's API reference, a request that names no `service_tier` gets its project's, which may be this one."""

IGNORES_TEMPERATURE_IN_THINKING = _any_of(
    Fact(r"api\.deepseek\.com|deepseek-(chat|reasoner|(v\d+-)?(flash|pro))", "DeepSeek's guide to thinking mode"),
)
"""This matches the whole of a host, or of a name by which a gateway reaches that host's models."""

PASSED_ON_PREFIX = "llm_provider-"
"""LiteLLM 1.108 puts this before the names of a provider's headers, and of its own rate limit's `retry-after`."""

KEY_PREFIXES = ("sk-", "sk_", "pk-", "key-", "gsk_", "hf_", "xai-", "nvapi-", "AIza", "eyJ")
"""API keys start like this, by their providers' examples. The last is how any JSON Web Token starts."""


KEY_HEADERS = ("authorization", "api-key", "x-api-key", "x-goog-api-key")
"""An API key goes in these headers at OpenAI, Azure, Anthropic and Google."""

RESPONSES_API_ONLY = _any_of(
    Fact(r"only supported in (/?v1/responses|the responses api)|is not a chat model", f"OpenAI, {_REPORTS}"),
    Fact("chatCompletion operation does not work with", f"Azure, {_REPORTS}"),
)

OPENAI_HOSTS = r"(\w+\.)?api\.openai\.com"

RESPONSES_API_MODELS = _any_of(
    Fact(
        r"(o\d|gpt-[\d.]+)-pro(-[\d-]+)?|(gpt-[\d.]+-)?codex.*|.*-deep-research.*|computer-use-preview.*",
        "ResponsesModel in openai 3.76, as far as LiteLLM 1.108's list of models agrees",
    ),
)
"""These models have no `/chat/completions` at OpenAI. A gateway may give them one."""

LOGPROBS_NEED_NO_REASONING = _any_of(
    Fact(r"'logprobs' is not supported with this model|not allowed to request logprobs", f"OpenAI, {_REPORTS}"),
    Fact(r"'top_logprobs': must be less than", f"OpenAI, {_REPORTS}. It may hide the refusal above"),
    Fact(
        "only supports logprobs.{0,40}when reasoning_effort", "LiteLLM 1.108, llms/openai/chat/gpt_5_transformation.py"
    ),
)

THINKING_REFUSED = _any_of(
    Fact("reasoning.effort|'none' is not supported", f"OpenAI, {_REPORTS}"),
    Fact("reasoning is mandatory", f"OpenRouter, {_REPORTS}"),
    Fact("thinking|chat_template_kwargs", f"Anthropic, Gemini, Ollama and gateways, {_REPORTS}"),
)


class Switch(NamedTuple):
    """The request fields that make some models think, and those that stop them. None says that there is no way."""

    models: str
    """A pattern for the whole of a model's name."""
    on: Mapping[str, Any] | None
    off: Mapping[str, Any] | None
    source: str


class ThinkingApi(NamedTuple):
    hosts: str
    """A pattern for the whole of a URL's host and port."""
    own_models: str
    """A pattern for the names that mean this API behind a gateway too."""
    switches: tuple[Switch, ...]
    """The first that fits a model applies. The last fits any, and the API refuses it for a model that lacks it."""

    def switch_for(self, model: str) -> Switch:
        return next(switch for switch in self.switches if re.fullmatch(switch.models, model, re.S))


NO_REASONING = {"reasoning_effort": "none"}
_SOME_REASONING = {"reasoning_effort": "medium"}
_DISABLED = {"thinking": {"type": "disabled"}}
_LITELLM_MODELS = "LiteLLM 1.108's list of models"
_GEMINI = "Gemini's guide to OpenAI compatibility"
_ANTHROPIC = "Anthropic's guides to thinking and to OpenAI compatibility"

THINKING_APIS = (
    ThinkingApi(
        rf"{OPENAI_HOSTS}|.+\.(openai|cognitiveservices|services\.ai)\.azure\.com",
        r"(ft:)?(gpt-\d|o\d\b|chatgpt-).*",
        (
            Switch(r"(ft:)?(gpt-[34]|chatgpt-).*", None, None, _OPENAI),
            Switch(r"(ft:)?(o\d\b.*|gpt-5(-mini|-nano)?(-[\d-]+)?)", _SOME_REASONING, None, _OPENAI),
            Switch(r"gpt-6[\d.]*-astra.*|gpt-6\.1-sol.*", _SOME_REASONING, None, _LITELLM_MODELS),
            Switch(".*", _SOME_REASONING, NO_REASONING, _OPENAI),
        ),
    ),
    ThinkingApi(
        r"api\.anthropic\.com",
        "claude-.*",
        (
            Switch("claude-(fable|mythos|(opus|sonnet)-5-5).*", {}, None, _LITELLM_MODELS),
            Switch(
                r"claude-(3-7-.*|\w+-4(-[015])?(-\d{8})?)",
                {"thinking": {"type": "enabled", "budget_tokens": 4096}},
                _DISABLED,
                _ANTHROPIC,
            ),
            Switch("claude-3.*", None, None, _ANTHROPIC),
            Switch(".*", {"thinking": {"type": "adaptive"}}, _DISABLED, _ANTHROPIC),
        ),
    ),
    ThinkingApi(
        r"generativelanguage\.googleapis\.com",
        "gemini-.*",
        (
            Switch(r"(models/)?gemini-(2\.5-pro|[34]|\w+(-lite)?-latest).*", _SOME_REASONING, None, _GEMINI),
            Switch(".*", _SOME_REASONING, NO_REASONING, _GEMINI),
        ),
    ),
    ThinkingApi(
        r"api\.deepseek\.com",
        r"deepseek-(chat|reasoner|(v\d+-)?(flash|pro))",
        (Switch(".*", {"thinking": {"type": "enabled"}}, _DISABLED, "DeepSeek's guide to thinking mode"),),
    ),
    ThinkingApi(
        r"openrouter\.ai|api\.together\.(ai|xyz)",
        "",
        (
            Switch(r"(?i:.*/(gpt-oss|deepseek-r1).*)", {}, None, "OpenRouter's list of models, as `mandatory`"),
            Switch(
                ".*",
                {"reasoning": {"enabled": True}},
                {"reasoning": {"enabled": False}},
                f"OpenRouter's guide to reasoning tokens; Together, {_REPORTS}",
            ),
        ),
    ),
    ThinkingApi(
        r".+:11434|ollama\.com",
        "",
        (
            Switch("gpt-oss.*", _SOME_REASONING, None, f"Ollama, {_REPORTS}"),
            Switch(".*", _SOME_REASONING, NO_REASONING, f"Ollama, {_REPORTS}"),
        ),
    ),
)

GATEWAY_PREFIX = re.compile("^(openai|azure|anthropic|gemini|deepseek)/")
"""LiteLLM 1.108 puts the provider before a model's name."""

TEMPLATE_FIELD = "chat_template_kwargs"


def _template_switch(variable: str, on: object, off: object, source: str) -> Switch:
    return Switch(".*", {TEMPLATE_FIELD: {variable: on}}, {TEMPLATE_FIELD: {variable: off}}, source)


TEMPLATE_SWITCHES = (
    _template_switch("enable_thinking", True, False, "Qwen3, Gemma 4, GLM and Nemotron, by vLLM 0.36's parsers"),
    _template_switch("thinking", True, False, "DeepSeek V3.1 and Kimi K2.5, by vLLM 0.36's parsers"),
    _template_switch("thinking_mode", "enabled", "disabled", "MiniMax M3, by vLLM 0.36's parser"),
    _template_switch("thinking_budget", -1, 0, "Seed-OSS's chat template"),
)

SWITCHED_BY_VLLM = _any_of(
    Fact(r"(DeepseekV(32|41?)|KimiK31?|Qwen4Moe)For\w+", "vLLM 0.36, config/model.py, renderers/ and tokenizers/"),
)
"""vLLM writes the prompts of these architectures in code of its own, which takes `enable_thinking`."""

TEMPLATE_ROUTES = (("/tokenize", "tokens"), ("/apply-template", "prompt"))
"""vLLM and llama.cpp apply their chat templates at these routes, and return the prompt in these fields."""

THINKING_FIELDS = (
    ("reasoning_effort",),
    ("enable_thinking",),
    ("thinking", "type"),
    ("reasoning", "enabled"),
    ("reasoning", "effort"),
    ("reasoning", "max_tokens"),
    ("extra_body", "google", "thinking_config", "thinking_budget"),
    ("extra_body", "google", "thinking_config", "thinking_level"),
    (TEMPLATE_FIELD, "enable_thinking"),
    (TEMPLATE_FIELD, "thinking"),
    (TEMPLATE_FIELD, "thinking_mode"),
    (TEMPLATE_FIELD, "thinking_budget"),
    (TEMPLATE_FIELD, "reasoning_effort"),
)
"""The places where a request to any of the above, or to DashScope, says whether the model thinks."""

THINKING_OFF_VALUES = (False, 0, "none", "disabled")
