"""The first start at a terminal: a choice of model, before the embedded one would be downloaded.

No server is contacted unless the user asks for that. The choice is saved in the personal tierline.toml.
"""

import asyncio
import codecs
import shutil
import tempfile
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

from tierline.channels.cli.key_prompts import ask_for_provider, store_key
from tierline.channels.cli.menu import ask_for_choice
from tierline.channels.cli.options import CommandFlags
from tierline.channels.common.screen import ConsoleScreen
from tierline.config.tierline_toml import CONFIG_FILE_NAME
from tierline.core.errors import UsageError
from tierline.foundation.models.providers.catalogue import ProviderCatalogue, stored_key_owner
from tierline.foundation.system.dirs import user_config_dir
from tierline.foundation.system.extras import require_extra
from tierline.foundation.system.paths import real_path
from tierline.orchestration.sync import block_on

MAX_OFFERED_MODELS = 30
_LOCAL_SERVERS = ("ollama", "lmstudio", "llamacpp", "vllm")


class _ModelChoice(NamedTuple):
    model: str
    base_url: str | None = None


def offer_model_setup(screen: ConsoleScreen, flags: CommandFlags, *, only_before_download: bool = False) -> None:
    """If a person is there and nothing names a model, ask for one, save it, and put it into the flags.

    A script that is run from a terminal must not be held up, so one goal asks `only_before_download`.
    """
    if not screen.interactive or flags.model or flags.base_url or flags.agent or flags.temporal:
        return
    if only_before_download and not _would_download():
        return
    try:  # The questions and warnings about the folder come when its agent is built.
        settings = replace(flags.project(screen), consent=lambda *_: False, warn=lambda _: None).settings()
    except UsageError:
        return
    catalogue = ProviderCatalogue(settings.providers)
    if settings.model or settings.base_url or catalogue.default()[1]:
        return
    flags.model, flags.base_url = choice = _ask_for_model(screen, catalogue)
    file = user_config_dir() / CONFIG_FILE_NAME
    try:
        _save(choice, real_path(file))
    except OSError as error:
        screen.problem("warning", f"{file} cannot be written ({error.strerror}), so this choice holds only once.")
    else:
        screen.line(f"The model is {choice.model}. You can change that in:\n  {file}\n")


def _would_download() -> bool:
    from tierline.foundation.models.local.model_file import DEFAULT_LOCAL_MODEL, locate_model_file

    try:
        _require_embedded_model()
    except UsageError:
        return False
    return not locate_model_file(DEFAULT_LOCAL_MODEL)[0].exists()


def _ask_for_model(screen: ConsoleScreen, catalogue: ProviderCatalogue) -> _ModelChoice:
    kinds: dict[str, Callable[[ConsoleScreen, ProviderCatalogue], _ModelChoice]] = {
        "A provider, such as Anthropic, OpenAI or Gemini, with your API key": _ask_for_hosted_model,
        "A running local server, such as Ollama, LM Studio, llama.cpp or vLLM": _ask_for_served_model,
        "The embedded model: a 6.2 GB download, small and slow, with no shell": _embedded_model,
    }
    screen.line(("Tierline has no model yet. Which should it use?", "bold"))
    while True:
        try:
            return ask_for_choice(screen, kinds)(screen, catalogue)
        except UsageError as error:
            screen.problem("error", f"{error}\n")


def _ask_for_hosted_model(screen: ConsoleScreen, catalogue: ProviderCatalogue) -> _ModelChoice:
    provider = ask_for_provider(screen, catalogue)
    entry = catalogue.entries[provider]
    if not (entry.key or entry.token or stored_key_owner(provider, entry)):
        store_key(screen, provider)
    usual = f" [{entry.default_model}]" if entry.default_model else ""
    name = screen.ask(f"The model's name{usual}: ").removeprefix(f"{provider}:")
    return _ModelChoice(f"{provider}:{catalogue.find(f'{provider}:{name}')[2]}")


def _ask_for_served_model(screen: ConsoleScreen, catalogue: ProviderCatalogue) -> _ModelChoice:
    from tierline.foundation.models.providers.base_urls import default_base_url

    usual = {default_base_url(name, catalogue.entries[name]): name for name in _LOCAL_SERVERS}
    typed = screen.ask("Its URL, or Enter to look at the usual addresses: ")
    urls = [_checked_url(typed)] if typed else list(usual)
    choices: dict[str, _ModelChoice] = {}
    problems = []
    for url, listed in zip(urls, block_on(_list_all(urls)), strict=True):
        if isinstance(listed, UsageError):
            problems.append(str(listed))
            continue
        for name in listed:
            choice = _ModelChoice(f"{usual[url]}:{name}") if url in usual else _ModelChoice(f"openai-chat:{name}", url)
            choices[choice.model] = choice
    if not choices:
        raise UsageError("\n".join(problems))

    def by_name(name: str) -> _ModelChoice:
        if found := [choice for model, choice in choices.items() if name in (model, model.partition(":")[2])]:
            return found[0]
        raise UsageError("There is no model of that name.")

    more = f" There are {len(choices)}, and you can type any one's name." if len(choices) > MAX_OFFERED_MODELS else ""
    screen.line(f"Which model? It has to be able to call tools.{more}")
    return ask_for_choice(screen, dict(list(choices.items())[:MAX_OFFERED_MODELS]), by_name)


async def _list_all(urls: list[str]) -> list[list[str] | UsageError]:
    from tierline.foundation.models.providers.model_listing import list_served_models

    async def listing(url: str) -> list[str] | UsageError:
        try:
            return await list_served_models(url)
        except UsageError as error:
            return error

    return await asyncio.gather(*map(listing, urls))


def _checked_url(typed: str) -> str:
    """The scheme and the usual /v1 may be left out."""
    try:
        parts = urlsplit(typed if "://" in typed else f"http://{typed}")
    except ValueError:
        parts = urlsplit("")
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.query or "@" in parts.netloc:
        raise UsageError("Give a URL with no password or query, such as http://127.0.0.1:8080/v1.")
    return f"{parts.scheme}://{parts.netloc}{parts.path.rstrip('/') or '/v1'}"


def _embedded_model(screen: ConsoleScreen, catalogue: ProviderCatalogue) -> _ModelChoice:
    _require_embedded_model()
    return _ModelChoice("local")


def _require_embedded_model() -> None:
    require_extra("local", "The embedded model", "xllamacpp", "gguf", "huggingface_hub", "filelock", "numpy")


def _save(choice: _ModelChoice, file: Path) -> None:
    """The rest of the file stays as it is, with its comments, its line endings and its mode."""
    import tomlkit

    before = file.read_bytes() if file.exists() else b""
    document = tomlkit.parse(before.decode("utf-8-sig").replace("\r\n", "\n"))
    document.update({name: value for name, value in choice._asdict().items() if value})
    text = document.as_string().replace("\n", "\r\n" if b"\r\n" in before else "\n")
    file.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile(dir=file.parent, delete=False) as written:
        written.write(text.encode("utf-8-sig" if before.startswith(codecs.BOM_UTF8) else "utf-8"))
    if file.exists():
        shutil.copymode(file, written.name)
    Path(written.name).replace(file)
