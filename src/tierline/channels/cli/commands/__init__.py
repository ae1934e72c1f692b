"""The subcommands of `tierline`. Each module lists its own in `COMMANDS`.

All of these modules are imported at start-up, so each imports what is slow or optional inside its commands.
"""
