"""Keep the results of `bench.gpu` as they arrive, and set them against the targets."""

from collections.abc import Mapping
from pathlib import Path
from typing import Literal, NamedTuple

from pydantic import BaseModel

_SHARE_OF_OFFLINE = 98
_BUSY_PERCENT = 90
_SMALL_MODEL_ROWS_A_SECOND = 1000
_SECONDS_BETWEEN_CHECKPOINTS = 15


class Machine(BaseModel):
    gpu: str | None
    cores: int
    vllm: str

    def __str__(self) -> str:
        return f"{self.gpu or 'No GPU'}, {self.cores} cores, vLLM {self.vllm}"


class Result(BaseModel):
    """Rows timed from the first request to the last reply, or a wait, which has no rows."""

    name: str
    seconds: float
    rows: int = 0
    prompt_tokens: int = 0
    busy_percent: float | None = None

    def __str__(self) -> str:
        line = f"{self.name:<28}{self.seconds:7.1f} s"
        if self.rows:
            line += f"{self.rows / self.seconds:9.1f} rows/s, {self.rows:,} rows"
            line += f" of {self.prompt_tokens / self.rows:.0f} tokens"
        if self.busy_percent is not None:
            line += f", {self.busy_percent:.0f}% busy"
        return line


class _Line(BaseModel):
    machine: Machine
    result: Result


class Results:
    """A file that several commands may add to. Only the results of one kind of machine are compared."""

    def __init__(self, path: Path, machine: Machine) -> None:
        self._path = path
        self._machine = machine
        path.touch()
        lines = map(_Line.model_validate_json, path.read_text().splitlines())
        self.by_name = {line.result.name: line.result for line in lines if line.machine == machine}

    def add(self, result: Result) -> None:
        self.by_name[result.name] = result
        with self._path.open("a") as file:
            print(_Line(machine=self._machine, result=result).model_dump_json(), file=file)
        print(f"  {result}", flush=True)


class Verdict(NamedTuple):
    state: Literal["met", "MISSED", "unmeasured"]
    target: str
    figure: float | None

    def __str__(self) -> str:
        figure = "" if self.figure is None else f": {self.figure:,.1f}"
        return f"{self.state:<12}{self.target}{figure}"


def verdicts(results: Mapping[str, Result], machine: Machine) -> list[Verdict]:
    """Judge every target. The targets are for a GPU, so no figure from another machine counts."""
    counted = results if machine.gpu else {}

    def judge(target: str, figure: float | None, least: float = 0, most: float = float("inf")) -> Verdict:
        if figure is None:
            return Verdict("unmeasured", target, None)
        return Verdict("met" if least <= figure <= most else "MISSED", target, figure)

    def rate(name: str) -> float | None:
        return counted[name].rows / counted[name].seconds if name in counted else None

    judged = []
    for name in ("135m generate", "135m letters", "1b generate", "8b generate"):
        ours = rate(name)
        offline = rate(f"{name}, offline")
        share = 100 * ours / offline if ours and offline else None
        judged.append(judge(f"{name}, at least {_SHARE_OF_OFFLINE}% of offline vLLM", share, least=_SHARE_OF_OFFLINE))
    for name in ("1b generate", "8b generate", "8b text", "8b text, adapter"):
        busy = counted[name].busy_percent if name in counted else None
        judged.append(judge(f"{name}, at least {_BUSY_PERCENT}% busy", busy, least=_BUSY_PERCENT))
    target = f"135m generate, at least {_SMALL_MODEL_ROWS_A_SECOND:,} rows a second"
    judged.append(judge(target, rate("135m generate"), least=_SMALL_MODEL_ROWS_A_SECOND))
    gap = counted.get("1b between checkpoints")
    target = f"1b, at most {_SECONDS_BETWEEN_CHECKPOINTS} s between checkpoints"
    judged.append(judge(target, gap.seconds if gap else None, most=_SECONDS_BETWEEN_CHECKPOINTS))
    return judged
