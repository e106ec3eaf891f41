"""Put commands through vLLM's own argument parser and config checks, on NVIDIA cards that are only pretended.

vLLM's Python runs this file, with a JSON list of cases and a path for the outcomes. Nothing is loaded or served.
"""

import json
import os
import sys
from pathlib import Path
from typing import Any
from unittest.mock import MagicMock, patch

_KERNELS = (
    "_C_stable_libtorch",
    "_moe_C_stable_libtorch",
    "vllm_flash_attn._vllm_fa2_C",
    "vllm_flash_attn._vllm_fa3_C",
)
_TORCHVISION = ("torchvision", "torchvision.transforms", "torchvision.transforms.v2")


def pretend_cards(machine: dict[str, Any]) -> None:
    """Give vLLM its real platform for CUDA, with the answers about the hardware taken from `machine`."""
    sys.modules.update({f"vllm.{name}": MagicMock() for name in _KERNELS})
    # With no device named, vLLM keeps the real Triton although that finds no driver.
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    import torch
    import vllm.platforms

    vllm.platforms.resolve_current_platform_cls_qualname = lambda: "vllm.platforms.cuda.NonNvmlCudaPlatform"
    from vllm.platforms.cuda import NonNvmlCudaPlatform
    from vllm.platforms.interface import DeviceCapability

    answers = {
        "device_count": lambda *_, **__: machine["gpus"],
        "get_device_total_memory": lambda *_, **__: int(machine["gibibytes"] * 2**30),
        "get_device_name": lambda *_, **__: "NVIDIA H100",
        "get_device_capability": lambda *_, **__: DeviceCapability(9, 0),
        "num_compute_units": lambda *_, **__: 132,
        "is_integrated_gpu": lambda *_, **__: False,
    }
    for name, answer in answers.items():
        setattr(NonNvmlCudaPlatform, name, staticmethod(answer))
    # Modules ask the kernels what they support, and describe them to the compiler, as they are imported.
    torch.ops._C = MagicMock()
    torch.library.register_fake = MagicMock()
    # The CPU build's environment has no torchvision, which only the processors of images call.
    import transformers.processing_utils  # noqa: F401

    sys.modules.update({name: MagicMock() for name in _TORCHVISION})


def main() -> None:
    machine = {"gpus": 1, "gibibytes": 80}
    pretend_cards(machine)
    from vllm.engine.arg_utils import AsyncEngineArgs
    from vllm.entrypoints.common.cli_args import make_arg_parser, validate_parsed_serve_args
    from vllm.model_executor.models import registry
    from vllm.usage.usage_lib import UsageContext
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    # vLLM would import itself anew for each architecture.
    registry._run_in_subprocess = lambda inspect: inspect()
    parser = FlexibleArgumentParser()
    make_arg_parser(parser.add_subparsers(dest="subparser").add_parser("serve"))

    def outcome_of(case: dict[str, Any]) -> dict[str, Any]:
        machine.update(case["cards"])
        arguments = parser.parse_args(case["arguments"])
        arguments.model = arguments.model_tag
        validate_parsed_serve_args(arguments)
        config = AsyncEngineArgs.from_cli_args(arguments).create_engine_config(UsageContext.OPENAI_API_SERVER)
        return {
            "experts": config.model_config.get_num_experts(),
            "is_hybrid": config.model_config.is_hybrid,
            "is_multimodal": config.model_config.is_multimodal_model,
        }

    outcomes = []
    for case in json.loads(Path(sys.argv[1]).read_text()):
        try:
            with patch.dict(os.environ, case["environment"]):
                outcomes.append(outcome_of(case))
        except (Exception, SystemExit) as error:
            outcomes.append({"refusal": repr(error)})
    Path(sys.argv[2]).write_text(json.dumps(outcomes))


if __name__ == "__main__":
    main()
