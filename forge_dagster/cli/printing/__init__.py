"""Lays out the results of commands for people and for files. `--json` needs none of this."""
