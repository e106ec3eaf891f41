"""A peer's side of `bench.gpu` or `bench.likelihood`. It runs in vLLM's environment, without rolleval.

python vllm_peer.py offline JOB.json
python vllm_peer.py lm-eval-likelihood JOB.json RESULT.json
"""

import json
import signal
import sys
import time
from pathlib import Path
from typing import Any


def offline(job: dict[str, Any]) -> None:
    """Time `LLM.chat` on each batch of chats, and stay until stopped.

    Files in the working folder tell how far it is: it writes `loaded`, waits for `go`, and writes one for each batch.
    """
    from vllm import LLM, SamplingParams

    model = LLM(job["model"], **job["engine"])
    Path("loaded").touch()
    while not Path("go").exists():
        time.sleep(0.1)
    for name, batch in job["batches"].items():
        started = time.monotonic()
        outputs = model.chat(batch["chats"], SamplingParams(temperature=0, **batch["settings"]), use_tqdm=False)
        measured = {
            "seconds": time.monotonic() - started,
            "rows": len(outputs),
            "prompt_tokens": sum(len(output.prompt_token_ids) for output in outputs),
        }
        Path("unfinished").write_text(json.dumps(measured))
        Path("unfinished").rename(name)
    signal.pause()


def lm_eval_likelihood(job: dict[str, Any]) -> dict[str, tuple[float, list[float]]]:
    from lm_eval.api.instance import Instance
    from lm_eval.models.vllm_causallms import VLLM

    model = VLLM(job["model"], batch_size="auto", **job["engine"])
    measured = {}
    for method, pairs in job["pairs"].items():
        started = time.monotonic()
        scores = model.loglikelihood([Instance("loglikelihood", {}, tuple(pair), n) for n, pair in enumerate(pairs)])
        measured[method] = (time.monotonic() - started, [logprob for logprob, _ in scores])
    return measured


if __name__ == "__main__":
    given_job = json.loads(Path(sys.argv[2]).read_text())
    if sys.argv[1] == "offline":
        offline(given_job)
    else:
        Path(sys.argv[3]).write_text(json.dumps(lm_eval_likelihood(given_job)))
