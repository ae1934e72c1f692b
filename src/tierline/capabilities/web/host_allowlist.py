"""The allowlist of hosts that someone else's program may reach. It is empty by default, and does no I/O."""

import re
from collections.abc import Iterable
from contextlib import suppress

from yarl import URL

from tierline.core.errors import UsageError

ANY_PUBLIC_HOST = "*"
_ENTRY = re.compile(r"([\w.-]+|\[[0-9a-fA-F:.]+\])(:\d{1,5})?")


class HostAllowlist:
    """Each entry is a host, a host with a port, or "*" for any whose address is public."""

    def __init__(self, entries: Iterable[str] = ()) -> None:
        if isinstance(entries, str):
            raise UsageError(f"hosts must be a list. Write hosts=[{entries!r}].")
        listed = [str(entry).strip() for entry in entries]
        self._public = ANY_PUBLIC_HOST in listed
        self._named = {_parse_entry(entry) for entry in listed if entry != ANY_PUBLIC_HOST}

    def is_listed(self, url: URL) -> bool:
        """Whether its host is listed, and so may be reached whatever its address is."""
        return not self._named.isdisjoint({(_normalize_host(url), None), (_normalize_host(url), url.port)})

    def refusal(self, url: URL) -> str | None:
        """Why no request may go there, if none may. An unlisted host's address is still to be judged."""
        if self._public or self.is_listed(url):
            return None
        return f"The host {url.host_port_subcomponent} is not among those that may be reached. Ask to have it listed."


def _parse_entry(entry: str) -> tuple[str, int | None]:
    if _ENTRY.fullmatch(entry):
        with suppress(ValueError):
            url = URL(f"//{entry}")
            return _normalize_host(url), url.explicit_port
    raise UsageError(
        f"{entry!r:.80} is not a host. Give one with no scheme or path, as in api.example.com or 127.0.0.1:8080, or "
        f"{ANY_PUBLIC_HOST} for every public host."
    )


def _normalize_host(url: URL) -> str:
    return (url.raw_host or "").lower().removesuffix(".")
