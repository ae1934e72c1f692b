"""The coding agent: builds it from a project's configuration, and runs its sessions for the channels."""
