"""Servers that rolleval starts, and that never outlive it."""
