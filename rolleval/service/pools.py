"""Read the definition of a Prefect work pool, which is one of those in `deployments/` or a user's file."""

from pathlib import Path
from typing import Annotated, Any

import orjson
import yaml
from pydantic import AfterValidator, Field

from rolleval.config import Options, validated
from rolleval.datasets.text_files import read_text
from rolleval.errors import InputError, did_you_mean
from rolleval.text import excerpt

_FOLDER = Path(__file__).parents[1] / "deployments"
_BUILT_IN = {"process": "process-pool.yaml", "kubernetes": "kubernetes-gpu-pool.yaml", "slurm": "slurm-pool.yaml"}


def _json_only(configuration: dict[str, Any]) -> dict[str, Any]:
    try:
        orjson.dumps(configuration)
    except TypeError as error:
        raise ValueError(f"must hold only what JSON can: {error}") from None
    return configuration


class Pool(Options):
    type: str
    description: str = ""
    concurrency_limit: int | None = Field(default=None, ge=1, le=10_000)
    watch_file: str | None = None
    """The pool's flow runs find the watch file at this path. Without it, they look where the file is now."""
    job_configuration: Annotated[dict[str, Any], AfterValidator(_json_only)] = {}

    def with_image(self, image: str) -> "Pool":
        pool = self.model_copy(deep=True)
        try:
            pool.job_configuration["job_manifest"]["spec"]["template"]["spec"]["containers"][0]["image"] = image
        except (LookupError, TypeError):
            raise InputError("--image applies only to a Kubernetes pool") from None
        return pool

    def with_flags(self, image: str | None, watch_file: str | None) -> "Pool":
        """Apply what `rolleval deploy` was given for all its pools, of which only some may have an image."""
        pool = self.with_image(image) if image and self.type == "kubernetes" else self
        return pool.model_copy(update={"watch_file": watch_file or pool.watch_file})

    def job_template(self, environment: dict[str, str]) -> dict[str, Any]:
        """Make a job template without job variables, since a form could set the command or environment through them."""
        configuration = {**self.job_configuration, "env": environment | self.job_configuration.get("env", {})}
        variables = {"type": "object", "properties": {}, "additionalProperties": False}
        return {"job_configuration": configuration, "variables": variables}


def definition_for(name: str, beside: Path) -> Pool:
    """Return the definition of a work pool that the watch file at `beside` names.

    That is `NAME.yaml` in the file's folder, or else the built-in one that the name starts with, as `slurm-big` does.
    Any other name gets a pool of processes.
    """
    folder = beside if beside.is_dir() else beside.parent
    own = folder / f"{name}.yaml"
    if own.is_file():
        return read_pool(str(own))
    kind = next((kind for kind in _BUILT_IN if name.startswith(kind)), "process")
    if kind == "process":
        # A limit for the whole pool would leave further workers idle. Each has its own `--limit`.
        return read_pool(kind).model_copy(update={"concurrency_limit": None})
    return read_pool(kind)


def read_pool(reference: str) -> Pool:
    path = _FOLDER / _BUILT_IN[reference] if reference in _BUILT_IN else Path(reference).expanduser()
    if not path.suffix and not path.exists():
        known = " or ".join(_BUILT_IN)
        raise InputError(f"--pool {reference!r}{did_you_mean(reference, _BUILT_IN)} is neither a file nor {known}")
    text = read_text(path, "pool definition")
    try:
        if any(isinstance(event, yaml.AliasEvent) for event in yaml.parse(text)):
            raise InputError(f"{path} uses a YAML alias: write the value out")
        document = yaml.safe_load(text)
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        raise InputError(f"{path} is not valid YAML: {excerpt(str(error), 300)}") from None
    if not isinstance(document, dict):
        raise InputError(f"{path} must be a YAML mapping with a type, like deployments/{_BUILT_IN['process']}")
    pool = validated(Pool, document, in_file=str(path))
    environment = pool.job_configuration.get("env", {})
    if not isinstance(environment, dict) or not all(isinstance(value, str) for value in environment.values()):
        raise InputError(f"{path}: job_configuration.env must map names to quoted texts")
    return pool
