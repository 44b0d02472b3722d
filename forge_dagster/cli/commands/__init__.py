"""The commands, one module for each group. Importing a module registers its commands with `cli.app`.

`cli.main` lists the commands of each module. `forge --help` imports all of them, so a command imports anything heavy
inside its own function.
"""
