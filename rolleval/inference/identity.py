"""Who answers. Whatever would change a model's answers belongs in its identity."""

import re
from typing import Any

from rolleval.config import RunConfig
from rolleval.errors import InputError
from rolleval.inference.weights import locate_weights
from rolleval.store.manifest import ModelRecord, digest_of

IDENTITY_VERSION = 1


def identify(config: RunConfig) -> ModelRecord:
    if config.api_url and config.dtype != "auto":
        raise InputError("--dtype applies to a local model, not to one behind --api-url")
    weights = None if config.api_url else locate_weights(config.model)
    identity: dict[str, Any]
    if config.model_id:
        label, identity = config.model_id, {"kind": "stated", "id": config.model_id}
    elif weights is None:
        label, identity = config.model, {"kind": "api", "name": config.model, "base_url": config.api_url}
    else:
        # A folder is known by its content alone, so moving or renaming it loses no answers.
        label = "folder" if weights.in_folder else weights.location
        identity = {
            "kind": "local",
            "weights": f"sha256:{weights.revision}" if weights.in_folder else f"{label}@{weights.revision}",
            "backend": "transformers",
            "dtype": config.dtype,
            # None stands for the model's own, which its commit or fingerprint already covers.
            "quantization": None,
            "chat_template": None,
            "adapter": None,
        }
    identity = {"version": IDENTITY_VERSION, **identity}
    readable = re.sub(r"[^a-z0-9.]+", "-", label.lower())[-60:].strip("-.") or "model"
    return ModelRecord(
        name=config.model, identity=identity, folder=f"{readable}-{digest_of(identity)}", weights=weights
    )
