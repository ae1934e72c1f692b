"""Asks for a provider and its API key, and stores the key. It serves `tierline login` and the first start."""

import difflib
import getpass
import re
import sys
from contextlib import suppress

from tierline.channels.cli.menu import ask_for_choice
from tierline.channels.common.screen import ConsoleScreen
from tierline.core.errors import UsageError
from tierline.foundation.models.credentials import stored_keys
from tierline.foundation.models.model import provider_of
from tierline.foundation.models.providers.catalogue import ProviderCatalogue

MAX_KEY_BYTES = 16_384
_MAKERS = {"claude": "anthropic", "chatgpt": "openai", "gpt": "openai", "codex": "openai", "google": "gemini"}
_ASSIGNMENT_OR_QUOTES = re.compile(r"""[A-Z0-9_]*(KEY|TOKEN)=.|["'`]""")


def ask_for_provider(screen: ConsoleScreen, catalogue: ProviderCatalogue) -> str:
    usual = [name for name, entry in catalogue.entries.items() if entry.default_model and entry.key_names]
    screen.line("Which provider? Give a number, or any name that `tierline models` lists.")
    return ask_for_choice(screen, {name: name for name in usual}, lambda typed: checked_provider(catalogue, typed))


def store_key(screen: ConsoleScreen, provider: str, *, insecure_storage: bool = False) -> None:
    key = _read_key(provider)
    file = stored_keys.path(provider, "file")
    if not insecure_storage:
        try:
            stored_keys.save(provider, key, "keyring")
        except stored_keys.KeyringUnavailableError as error:
            screen.problem("warning", str(error))
        else:
            screen.line(f"Stored the key of {provider} in the system's keyring.")
            return
        screen.line(f"The key can go into {file} instead. Only you can read that file, but it is not encrypted.")
        if not (screen.interactive and _agrees_to_file(screen)):
            raise UsageError(f"The key is not stored. To use that file: tierline login {provider} --insecure-storage")
    stored_keys.save(provider, key, "file")
    screen.line(f"Stored the key of {provider} in {file}.")


def _agrees_to_file(screen: ConsoleScreen) -> bool:
    with suppress(EOFError):
        return screen.ask("Store it there? [y/N]: ").lower() in ("y", "yes")
    return False


def checked_provider(catalogue: ProviderCatalogue, typed: str) -> str:
    """What was typed is not repeated, as it may be a key."""
    name = provider_of(typed)
    if name != "local" and name not in catalogue.entries:
        near = [_MAKERS[name]] if name in _MAKERS else difflib.get_close_matches(name[:64], catalogue.entries, n=1)
        advice = f"Did you mean {near[0]}?" if near else "`tierline models` lists them."
        raise UsageError(f"There is no such provider. {advice}")
    if name == "local" or not catalogue.entries[name].key_names:
        raise UsageError(f"{name} takes no API key.")
    return name


def _read_key(provider: str) -> str:
    if sys.stdin and sys.stdin.isatty():
        data = getpass.getpass(f"The API key of {provider} (it is not shown): ").encode(errors="replace")
    else:
        data = sys.stdin.buffer.read(MAX_KEY_BYTES + 1) if sys.stdin else b""
    if not (key := data.decode("utf-8-sig", "replace").strip()):
        raise UsageError("No key was given, so nothing is stored.")
    if len(data) > MAX_KEY_BYTES or not (key.isascii() and key.isprintable()) or " " in key:
        raise UsageError(f"That is not a key: a key is one word of at most {MAX_KEY_BYTES:,} ASCII characters.")
    if _ASSIGNMENT_OR_QUOTES.match(key):
        raise UsageError("Give the key alone, with no variable's name and no quotes. Nothing is stored.")
    return key
