"""More than one machine: Ray workers and Slurm scripts."""
