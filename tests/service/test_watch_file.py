import pytest

from rolleval.service.watch_file import read_watch
from tests.support import FULL, ROOT


def test_models_inherit_and_override(watch, tmp_path, folder):
    models = [
        {"model": "a", "temperature": 1, "api_key": {"env": "KEY"}},
        {"model": "a", "name": "a, on RUBIN", "datasets": ["rubin"], "data": {"rubin": "mera"}},
        {"model": "model", "api_url": ""},
    ]
    path = watch(*models, max_tokens=9, dtype="float32", refresh="30d", schedule="@daily", timezone="Asia/Tokyo")
    read = read_watch(path)
    first, second, local = read.models
    assert (read.name, read.fields.schedule.cron, read.fields.schedule.timezone) == ("team", "0 0 * * *", "Asia/Tokyo")
    assert (first.config.temperature, first.config.max_tokens, first.fields.refresh.days) == (1, 9, 30)
    assert (str(first.fields.api_key), first.config.api_key, first.config.dtype) == ("env:KEY", None, "auto")
    assert (second.name, second.config.data) == ("a, on RUBIN", {"rubin": str(tmp_path / "mera")})
    assert (local.config.model, local.config.api_url, local.config.dtype) == (str(folder), None, "float32")


@pytest.mark.parametrize(
    ("models", "top", "message"),
    [
        (["m"], {"schedule": "0 6 * *"}, "schedule.cron is not a cron line"),
        (["m"], {"schedule": "0 0 30 2 *"}, "schedule.cron is not a cron line"),
        (["m"], {"schedule": "0 6 * * *", "timezone": "../Mars"}, "schedule.timezone is not a time zone"),
        (["m"], {"timezone": "UTC"}, "timezone needs a schedule"),
        (["m"], {"shedule": "@daily"}, "shedule is not a setting (did you mean schedule?)"),
        (["m"], {"fresh": True}, "fresh would pay for every row at every roll"),
        (["m"], {"models": []}, "lists no model"),
        (["m"], {"name": "My Team"}, "name must be up to 40 small Latin letters"),
        (["m"], {"notify": {"webhook": "hunter2"}}, "notify.webhook must be a URL"),
        (["m"], {"notify": {"on": ["drop"]}}, "notify needs a block or a webhook"),
        (["m"], {"datasets": ["arxivrolbench", FULL]}, "model 1: there is no dataset 'arxivrolbench'"),
        (["m", "m"], {}, "lists m twice"),
        (["m", {"model": "n", "refresh": 30}], {}, "model 2: refresh must be a number with s, m, h, d or w"),
        ([{"model": "m", "api_key": {"file": "hunter2"}}], {}, "model 1: api_key must name a secret"),
        ([{"model": "m", "schedule": "@daily"}], {}, "model 1: schedule belongs at the top"),
        ([{"max_tokens": 5}], {}, "model 1: model is required"),
    ],
)
@pytest.mark.parametrize("command", ["roll", "serve", "deploy"])
def test_a_mistake_is_one_message_before_anything_starts(cli, watch, store, command, models, top, message):
    done = cli(command, watch(*models, **top))
    assert (done.returncode, done.stdout, store.exists()) == (2, "", False)
    assert message in done.stderr
    assert "team.toml" in done.stderr
    assert "hunter2" not in done.stderr


def test_only_a_snapshot_table_adds_home_built_rows_to_every_model(watch, store):
    model, name = {"model": "m", "datasets": ["rubin"]}, "arxivrollbench_homebuilt"
    assert read_watch(watch(model, data={name: "own"})).models[0].config.datasets == ["rubin"]
    config = read_watch(watch(model, snapshot={})).models[0].config
    assert (config.datasets, config.data) == (["rubin", name], {name: f"{store}/snapshots/team/rows"})


def test_every_example_reads():
    examples = [*(ROOT / "deployments" / "examples").glob("*.toml"), *(ROOT / "infra").rglob("watch.toml")]
    assert len(examples) >= 5
    assert all(read_watch(path).models for path in examples)
