"""The subcommands of `tierline`, each in the module of its name. `HELP_SECTIONS` in the parent package lists them.

All of these modules are imported at start-up, so each imports what is slow or optional inside its commands.
"""
