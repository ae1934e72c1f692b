"""`tierline login` and `tierline logout`: store a provider's API key, and forget it. No flag takes a key."""

import difflib
import getpass
import sys
from contextlib import suppress

import click

from tierline.channels.cli.menu import ask_for_choice
from tierline.channels.cli.options import CommandFlags, config_option
from tierline.channels.common.screen import ConsoleScreen
from tierline.core.errors import UsageError
from tierline.foundation.models.credentials import stored_keys
from tierline.foundation.models.model import provider_of
from tierline.foundation.models.providers.catalogue import ProviderCatalogue

MAX_KEY_BYTES = 16_384


@click.command()
@click.argument("provider", required=False)
@click.option("--list", "listing", is_flag=True, help="List the providers that have a stored key.")
@click.option("--insecure-storage", is_flag=True, help="Store it in a file that only you can read, not in the keyring.")
@config_option
def login(provider: str | None, listing: bool, insecure_storage: bool, config: str | None) -> None:
    """Store a PROVIDER's API key in the system's keyring. It is asked for, or read from standard input."""
    screen = ConsoleScreen()
    if listing:
        _list_keys(screen)
        return
    settings = CommandFlags(config=config).project(screen).settings()
    catalogue = ProviderCatalogue(settings.providers)
    if provider is None and not screen.interactive:
        raise UsageError("Name the provider, as in: tierline login anthropic. `tierline models` lists them.")
    name = ask_for_provider(screen, catalogue) if provider is None else _checked_provider(catalogue, provider)
    store_key(screen, name, insecure_storage=insecure_storage)
    entry = catalogue.entries[name]
    if entry.key or entry.token:
        screen.problem(
            "warning", f"{name}'s variable is set, and is used in place of the stored key until you unset it."
        )
    model = settings.model or catalogue.default()[0]
    other = f"{name}:{entry.default_model or 'NAME'}"
    advice = (
        "" if provider_of(model) == name else f" To change that, give --model {other}, or set model in tierline.toml."
    )
    screen.line(f"The model here is {model}.{advice}")


@click.command()
@click.argument("provider", required=False)
def logout(provider: str | None) -> int:
    """Remove a PROVIDER's stored key. If only one is stored, you need not name it."""
    screen = ConsoleScreen()
    stored = list(stored_keys.providers())
    if not stored:
        screen.line("No key is stored.")
        return 0
    names = stored if provider is None else [name for name in stored if name == provider_of(provider)]
    if len(names) != 1:
        raise UsageError(f"Name one of the providers that have a stored key: {', '.join(stored)}.")
    try:
        stored_keys.remove(names[0])
    except stored_keys.KeyringUnavailableError as error:
        where = f"It is under the service {stored_keys.KEYRING_SERVICE}"
        screen.problem("error", f"The key of {names[0]} is no longer used, but stays in the keyring. {where}. {error}")
        return 1
    screen.line(f"Removed the key of {names[0]}.")
    return 0


def ask_for_provider(screen: ConsoleScreen, catalogue: ProviderCatalogue) -> str:
    usual = [name for name, entry in catalogue.entries.items() if entry.default_model and entry.key_names]
    screen.line("Which provider? Give a number, or any name that `tierline models` lists.")
    return ask_for_choice(screen, {name: name for name in usual}, lambda typed: _checked_provider(catalogue, typed))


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


def _checked_provider(catalogue: ProviderCatalogue, typed: str) -> str:
    """What was typed is not repeated, as it may be a key."""
    name = provider_of(typed)
    if name != "local" and name not in catalogue.entries:
        near = difflib.get_close_matches(name[:64], catalogue.entries, n=1)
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
    return key


def _list_keys(screen: ConsoleScreen) -> None:
    if not (stored := stored_keys.providers()):
        screen.line("No key is stored. To store one: tierline login")
    for name, storage in stored.items():
        where = "the system's keyring" if storage == "keyring" else str(stored_keys.path(name, storage))
        screen.row(f"{name:{max(map(len, stored))}}  {where}")
