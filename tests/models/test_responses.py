import json
import time
from email.utils import formatdate

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rolleval.models.dialect import Dialect, PromptNeeds
from rolleval.models.responses import Cause, Completion, Fault, interpret
from rolleval.store.manifest import Settings


def reply(message, finish_reason="stop", **rest):
    document = {"choices": [{"message": message, "finish_reason": finish_reason}], **rest}
    return interpret(200, {}, json.dumps(document).encode())


@pytest.mark.parametrize(
    ("message", "text", "reasoning"),
    [
        ({"content": None}, None, None),
        ({"content": ""}, "", None),
        ({"content": "B", "reasoning": "hm"}, "B", "hm"),
        ({"content": None, "reasoning_content": "hm"}, None, "hm"),
        ({"content": None, "refusal": "No."}, "No.", None),
        ({"content": [{"type": "text", "text": "ANSWER"}, {"type": "text", "text": ": B"}]}, "ANSWER: B", None),
        ({"content": [{"type": "thinking", "thinking": [{"type": "text", "text": "A?"}]}, {"text": "B"}]}, "B", "A?"),
        ({"content": "B \ud83d"}, "B ?", None),
    ],
)
def test_shapes_of_a_reply(message, text, reasoning):
    assert reply(message, usage={"completion_tokens": 2}) == Completion(text, reasoning, "stop", completion_tokens=2)


def test_tokens_and_the_served_model():
    usage = {"prompt_tokens": 9, "completion_tokens": 7, "completion_tokens_details": {"reasoning_tokens": 5}}
    completion = reply({"content": "B"}, usage=usage, model="m-0613", system_fingerprint="fp")
    assert completion == Completion("B", None, "stop", "m-0613", "fp", 9, 7, 5)


@pytest.mark.parametrize(
    ("status", "body", "cause"),
    [
        (200, {"error": {"message": "upstream failed"}}, Cause.TRANSIENT),
        (200, {"choices": None}, Cause.TRANSIENT),
        (200, {"choices": [{"message": {}, "finish_reason": None}]}, Cause.TRANSIENT),
        (503, {"error": "model is loading"}, Cause.OVERLOADED),
        (429, {"error": {"message": "You exceeded your current quota", "code": 429}}, Cause.THROTTLED),
        (429, {"error": {"message": "You exceeded your current quota", "code": "insufficient_quota"}}, Cause.QUOTA),
        (402, {}, Cause.QUOTA),
        (400, {"error": {"message": "Your credit balance is too low"}}, Cause.QUOTA),
        (401, {}, Cause.KEY),
        (403, {"error": {"message": "Project has no access"}}, Cause.KEY),
        (400, [{"error": {"message": "API key not valid."}}], Cause.KEY),
        (403, {"error": {"message": "Your input was flagged"}}, Cause.FILTERED),
        (404, {"error": {"message": "The model `x` does not exist."}}, Cause.MODEL),
        (400, {"detail": "Server is pinned to 'a'; requested 'x'."}, Cause.MODEL),
        (404, {"detail": "Not Found"}, Cause.URL),
        (400, {"error": {"message": "Too much", "code": "context_length_exceeded"}}, Cause.TOO_LONG),
        (
            400,
            {"detail": "The prompt has 9031 tokens, but the model takes at most 8192 (`--max-model-len`)."},
            Cause.TOO_LONG,
        ),
        (422, {"detail": [{"msg": "extra fields"}]}, Cause.REQUEST),
    ],
)
def test_causes(status, body, cause):
    assert interpret(status, {}, json.dumps(body).encode()).cause is cause


def test_retry_after_in_each_form():
    def wait(**headers):
        return interpret(429, {name.replace("_", "-"): value for name, value in headers.items()}, b"").retry_after

    assert [wait(retry_after="7"), wait(retry_after="7", retry_after_ms="250"), wait(retry_after="soon")] == [
        7,
        0.25,
        None,
    ]
    assert 3000 < wait(retry_after=formatdate(time.time() + 3600, usegmt=True)) <= 3600


NAMES = st.sampled_from(["choices", "message", "content", "usage", "error", "text", "finish_reason", "prompt_tokens"])
JSON = st.recursive(
    st.none() | st.integers() | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(NAMES, inner),
)


@given(st.sampled_from([200, 400, 500]), JSON.map(lambda value: json.dumps(value).encode()) | st.binary())
def test_any_body_is_a_completion_or_a_fault_with_printable_words(status, body):
    outcome = interpret(status, {}, body)
    assert isinstance(outcome, Completion) or (isinstance(outcome, Fault) and "\x1b" not in outcome.message)


@pytest.mark.parametrize(
    ("refusal", "for_this_prompt", "for_a_shorter_one"),
    [
        (
            "Unsupported parameter: 'max_tokens'. Use 'max_completion_tokens' instead.",
            *[{"max_completion_tokens": 8192}] * 2,
        ),
        (
            "max_tokens is too large: 8192. This model supports at most 4096 completion tokens",
            *[{"max_tokens": 4096}] * 2,
        ),
        ("Invalid max_tokens value, the valid range of max_tokens is [1, 2048]", *[{"max_tokens": 2048}] * 2),
        ("max_tokens: 8192 > 4096, which is the maximum allowed number of output tokens", *[{"max_tokens": 4096}] * 2),
        ("max_completion_tokens=8192 cannot be greater than max_model_len=max_total_tokens=4096.", {}, {}),
        (
            "maximum context length is 4096 tokens. You requested 8492 (300 in the messages, 8192 in the completion)",
            {},
            {},
        ),
        (
            "maximum context length is 8400 tokens. You requested 8492 (300 in the messages, 8192 in the completion)",
            {},
            {"max_tokens": 8192},
        ),
    ],
)
def test_the_length_limit_adapts_once(refusal, for_this_prompt, for_a_shorter_one):
    dialect = Dialect(Settings(temperature=0, max_tokens=8192, extra_body={}))
    assert dialect.adapt(refusal, dialect.settings_for(PromptNeeds(1000)), PromptNeeds(1000))
    assert dialect.settings_for(PromptNeeds(1000)) == {"temperature": 0, **for_this_prompt}
    assert dialect.settings_for(PromptNeeds(100)) == {"temperature": 0, **for_a_shorter_one}
    assert not dialect.adapt(refusal, dialect.settings_for(PromptNeeds(1000)), PromptNeeds(1000))


@pytest.mark.parametrize(
    "refusal",
    [
        "temperature must be at most 2",
        "maximum context length is 9000 tokens. You requested 18192 (10000 in the messages, 8192 in the completion)",
        "maximum context length is 9000 tokens. However, your messages resulted in 10000 tokens.",
    ],
)
def test_a_refusal_of_a_value_or_of_the_prompt_changes_nothing(refusal):
    dialect = Dialect(Settings(temperature=5, max_tokens=8192, extra_body={}))
    assert not dialect.adapt(refusal, dialect.settings_for(PromptNeeds(1000)), PromptNeeds(1000))
