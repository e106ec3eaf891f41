"""The three Parquet schemas. Columns may be added; none is ever removed or given a new meaning."""

import pyarrow as pa

_TIME = pa.timestamp("us", tz="UTC")
_TOKENS = [
    ("prompt_tokens", pa.int64()),
    ("completion_tokens", pa.int64()),
    ("reasoning_tokens", pa.int64()),
    ("cached_tokens", pa.int64()),
]

ROWS = pa.schema(
    [
        ("row_id", pa.int64()),
        ("row_hash", pa.string()),
        ("instruction", pa.string()),
        ("inputs", pa.string()),
        ("letters", pa.string()),
        ("target", pa.string()),
        ("meta", pa.string()),
    ]
)

ANSWERS = pa.schema(
    [
        ("key", pa.string()),
        ("answer_id", pa.string()),
        ("outcome", pa.string()),
        ("reply", pa.string()),
        ("reasoning", pa.string()),
        ("finish_reason", pa.string()),
        ("error", pa.string()),
        ("served_model", pa.string()),
        ("system_fingerprint", pa.string()),
        *_TOKENS,
        ("kind", pa.string()),
        ("settings", pa.string()),
        ("sent", pa.string()),
        ("repeat", pa.int32()),
        ("epoch", pa.int32()),
        ("run_id", pa.string()),
        ("created_at", _TIME),
        ("seconds", pa.float32()),
        ("attempts", pa.int32()),
        ("batch_id", pa.string()),
        ("copied_from", pa.string()),
    ]
)

SAMPLES = pa.schema(
    [
        ("benchmark", pa.string()),
        ("subset", pa.string()),
        ("row_id", pa.int64()),
        ("row_hash", pa.string()),
        ("repeat", pa.int32()),
        ("groups", pa.string()),
        ("prompt", pa.string()),
        ("reply", pa.string()),
        ("reasoning", pa.string()),
        ("answer", pa.string()),
        ("target", pa.string()),
        ("status", pa.string()),
        ("acc", pa.float64()),
        ("exact_match", pa.float64()),
        ("finish_reason", pa.string()),
        ("error", pa.string()),
        *_TOKENS,
        ("key", pa.string()),
        ("answer_id", pa.string()),
        ("protocol", pa.string()),
        ("place", pa.int64()),
        ("rotation", pa.int32()),
        ("judge_status", pa.string()),
        ("judge_score", pa.float64()),
        ("judge_reply", pa.string()),
        ("judge_answer_id", pa.string()),
    ]
)
