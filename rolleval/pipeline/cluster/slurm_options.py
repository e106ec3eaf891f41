"""The options of `rolleval submit slurm`. They live apart from `slurm.py` so that `--help` stays quick."""

import re

from pydantic import Field, field_validator

from rolleval.config import Options


class SlurmOptions(Options):
    heading = "Slurm"

    parts: int = Field(default=1, ge=1, le=4096)
    """The number of jobs in the array."""
    gpus: int | None = Field(default=None, ge=0)
    """GPUs for each job. Default: those of one replica for a local model, 0 for an API."""
    gpu_memory: float | None = Field(default=None, gt=0, le=100_000)
    """The GiB of each GPU, from which a replica's GPUs are worked out. Default: 80."""
    cpus: int | None = Field(default=None, ge=1)
    """CPUs for each job. Default: 4 for each GPU, and at least 2."""
    mem: str | None = None
    """Memory for each job, such as 64G."""
    time: str = "4:00:00"
    """Each job's time limit, at which it saves and is requeued."""
    partition: str | None = None
    """Default: the cluster's."""
    merge_partition: str | None = None
    """For the merge job, which needs a GPU only for a local judge. Default: --partition."""
    account: str | None = None
    """Default: the cluster's."""
    sbatch: tuple[str, ...] = ()
    """Another sbatch option, such as qos=high. May be repeated."""
    setup: str | None = None
    """A shell file that each job sources first, to load modules for example."""
    logs: str | None = None
    """The folder for the jobs' logs. Default: this one."""

    @field_validator("sbatch")
    @classmethod
    def _long_options(cls, options: tuple[str, ...]) -> tuple[str, ...]:
        if not all(re.fullmatch(r"(--)?[a-z][a-z-]*(=.*)?", option, re.DOTALL) for option in options):
            raise ValueError("takes one of sbatch's long options, such as qos=high")
        return options
