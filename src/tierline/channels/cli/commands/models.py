"""`tierline models`: lists providers and models. It calls no server, and never shows a key, only if one is set."""

import re
from typing import Any

import click

from tierline.channels.cli.options import CommandFlags, config_option, json_option
from tierline.channels.common.screen import ConsoleScreen
from tierline.foundation.models.pricing.prices import list_priced_models
from tierline.foundation.models.providers.catalogue import (
    CLOUD_CREDENTIAL_LABELS,
    ProviderCatalogue,
    ProviderConfig,
    stored_key_owner,
)


@click.command()
@click.argument("provider", required=False)
@config_option
@json_option
def models(provider: str | None, config: str | None, as_json: bool) -> None:
    """List the providers, or one PROVIDER's models with their prices and context windows."""
    screen = ConsoleScreen()
    settings = CommandFlags(config=config).project(screen).settings()
    catalogue = ProviderCatalogue(settings.providers)
    if provider is None:
        rows = [_provider_row(name, entry) for name, entry in catalogue.entries.items()]
        default, variable = (settings.model, None) if settings.model else catalogue.default()
        because = f", because {variable} is set" if variable else ""
        footer = f"With no --model, {default} is used{because}."
    elif (name := provider.partition(":")[0].lower()) == "local":
        rows = []
        footer = "Name local, local:PATH.gguf or local:HUB/REPO. These cost nothing."
    else:
        entry = catalogue.find(f"{name}:NAME")[1]
        rows = [row | {"name": f"{name}:{row['name']}"} for row in _model_rows(entry)]
        footer = "Dollars for a million tokens, from genai-prices." if rows else f"No prices are known for {name}."
        if entry.cloud == "azure":
            footer += f" Name your deployment, as {name}:DEPLOYMENT, and its model in base_model if they differ."
        else:
            footer += f" Any model that it serves can be named as {name}:NAME."
        if entry.cloud == "aws":
            footer += " The Bedrock console has the exact ids for your region."
    if as_json:
        screen.json(rows)
        return
    if provider is None:
        header = ("PROVIDER", "PROTOCOL", "KEY", "BASE URL")
        _print_table(screen, header, [(_provider_cells(row), "green" if row["key_set"] else "") for row in rows])
    elif rows:
        _print_table(screen, ("MODEL", "WINDOW", "INPUT", "OUTPUT"), [(_model_cells(row), "") for row in rows])
    screen.line((footer, "dim"))


def _print_table(screen: ConsoleScreen, header: tuple[str, ...], rows: list[tuple[tuple[str, ...], str]]) -> None:
    """Each row is its cells and its style."""
    widths = [max(map(len, column)) for column in zip(header, *(cells for cells, _ in rows), strict=True)]
    for cells, style in [(header, "bold"), *rows]:
        screen.row(("  ".join(map(str.ljust, cells, widths)).rstrip(), style))


def _model_rows(entry: ProviderConfig) -> list[dict[str, Any]]:
    if not entry.prices:
        return []
    rows = list_priced_models(entry.prices, resold=entry.cloud is not None, also=entry.default_model)
    if entry.cloud == "aws":  # The list has one row for all the regional inference profiles.
        rows = [row | {"name": re.sub(r"^regional\.", "us.", row["name"])} for row in rows]
    if entry.cloud and entry.protocol != "converse":  # A cloud serves Claude over Anthropic's protocol, and no other.
        rows = [row for row in rows if ("claude" in row["name"]) == (entry.protocol == "anthropic")]
        rows = [row for row in rows if re.match(entry.own_models, row["name"])]
    return rows


def _provider_row(name: str, entry: ProviderConfig) -> dict[str, Any]:
    by_token = entry.token_env if entry.token and not entry.key else None
    is_stored = not (entry.key or entry.token) and stored_key_owner(name, entry) is not None
    return {
        "name": name,
        "protocol": entry.protocol,
        "base_url": entry.base_url.partition("?")[0],
        "key_env": [by_token, *entry.key_names] if by_token else list(entry.key_names),
        "key_set": bool(entry.key or entry.token) or is_stored,
        **({"key_stored": True} if is_stored else {}),
        "key_optional": entry.key_optional,
        "cloud": entry.cloud,
    }


def _provider_cells(row: dict[str, Any]) -> tuple[str, ...]:
    variables = row["key_env"][:1]
    if row.get("key_stored"):
        key = "stored by login"
    elif row["key_set"]:
        key = f"{variables[0]} (set)"
    elif row["cloud"]:
        key = " or ".join([CLOUD_CREDENTIAL_LABELS[row["cloud"]], *variables])
    else:
        key = variables[0] if variables and not row["key_optional"] else "none needed"
    return row["name"], row["protocol"], key, row["base_url"]


def _model_cells(row: dict[str, Any]) -> tuple[str, ...]:
    dollars = ("unknown" if row[side] is None else f"{row[side]:g}" for side in ("input", "output"))
    return row["name"], f"{row['window']:,}" if row["window"] else "unknown", *dollars
