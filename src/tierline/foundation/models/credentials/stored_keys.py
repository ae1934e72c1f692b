"""The API keys that `tierline login` stores. Only the `tierline` command uses them, and never a program's `Model`.

Each has a file among the user's data: PROVIDER.key holds the key, and an empty PROVIDER.keyring says that the system's
keyring does. So the keyring is opened only for a key that it has.
"""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from tierline.core.errors import UsageError, describe_error
from tierline.core.json_values import digest
from tierline.foundation.files.user_files import UnusableFileError, read_text
from tierline.foundation.system.dirs import user_data_dir
from tierline.foundation.text.redaction import register_secrets

if TYPE_CHECKING:
    from keyring.backend import KeyringBackend

KeyStorage = Literal["keyring", "file"]
KEYRING_SERVICE = "tierline"
_SUFFIXES: dict[KeyStorage, str] = {"keyring": ".keyring", "file": ".key"}
_is_enabled = False
_allowed_servers: set[str] = set()  # Also in memory, since the user's data may be read-only.


class KeyringUnavailableError(UsageError):
    """The system has no keyring, or its keyring stays locked."""


@contextmanager
def enabled() -> Iterator[None]:
    """While in here, the models of this process use the stored keys."""
    global _is_enabled
    _is_enabled = True
    for provider, storage in providers().items():
        if storage == "file":
            with suppress(UsageError):  # That is reported if the key is needed.
                read(provider)  # From now on it is redacted, also if no model uses it.
    try:
        yield
    finally:
        _is_enabled = False
        read.cache_clear()


def is_enabled() -> bool:
    return _is_enabled


def providers() -> dict[str, KeyStorage]:
    """Those that have a key that this process may use, each with where it is."""
    if not _is_enabled:
        return {}
    try:
        files = sorted(_folder().iterdir())
    except OSError:
        return {}
    return {file.stem: storage for file in files for storage, suffix in _SUFFIXES.items() if file.suffix == suffix}


@cache
def read(provider: str) -> str:
    again = f"Store it again with `tierline login {provider}`, or set the provider's variable."
    try:
        if providers()[provider] == "file":
            key = read_text(path(provider, "file")).strip()
        else:
            with _open_keyring() as keyring:
                key = keyring.get_password(KEYRING_SERVICE, provider) or ""
    except (UnusableFileError, KeyringUnavailableError) as error:
        raise UsageError(f"The stored key of {provider} cannot be read. {error} {again}") from None
    if not key:
        raise UsageError(f"The stored key of {provider} is gone. {again}")
    register_secrets([key])
    return key


def save(provider: str, key: str, storage: KeyStorage) -> None:
    if storage == "keyring":
        with _open_keyring() as keyring:
            keyring.set_password(KEYRING_SERVICE, provider, key)
            if keyring.get_password(KEYRING_SERVICE, provider) != key:
                raise KeyringUnavailableError("The system's keyring is switched off, and keeps nothing.")
    _folder().mkdir(0o700, parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile("w", encoding="utf-8", dir=_folder(), delete=False) as file:  # Its mode is 0600.
        file.write(key if storage == "file" else "")
    with suppress(KeyringUnavailableError):  # It may be the reason for a file.
        _remove_from(provider, "file" if storage == "keyring" else "keyring")
    Path(file.name).replace(path(provider, storage))
    read.cache_clear()


def remove(provider: str) -> None:
    """The key is no longer used even if this raises `KeyringUnavailableError`."""
    read.cache_clear()
    _remove_from(provider, "file")
    _remove_from(provider, "keyring")


def path(provider: str, storage: KeyStorage) -> Path:
    return _folder() / f"{provider}{_SUFFIXES[storage]}"


def allow_server(url: str) -> None:
    """Note that a flag or a trusted file names this server. A session's record is not enough: a store is any file."""
    if _is_enabled:
        marker = _server_marker(url)
        _allowed_servers.add(marker.name)
        with suppress(OSError):
            _folder().mkdir(0o700, parents=True, exist_ok=True)
            marker.touch()


def is_server_allowed(url: str) -> bool:
    marker = _server_marker(url)
    return marker.name in _allowed_servers or marker.exists()


def _server_marker(url: str) -> Path:
    return _folder() / f"server-{digest(os.fsencode(url.strip().partition('?')[0].rstrip('/')))}"


def _folder() -> Path:
    return user_data_dir() / "keys"


def _remove_from(provider: str, storage: KeyStorage) -> None:
    if not path(provider, storage).exists():
        return
    path(provider, storage).unlink()
    if storage == "keyring":
        with _open_keyring() as keyring:
            if keyring.get_password(KEYRING_SERVICE, provider) is not None:
                keyring.delete_password(KEYRING_SERVICE, provider)


@contextmanager
def _open_keyring() -> Iterator["KeyringBackend"]:
    from keyring import core, errors

    try:
        core.init_backend(core.recommended)  # Which leaves out those that only write a file.
        yield core.get_keyring()
    except KeyringUnavailableError:
        raise
    except errors.NoKeyringError:
        raise KeyringUnavailableError("No keyring is running here, as is usual on a server or over SSH.") from None
    except Exception as error:  # Each backend has errors of its own.
        reason = describe_error(error).rstrip(".!")
        raise KeyringUnavailableError(f"The system's keyring cannot be used ({reason:.200}).") from None
