"""Builds a folder's policy from its tierline.toml files and from Claude Code's settings."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, replace

from tierline.config.folder import ProjectFolder
from tierline.core.tools import Tool
from tierline.governance.policy.policy import STRICTEST_FIRST, Policy


@dataclass(frozen=True, kw_only=True)
class MergedPolicy(Policy):
    """Rules that were written for other folders too, or for another program, may match none of this agent's tools."""

    inherited: frozenset[str] = frozenset()  # As they are listed or named. Only likely slips in them are reported.
    imported: frozenset[str] = frozenset()

    def lint(self, tools: Sequence[Tool], *, complete: bool) -> list[str]:
        own = self._with_only(lambda text: text not in self.inherited and text not in self.imported)
        inherited = replace(self._with_only(self.inherited.__contains__), taint_exempt=())
        return [*Policy.lint(own, tools, complete=complete), *Policy.lint(inherited, tools, complete=False)]

    def _with_only(self, is_kept: Callable[[str], bool]) -> Policy:
        return replace(
            self,
            allow=list(filter(is_kept, self.allow)),
            ask=list(filter(is_kept, self.ask)),
            deny=list(filter(is_kept, self.deny)),
            rules=[rule for rule in self.rules if is_kept(str(rule))],
        )


def build_policy(folder: ProjectFolder) -> Policy:
    policy = folder.config.policy.build()
    farther = [table["policy"] for file, table in folder.tables.items() if file != folder.file and "policy" in table]
    if not (farther or folder.imported_rules):
        return policy
    inherited = {text for table in farther for verdict in STRICTEST_FIRST for text in table.get(verdict, ())}
    inherited |= {str(rule.build()) for table in farther for rule in table.get("rules", ())}
    settings = {field.name: getattr(policy, field.name) for field in fields(policy)}
    imported = set()
    for verdict in STRICTEST_FIRST:
        names = [name for one in folder.imported_rules if one.verdict == verdict for name in one.listed]
        settings[verdict] = list(dict.fromkeys([*settings[verdict], *names]))
        imported.update(names)
    rules = list(policy.rules)
    uses = Counter(rule.name for rule in rules)
    for rule in (one.rule for one in folder.imported_rules if one.rule):
        uses[rule.name] += 1  # The same words may be in two files, and mean other paths in each.
        rules.append(replace(rule, name=f"{rule!s:.190} ({uses[rule.name]})") if uses[rule.name] > 1 else rule)
        imported.add(str(rules[-1]))
    settings["rules"] = rules
    return MergedPolicy(**settings, inherited=frozenset(inherited), imported=frozenset(imported))
