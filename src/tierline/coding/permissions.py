"""Builds the coding agent's permissions from its policy, its mode and the flags."""

from dataclasses import replace

from tierline.coding.project_options import ProjectOptions
from tierline.governance.policy.coding_policy import CodingAgentPolicy
from tierline.governance.policy.modes import PermissionMode, PermissionModePolicy
from tierline.governance.policy.policy import Policy
from tierline.governance.policy.suggested_rules import check_spelling


def build_permissions(project: ProjectOptions, policy: Policy, mode: PermissionMode) -> PermissionModePolicy:
    if project.is_version_1:
        return PermissionModePolicy(policy, mode)
    for rule in project.allow:
        check_spelling(rule)
    return CodingAgentPolicy(replace(policy, allow=[*policy.allow, *project.allow]), mode, is_served=project.is_served)
