"""The machine's proxy and TLS certificate settings, read once for each endpoint."""

import ipaddress
import os
import re
import ssl
import sys
import urllib.request
from contextlib import suppress
from functools import cache

from yarl import URL

from tierline.core.errors import UsageError
from tierline.foundation.system.hosts import is_loopback

_BUNDLE_VARIABLES = ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE")
_HOST_WITH_PORT = re.compile(r"(\[.*\]|[^:]*):([0-9]{1,5})")


def proxy_for(url: URL) -> str | None:
    """aiohttp's own `trust_env` would look this up on a thread at every request, and would also send ~/.netrc."""
    if bypasses_proxy(url):
        return None
    proxies = urllib.request.getproxies()
    proxy = proxies.get(url.scheme) or proxies.get("all")
    if proxy and proxy.startswith("socks"):
        raise UsageError(f"SOCKS proxies are not supported. Set {url.scheme.upper()}_PROXY to an HTTP proxy.")
    return f"http://{proxy}" if proxy and "://" not in proxy else proxy


def bypasses_proxy(url: URL) -> bool:
    host = (url.raw_host or "").rstrip(".")
    exemptions = urllib.request.getproxies().get("no", "").lower().replace(",", " ").split()
    if is_loopback(host) or any(_no_proxy_entry_matches(entry, host, url.port) for entry in exemptions):
        return True
    return bool(urllib.request.proxy_bypass(f"{url.host}:{url.port}"))  # It has the settings of macOS and Windows.


def _no_proxy_entry_matches(entry: str, host: str, port: int | None) -> bool:
    """Whether one entry of NO_PROXY covers a host. urllib takes neither ranges nor wildcards. No name is looked up."""
    if with_port := _HOST_WITH_PORT.fullmatch(entry):
        if int(with_port[2]) != port:
            return False
        entry = with_port[1]
    if entry == "*":
        return True
    with suppress(ValueError):
        network = ipaddress.ip_network(re.sub(r"[\[\]]", "", entry), strict=False)
        return ipaddress.ip_address(host) in network
    domain = entry.lstrip("*").strip(".")
    return host.endswith(f".{domain}") or (host == domain and not entry.startswith("*."))


def certificate_file() -> str | None:
    """The file of certificate authorities that the environment names, for a library that takes no SSL context."""
    return next(filter(None, map(os.environ.get, _BUNDLE_VARIABLES)), None)


def default_ssl_context() -> ssl.SSLContext:
    """Trusts the authorities that the environment names, or else those that the system does."""
    bundle = certificate_file()
    try:
        return _create_ssl_context(bundle, os.environ.get("SSL_CERT_DIR") or None)
    except OSError as error:
        names = ", ".join(_BUNDLE_VARIABLES)
        raise UsageError(f"The certificates in {bundle} cannot be read ({error}). Check {names}.") from None


@cache
def _create_ssl_context(file: str | None, folder: str | None) -> ssl.SSLContext:
    # On Linux, OpenSSL's file is the system's store, and truststore would load it again for every connection.
    openssl_has_them = sys.platform not in ("darwin", "win32") and ssl.get_default_verify_paths().cafile
    if file or folder or openssl_has_them:
        return ssl.create_default_context(cafile=file, capath=folder)
    import truststore

    return truststore.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
