"""The `rolleval` command: parse, call, print."""
