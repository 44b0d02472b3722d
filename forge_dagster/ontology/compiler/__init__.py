"""From a project's files to a plan: its steps, their order and their columns. Builds nothing."""
