"""Prefect flows, which only order the tasks, and the Prefect server that they report to."""
