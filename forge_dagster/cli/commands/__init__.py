"""The commands, one module for each group. Importing a module registers its commands with `cli.app`.

Every call of `forge` imports all of these modules. So a command imports anything heavy inside its own function.
"""
