"""Records what an agent changes in its workspace, and takes that back."""

from tierline.capabilities.checkpoints.plugin import CheckpointPlugin

__all__ = ["CheckpointPlugin"]
