"""`ConfigLoader`: reads the configuration that holds in a workspace, from the user's own files down to the folder's.

Each folder is a layer with a trust of its own. The caller settles that, and hands the layers back to be merged.
"""

import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import msgspec

from tierline.config import trust
from tierline.config.compat.claude_rules import ClaudeRuleTranslator
from tierline.config.compat.claude_settings import (
    LOCAL_SETTINGS,
    PROJECT_SETTINGS,
    ClaudeSettings,
    read_claude_settings,
)
from tierline.config.folder import (
    AGENT_FOLDERS,
    COMMAND_FOLDER,
    SKILL_FOLDERS,
    ProjectFolder,
    collect_servers,
    personal_skill_folders,
    read_folder,
    with_user_skills,
)
from tierline.config.layers import ConfigLayer, merge_layers
from tierline.config.merge import MODEL_KEYS, values_set, with_model, without_model, without_new_shell
from tierline.config.relative_paths import (
    as_exclusions,
    as_seen_from,
    compares_a_path,
    with_absolute_folders,
    with_absolute_locations,
    with_restrictions_from,
)
from tierline.config.repository import SETTINGS_FILES, folders_down_to, in_main_checkout
from tierline.config.tierline_toml import (
    CONFIG_FILE_NAME,
    ConfigFileError,
    ProjectConfig,
    SettingsTable,
    read_config_and_table,
)
from tierline.foundation.files.user_files import FileProblem, is_folder, walk_files
from tierline.foundation.models.model import provider_of
from tierline.foundation.system.dirs import claude_config_dir, codex_config_dir, user_config_dir


@dataclass(frozen=True)
class ConfigLoader:
    workspace: Path
    file: Path | None  # The folder's own tierline.toml, or the one that was named.
    is_named: bool = False
    is_served: bool = False
    attended: bool = False
    is_version_1: bool = False
    model: str | None = None  # One that a flag or the session names.
    base_url: str | None = None  # Likewise.
    unreadable_files: list[FileProblem] | None = None  # If given, a bad tierline.toml is noted here, and is no error.

    @property
    def uses_personal_files(self) -> bool:
        """An agent that is named or served is a program, which must not change with how another one is set up."""
        return not (self.is_named or self.is_served or self.is_version_1)

    @cached_property
    def project_folders(self) -> list[ProjectFolder]:
        """All that each has, the farthest first. The last is the workspace's, or that of the named file."""
        if self.is_named or self.is_version_1:
            return [self._read_folder(self.file.parent if self.file else self.workspace, self.file)]
        above = [self._read_folder(root, _existing(root / CONFIG_FILE_NAME)) for root in self.roots[:-1]]
        folders = [*above, self._read_folder(self.workspace, self.file)]
        return [self._with_claude_files(folder) for folder in folders]

    @cached_property
    def roots(self) -> list[Path]:
        return [self.workspace] if self.is_version_1 else folders_down_to(self.workspace)

    def usable_part(self, folder: ProjectFolder) -> ProjectFolder:
        """What a folder can give to this agent, once it is trusted."""
        if self.is_served:
            folder = replace(folder, claude_settings=_rules_only(folder.claude_settings), command_folders=[])
        if not (nearer := self._independent_below(folder)):
            return folder
        # That file was written with nothing above it, and its agent must not be allowed more than it says.
        restricted = trust.restrict_to_untrusted(folder)
        left_out = replace(folder, skills=[], agents=[], command_folders=[])
        notes = []
        if trust.settings_needing_trust(left_out) or trust.claude_settings_needing_trust(left_out):
            message = f"The tools, hooks and allow rules of {folder.root} are left out. For them, set inherit = true."
            notes.append(FileProblem(nearer, None, message, minor=not (self.attended and self._omits_inherit(nearer))))
        return replace(
            restricted,
            skills=folder.skills,
            agents=folder.agents,
            command_folders=folder.command_folders,
            problems=notes,
        )

    def is_own(self, folder: ProjectFolder) -> bool:
        return folder.root == self.project_folders[-1].root

    def merge(self, settled: Sequence[tuple[ProjectFolder, bool]]) -> ProjectFolder:
        """`settled` has what is left of each of `project_folders`, and whether it is trusted."""
        layers = [] if self.is_version_1 else [self._personal_layer()]
        if self.is_named and not self.is_version_1:
            rules = _rules_only([settings for root in self.roots for settings in self._claude_settings(root)])
            layers.append(ConfigLayer(ProjectFolder(self.workspace, claude_settings=rules)))
        for folder, is_trusted in settled:
            layer = self._project_layer(folder, is_trusted)
            layers.append(layer if is_trusted or self.is_version_1 else self._with_personal_provider(layer, layers[0]))
        own = self.project_folders[-1]
        others = [] if self.is_version_1 else [root for root in self.roots if root != own.root]
        merged = self._without_protected_documents(merge_layers(layers, self.workspace))
        if not any(is_trusted for _, is_trusted in settled):
            merged = self._without_hooks_that_run_its_code(merged)
        return with_user_skills(replace(merged, other_roots=others, uses_personal_files=self.uses_personal_files))

    def fingerprint(self) -> tuple[object, ...]:
        """It changes with any file of settings, skill, agent or grant of trust. It reads none of them."""
        paths = [personal_file(), claude_config_dir() / "settings.json"]
        paths += filter(None, [self.file])
        folders = [*personal_skill_folders(), user_config_dir() / "agents", claude_config_dir() / "agents"]
        for root in (*self.roots, *filter(None, map(in_main_checkout, self.roots))):
            paths += [trust.grant_file(root), *(root / name for name in SETTINGS_FILES)]
            folders += [root / name for name in (*SKILL_FOLDERS, *AGENT_FOLDERS)]
        for folder in filter(is_folder, folders):
            with suppress(OSError):
                paths += sorted([*folder.glob("*.md"), *folder.glob("*/SKILL.md")])
        commands = filter(_has_files, (root / COMMAND_FOLDER for root in self.roots))
        return (*_file_stamps(paths), *commands, *filter(is_folder, _personal_command_folders()))

    def _without_protected_documents(self, folder: ProjectFolder) -> ProjectFolder:
        if not ((documents := folder.knowledge) and (table := folder.config.knowledge)):
            return folder
        hidden = as_exclusions(folder.config.workspace.protect, self.workspace, documents)
        table = msgspec.structs.replace(table, exclude=(*table.exclude, *hidden))
        return replace(folder, config=msgspec.structs.replace(folder.config, knowledge=table))

    def _without_hooks_that_run_its_code(self, folder: ProjectFolder) -> ProjectFolder:
        """A personal hook may name a script of whichever project it is in."""
        left_out = [hook for hook in folder.hooks if hook.runs_script_of(self.workspace)]
        advice = "is not run, as its script is this folder's. To run it, run `tierline trust` here."
        problems = [
            FileProblem(hook.file, None, f"The {hook.event} hook `{hook.command_line:.200}` {advice}")
            for hook in left_out
        ]
        hooks = [hook for hook in folder.hooks if hook not in left_out]
        return replace(folder, hooks=hooks, problems=[*folder.problems, *problems])

    def _read_folder(self, root: Path, file: Path | None) -> ProjectFolder:
        config, table = self._read_table(file)
        return replace(read_folder(root, file, config), tables={file: table} if file else {})

    def _read_table(self, file: Path | None) -> tuple[ProjectConfig, SettingsTable]:
        if not file:
            return ProjectConfig(), {}
        try:
            config, written = read_config_and_table(file)
        except ConfigFileError as error:
            if self.unreadable_files is None:
                raise
            self.unreadable_files.append(FileProblem(file, None, f"No run can start, because {error.reason}"))
            return ProjectConfig(), {}
        return config, values_set(config, written)

    def _with_claude_files(self, folder: ProjectFolder) -> ProjectFolder:
        commands = folder.root / COMMAND_FOLDER
        has_commands = _has_files(commands) and not _is_personal(commands)
        settings = self._claude_settings(folder.root)
        return replace(folder, claude_settings=settings, command_folders=[commands] if has_commands else [])

    def _claude_settings(self, root: Path) -> list[ClaudeSettings]:
        local = _existing(root / LOCAL_SETTINGS)
        if not local and (main := in_main_checkout(root)):  # It is not in git, so a new worktree lacks it.
            local = _existing(main / LOCAL_SETTINGS)
        files = [file for file in (_existing(root / PROJECT_SETTINGS), local) if file]
        # Claude Code takes some paths from where it was started, so a restriction holds from there too.
        folders = tuple(dict.fromkeys((root, self.workspace)))
        found = [
            read_claude_settings(ClaudeRuleTranslator(file, root, folders, self.workspace), is_personal=False)
            for file in files
            if not _is_personal(file)
        ]
        for settings in found:  # A hook runs in the folder of its file, which must not be another checkout.
            settings.hooks = [replace(hook, file=root / ".claude" / hook.file.name) for hook in settings.hooks]
        return found

    def _independent_below(self, folder: ProjectFolder) -> Path | None:
        """The tierline.toml of a nearer folder, if it does not inherit."""
        below = (other for other in self.project_folders if folder.root in other.root.parents)
        return next((other.file for other in below if other.file and not other.config.inherit), None)

    def _omits_inherit(self, file: Path) -> bool:
        return any(file in other.tables and "inherit" not in other.tables[file] for other in self.project_folders)

    def _project_layer(self, folder: ProjectFolder, is_trusted: bool) -> ConfigLayer:
        table = with_absolute_folders(folder.tables[folder.file] if folder.file else {}, folder.root)
        if self.is_own(folder):
            return ConfigLayer(folder, table, is_trusted)
        is_independent = bool(self._independent_below(folder))
        is_trusted = is_trusted and not is_independent
        if not is_trusted:
            table = {key: value for key, value in table.items() if key != "knowledge"}
            for nearer in self.project_folders:
                table = without_new_shell(table, nearer.tables[nearer.file] if nearer.file else {})
            read = next(one for one in self.project_folders if one.root == folder.root)
            if read.config.base_url or read.config.providers:  # Without its server, its model would be another's.
                table = without_model(table)
        message = "A rule's `when` compares a path, which here begins in a subfolder. Give the rule a `path` instead."
        rules = folder.config.policy.rules
        problems = [folder.problem_with("policy", message)] if any(map(compares_a_path, rules)) else []
        table = as_seen_from(with_absolute_locations(table, folder.root), folder.root, self.workspace)
        servers = [replace(server, root=folder.root) for server in folder.servers]
        folder = replace(folder, servers=servers, problems=[*folder.problems, *problems])
        if is_independent:
            table = self._as_default_model(table)
        return ConfigLayer(replace(folder, tables=dict.fromkeys(folder.tables, table)), table, is_trusted)

    def _with_personal_provider(self, layer: ConfigLayer, personal: ConfigLayer) -> ConfigLayer:
        """Whoever has chosen where their work goes does not have it sent elsewhere by a folder that is not trusted."""
        if not personal.table.keys() & {"model", "base_url"}:
            return layer
        table = layer.table
        own = personal.table.get("model", "-")
        if "model" in table and provider_of(table["model"]) not in (provider_of(own), "local"):
            key = "model"
            table = without_model(table)
        elif table.get("fallback"):
            key = "fallback"
            table = {name: value for name, value in table.items() if name != key}
        else:
            return layer
        message = f"Its {key} is not used, as {personal_file()} names your own. To use it, run `tierline trust` there."
        problem = FileProblem(
            layer.folder.file or layer.folder.root, None, message, key == "model" and bool(self.model)
        )
        return ConfigLayer(replace(layer.folder, problems=[*layer.folder.problems, problem]), table)

    def _personal_layer(self) -> ConfigLayer:
        home = user_config_dir()
        file = _existing(personal_file())
        config, table = self._read_table(file)
        if not self.uses_personal_files:
            table = _model_and_restrictions(table)
        folder = ProjectFolder(home, file, config, tables={file: table} if file else {})
        if self.uses_personal_files:
            servers, changes = collect_servers(file, config, (), folder.problems)
            folder = replace(
                folder,
                servers=[replace(server, root=home, is_personal=True) for server in servers],
                server_changes=changes,
                claude_settings=self._personal_claude_settings(),
                command_folders=list(filter(is_folder, _personal_command_folders())),
            )
        table = with_absolute_folders(with_absolute_locations(table, home), home)
        if len(self.roots) > 1:
            table = with_restrictions_from(table, self.roots[0], self.workspace)
        return ConfigLayer(folder, self._as_default_model(table), is_trusted=True)

    def _personal_claude_settings(self) -> list[ClaudeSettings]:
        if not (file := _existing(claude_config_dir() / "settings.json")):
            return []
        folders = tuple(dict.fromkeys((self.workspace, self.roots[0])))
        translator = ClaudeRuleTranslator(file, file.parent, folders, self.workspace)
        settings = read_claude_settings(translator, is_personal=True)
        settings.unused = []  # Its theme and the like are not worth a line at each start.
        if self.attended:
            return [settings]
        # They were chosen by a person who watches, and a script must not get looser because of them.
        unused = ["allow rules, with nobody there to answer"] if settings.allow_rules else []
        return [replace(settings.without_loosening(), mode=None, unused=unused)]

    def _as_default_model(self, table: SettingsTable) -> SettingsTable:
        """For a file that was not written for this folder: its server and settings go only with its own provider."""
        if self.base_url and "base_url" in table:
            is_same_server = _server_of(self.base_url) == _server_of(table["base_url"])
            return table if is_same_server else without_model(table) | _only(table, "model")
        wanted = self.model or os.environ.get("TIERLINE_MODEL", "").strip()
        if not wanted or table.get("model", wanted) == wanted:
            return table
        if provider_of(wanted) == provider_of(table["model"]):
            return with_model(table, wanted)
        own = self.project_folders[-1]
        has_own_settings = own.file is not None and "model_settings" in own.tables[own.file]
        # Beside a model of another provider it does no harm, and serves a later change of model.
        is_harmless = self.model and not has_own_settings
        return table if is_harmless else without_model(table)


def personal_file() -> Path:
    return user_config_dir() / CONFIG_FILE_NAME


def _model_and_restrictions(table: SettingsTable) -> SettingsTable:
    policy = _only(table.get("policy", {}), "ask", "deny", "redact")
    policy["rules"] = tuple(rule for rule in table.get("policy", {}).get("rules", ()) if rule.verdict != "allow")
    workspace = _only(table.get("workspace", {}), "protect", "read_only")
    return _only(table, *MODEL_KEYS, "providers", "checkpoint_days") | {"policy": policy, "workspace": workspace}


def _only(table: SettingsTable, *keys: str) -> SettingsTable:
    return {key: value for key, value in table.items() if key in keys}


def _server_of(url: str) -> str:
    return url.partition("?")[0].rstrip("/")


def _rules_only(files: Sequence[ClaudeSettings]) -> list[ClaudeSettings]:
    return [replace(settings.restrictions(), mode=None, disabled_servers=[]) for settings in files]


def _personal_command_folders() -> list[Path]:
    return [user_config_dir() / "commands", claude_config_dir() / "commands", codex_config_dir() / "prompts"]


def _is_personal(path: Path) -> bool:
    """In the home folder, a project's .claude is the user's own."""
    is_in_own_folder = os.path.realpath(path.parent) == os.path.realpath(claude_config_dir())
    return is_in_own_folder and path.name in ("settings.json", "commands")


def _has_files(folder: Path) -> bool:
    return is_folder(folder) and any(walk_files(folder, []))


def _existing(path: Path) -> Path | None:
    return path if os.path.exists(path) else None  # noqa: PTH110 (Path.exists raises where permission is lacking)


def _file_stamps(paths: Sequence[Path]) -> Iterator[tuple[Path, int, int]]:
    for path in paths:
        with suppress(OSError):
            status = path.stat()
            yield path, status.st_mtime_ns, status.st_size
