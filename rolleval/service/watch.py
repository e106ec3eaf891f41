"""What a file of models says, once it is read: the models, their runs, and all that only the operator may decide."""

import re
import shlex
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from pydantic import SecretStr

from rolleval.config import (
    CostOptions,
    RunConfig,
    default_store,
    is_run_name,
    validated,
)
from rolleval.errors import InputError, did_you_mean
from rolleval.models.local.checkpoints import Checkpoint, TrainingStep, is_pattern
from rolleval.pipeline.attempt import Placement
from rolleval.runs.division import divided
from rolleval.service.watch_fields import ModelFields, NamedSecret, Secret, WatchFields, secret_at_hand
from rolleval.store.files import absolute_location


@dataclass(frozen=True)
class WatchedModel:
    name: str
    config: RunConfig
    """This config holds no API keys, which are among the `ModelFields`."""
    fields: ModelFields
    pattern: str | None = None
    """For a checkpoint, the name of the listed model that it is one of."""
    training_step: TrainingStep | None = None
    suffix: str = ""
    """The end of `name` and `pattern` that tells this from the model's other runs, such as " on arc"."""

    @property
    def row(self) -> str:
        """The name that all the model's runs have in a table."""
        return self.name.removesuffix(self.suffix)

    @property
    def listed_name(self) -> str:
        return (self.pattern or self.name).removesuffix(self.suffix)

    @property
    def series(self) -> str | None:
        """What this has in common with the runs that can use the same local server, if there may be any."""
        return self.listed_name if self.pattern or self.config.benchmarks else None

    @property
    def has_a_key_in_a_block(self) -> bool:
        return any(isinstance(key, NamedSecret) and key.kind == "block" for key in self._keys.values())

    @property
    def _keys(self) -> dict[str, Secret]:
        """The model's API keys. A secret that the file names for all is not needed by a model without an endpoint."""
        urls = {"api_key": self.config.api_url, "judge_api_key": self.config.judge_api_url}
        keys = {name: getattr(self.fields, name) for name in urls}
        return {name: key for name, key in keys.items() if isinstance(key, SecretStr) or (key and urls[name])}

    def config_with_keys(self, read: Callable[[Secret], SecretStr] = secret_at_hand) -> RunConfig:
        return self.config.model_copy(update={name: read(key) for name, key in self._keys.items()})

    def divided(self) -> list["WatchedModel"]:
        """Return the model once for each of its runs. All but the first are named after their datasets."""
        first, *others = divided(self.config)
        models = [replace(self, config=first)]
        for config in others:
            suffix = f" on {', '.join(config.datasets)}"
            models.append(replace(self, name=self.name + suffix, config=config, suffix=suffix))
        return models

    @property
    def pool(self) -> str | None:
        """The Prefect work pool on which the model is asked, if not in the process that plans its run."""
        return self.fields.pool

    @property
    def is_pattern(self) -> bool:
        return is_pattern(self.config.model, self.config.api_url)

    def at(self, checkpoint: Checkpoint) -> "WatchedModel":
        """Return one of the checkpoints that this model's pattern stands for."""
        matched = checkpoint.folder.removeprefix(_before_wildcards(self.config.model))
        name = f"{self.row}/{matched}" if self.fields.name else _before_wildcards(self.row) + matched
        config = self.config.model_copy(
            update={"model": checkpoint.folder} | run_name_setting(self.fields.name and name)
        )
        return WatchedModel(name + self.suffix, config, self.fields, self.name, checkpoint.training_step, self.suffix)


@dataclass(frozen=True)
class Watch:
    path: Path | None
    fields: WatchFields
    shared: Mapping[str, Any]
    """These settings stand at the top of the file, and the models inherit them."""
    models: list[WatchedModel]
    switches: Collection[str] = ()
    """Those of `json` and `dry_run` that the file sets."""

    @property
    def name(self) -> str:
        return self.fields.name

    @cached_property
    def divided(self) -> list[WatchedModel]:
        """The models, once for each of their runs."""
        return [part for model in self.models for part in model.divided()]

    @property
    def is_a_card(self) -> bool:
        """Whether `run` ends with the table of models by benchmarks."""
        return bool(self.fields.models or len(self.models) > 1 or self.models[0].config.benchmarks)

    @property
    def only_run(self) -> WatchedModel | None:
        """The model, if there is one with a single run that can be drafted before Prefect's server is up."""
        first, *others = self.divided
        is_series_in_a_card = first.is_pattern and self.is_a_card
        return None if others or is_series_in_a_card or first.has_a_key_in_a_block else first

    def listing_of(self, model: WatchedModel) -> tuple[str, str] | None:
        """Return the names by which `leaderboard` finds a model's run, if it came from a file."""
        return (self.name, model.row) if self.path else None

    @property
    def max_cost(self) -> float | None:
        """The cap of a whole `run`."""
        stated = {"max_cost": self.shared.get("max_cost")}
        return validated(CostOptions, stated, in_file=str(self.path)).max_cost

    @property
    def store(self) -> str:
        return absolute_location(self.shared["store"])

    @property
    def stores(self) -> list[str]:
        """The file's store, and those that some models have of their own."""
        return list(dict.fromkeys([self.store, *(absolute_location(model.config.store) for model in self.models)]))

    @property
    def pools(self) -> list[str]:
        return list(dict.fromkeys(model.pool for model in self.models if model.pool))

    def placement_of(self, model: WatchedModel) -> Placement | None:
        if not model.pool:
            return None
        return Placement(
            pool=model.pool,
            parts=model.fields.parts,
            wait_seconds=model.fields.pool_wait.total_seconds(),
            watch=self.name,
            model=model.listed_name,
            deploy_command=shlex.join(["rolleval", "deploy", str(self.path)]),
        )

    def without_pools(self) -> "Watch":
        """Return the file as it is for a process that asks its models itself."""
        models = [replace(model, fields=model.fields.model_copy(update={"pool": None})) for model in self.models]
        return replace(self, models=models)

    def chosen(self, names: Sequence[str]) -> list[WatchedModel]:
        """Return the models with these names, or all if none is named."""
        listed = [model.name for model in self.models]
        unknown = [name for name in names if name not in listed]
        if unknown:
            raise InputError(f"{self.path} lists no model {unknown[0]!r}{did_you_mean(unknown[0], listed)}")
        return [model for model in self.models if not names or model.name in names]


def without_a_file() -> Watch:
    return Watch(None, WatchFields(name="local"), {"store": default_store(), "datasets": ["sample"]}, [])


def run_name_setting(name: str | None) -> dict[str, str | None]:
    """Return the setting that gives runs a model's name, unless commands would take that for `latest` or an id."""
    return {"name": name if name and is_run_name(name) else None}


def _before_wildcards(pattern: str) -> str:
    """Return the folders with which a pattern begins, such as `out/` for `out/checkpoint-*`."""
    return re.sub(r"[^/]*[*?\[].*", "", pattern)
