"""The `forge` command. It parses the arguments, calls `Project`, and prints the result.

- `main` is the entry point, and `app` has the options that all commands share.
- `commands/` has one module for each group of commands.
- `printing/` lays out their results for people, with the helpers in `output`.
- `scaffold/` writes project files.
"""
