"""Prefect tasks: thin wrappers over `rolleval.pipeline`."""
