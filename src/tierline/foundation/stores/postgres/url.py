"""Parses a Postgres URL. Its password goes to the server and nowhere else, even when the URL is malformed."""

import re
from urllib.parse import unquote

from tierline.core.errors import UsageError

_URL = re.compile(
    r"(?P<scheme>postgres(?:ql)?)://(?:(?P<user>[^:@/?]*)(?::(?P<password>[^@/?]*))?@)?"
    r"(?P<location>[^@?]*)(?:\?(?P<query>[^@]*))?",
    re.IGNORECASE,
)


def is_postgres_url(location: object) -> bool:
    return isinstance(location, str) and location.strip().lower().startswith(("postgresql://", "postgres://"))


def reject_unsupported_url(location: str, what: str) -> None:
    """Another URL, or libpq's other notation, must not become the name of a file: it may hold a password."""
    if found := re.search(r"([\w+]*)://|^postgres(?:ql)?:/|(?:^| )(?:host|dbname|password)=", location):
        kind = found[1] or "such"
        raise UsageError(f"There is no {kind} {what}. Give a file's path, or a URL that starts with postgresql://")


def malformed_url_error() -> UsageError:
    return UsageError(
        "That is not a Postgres URL. Write postgresql://USER:PASSWORD@HOST:PORT/DATABASE, with libpq's parameters "
        "after a ?. In a name or password, write @ as %40, / as %2F, ? as %3F, & as %26, % as %25 and a space as %20."
    )


class PostgresURL:
    """As text, it is the URL without its secrets."""

    def __init__(self, url: str) -> None:
        url = url.strip()
        found = _URL.fullmatch(url)
        # Around a stray @, / or ?, libpq would take a part of the password for the host, and name it in an error.
        if not found or not url.isprintable():
            raise malformed_url_error()
        scheme = found["scheme"].lower()
        user = f"{found['user']}@" if found["user"] else ""
        pairs = [pair.partition("=") for pair in (found["query"] or "").split("&") if pair]
        hidden = [pair for pair in pairs if re.search("password|secret|scram_.*_key", unquote(pair[0]), re.IGNORECASE)]
        query = "&".join("".join(pair) for pair in pairs if pair not in hidden)
        written = [secret for secret in (found["password"], *(pair[2] for pair in hidden)) if secret]
        self.url = scheme + url[len(scheme) :]
        # A short password is redacted only as a part of the URL, since ordinary text may have it too.
        self.secrets = (url, *written, *map(unquote, written)) if written else ()
        self._shown = f"{scheme}://{user}{found['location']}"
        if query:
            self._shown += f"?{query}"

    def __repr__(self) -> str:
        return self._shown
