"""Job parts and rolls join a run only if everything that bears on its score is the same."""

import pytest

from rolleval.config import RunConfig
from rolleval.pipeline.prepare import draft_run, new_run
from rolleval.service.roll_plan import claim_run
from rolleval.store import runs
from rolleval.store.manifest import run_digest
from testkit.vllm_stand_in import write_checkpoint


@pytest.fixture
def part(store):
    def part(index, **changes):
        usual = {"model": "m", "api_url": "http://127.0.0.1:9/v1", "datasets": ["sample"], "store": store}
        return new_run(RunConfig(**usual | changes, part=f"{index}/2")).id

    return part


@pytest.mark.parametrize(
    "change", [{"cutoff": "2025-01-01"}, {"max_tokens": 7}, {"limit": 1}, {"rotate": True}, {"fresh": True}], ids=str
)
def test_a_part_with_another_setting_begins_another_run(part, change):
    first = part(1)
    other = part(2, **change)
    assert other != first
    assert part(1, **change) == other


def test_a_part_with_other_limits_joins(part):
    assert part(1) == part(2, concurrency=4, price=[1, 2])


def test_a_roll_finds_a_folders_run_that_was_claimed_without_its_step(store, tmp_path):
    folder = write_checkpoint(tmp_path / "checkpoint-5", 5, 50)
    config = RunConfig(model=str(folder), backend="vllm", datasets=["sample"], store=store)
    first = draft_run(config, will_ask=False)
    assert first.manifest.model.step == 5
    runs.claim(first.store, run_digest(first.manifest, without={"step"}), 0, first.manifest)
    assert claim_run(first.store, draft_run(config, will_ask=False).manifest).run_id == first.id
