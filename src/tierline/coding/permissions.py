"""Builds the coding agent's permissions from its policy, its mode and the flags."""

from dataclasses import replace

from tierline.coding.project_options import ProjectOptions
from tierline.governance.policy.modes import PermissionMode, PermissionModePolicy
from tierline.governance.policy.policy import Policy


def build_permissions(project: ProjectOptions, policy: Policy, mode: PermissionMode) -> PermissionModePolicy:
    return PermissionModePolicy(replace(policy, allow=[*policy.allow, *project.allow]), mode)
