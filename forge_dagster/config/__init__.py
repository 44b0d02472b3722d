"""Project files to specs."""
