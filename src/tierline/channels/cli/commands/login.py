"""`tierline login` and `tierline logout`: store a provider's API key, and forget it. No flag takes a key."""

import click

from tierline.channels.cli.key_prompts import ask_for_provider, checked_provider, store_key
from tierline.channels.cli.options import CommandFlags, config_option
from tierline.channels.common.screen import ConsoleScreen
from tierline.core.errors import UsageError
from tierline.foundation.models.credentials import stored_keys
from tierline.foundation.models.model import provider_of
from tierline.foundation.models.providers.catalogue import ProviderCatalogue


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
    name = ask_for_provider(screen, catalogue) if provider is None else checked_provider(catalogue, provider)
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


def _list_keys(screen: ConsoleScreen) -> None:
    if not (stored := stored_keys.providers()):
        screen.line("No key is stored. To store one: tierline login")
    for name, storage in stored.items():
        where = "the system's keyring" if storage == "keyring" else str(stored_keys.path(name, storage))
        screen.row(f"{name:{max(map(len, stored))}}  {where}")
