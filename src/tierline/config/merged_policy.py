"""Builds a folder's policy from its tierline.toml files and from Claude Code's settings."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace

from tierline.config.folder import ProjectFolder
from tierline.core.tools import Tool
from tierline.governance.policy.policy import STRICTEST_FIRST, Policy


@dataclass(frozen=True, kw_only=True)
class MergedPolicy(Policy):
    """Rules that were written for another program may well match none of this agent's tools."""

    general: frozenset[str] = frozenset()  # Those rules, as they are listed or named.

    def lint(self, tools: Sequence[Tool], *, complete: bool) -> list[str]:
        own = replace(
            self,
            allow=[name for name in self.allow if name not in self.general],
            ask=[name for name in self.ask if name not in self.general],
            deny=[name for name in self.deny if name not in self.general],
            rules=[rule for rule in self.rules if str(rule) not in self.general],
        )
        return Policy.lint(own, tools, complete=complete)


def build_policy(folder: ProjectFolder) -> Policy:
    policy = folder.config.policy.build()
    if not (imported := folder.imported_rules):
        return policy
    settings = {field.name: getattr(policy, field.name) for field in fields(policy)}
    general = set()
    for verdict in STRICTEST_FIRST:
        names = [name for one in imported if one.verdict == verdict for name in one.listed]
        settings[verdict] = list(dict.fromkeys([*settings[verdict], *names]))
        general.update(names)
    rules = list(policy.rules)
    uses = Counter(rule.name for rule in rules)
    for rule in (one.rule for one in imported if one.rule):
        uses[rule.name] += 1  # The same words may be in two files, and mean other paths in each.
        rules.append(replace(rule, name=f"{rule!s:.190} ({uses[rule.name]})") if uses[rule.name] > 1 else rule)
        general.add(str(rules[-1]))
    settings["rules"] = rules
    return MergedPolicy(**settings, general=frozenset(general))
