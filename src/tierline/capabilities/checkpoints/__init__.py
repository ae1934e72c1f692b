"""Workspace checkpoints: a record of the files that an agent changes, so that a rewind can restore them."""

from tierline.capabilities.checkpoints.plugin import CheckpointPlugin

__all__ = ["CheckpointPlugin"]
