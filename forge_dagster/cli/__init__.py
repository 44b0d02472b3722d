"""The `forge` command: parse, call the project, render."""
