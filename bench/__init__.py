"""Measurements of speed and memory. Each module is a command: `python -m bench.NAME --help`."""
