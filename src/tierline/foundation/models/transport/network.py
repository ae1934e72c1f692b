"""The machine's own proxy and certificate settings, read once for each endpoint."""

import os
import ssl
import urllib.request
from functools import cache

from yarl import URL

from tierline.core.errors import UsageError
from tierline.foundation.hosts import is_loopback

_BUNDLE_VARIABLES = ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE")


def proxy_for(url: URL) -> str | None:
    """aiohttp's own `trust_env` would look this up on a thread at every request, and would also send ~/.netrc."""
    if is_loopback(url.host or "") or urllib.request.proxy_bypass(f"{url.host}:{url.port}"):
        return None
    proxies = urllib.request.getproxies()
    proxy = proxies.get(url.scheme) or proxies.get("all")
    if proxy and proxy.startswith("socks"):
        raise UsageError(f"SOCKS proxies are not supported. Set {url.scheme.upper()}_PROXY to an HTTP proxy.")
    return f"http://{proxy}" if proxy and "://" not in proxy else proxy


def certificate_file() -> str | None:
    """The file of certificate authorities that the environment names, for a library that takes no SSL context."""
    return next(filter(None, map(os.environ.get, _BUNDLE_VARIABLES)), None)


def certificates() -> ssl.SSLContext:
    names = _BUNDLE_VARIABLES
    bundle = certificate_file()
    try:
        return _context(bundle, os.environ.get("SSL_CERT_DIR") or None)
    except OSError as error:
        raise UsageError(f"The certificates in {bundle} cannot be read ({error}). Check {', '.join(names)}.") from None


@cache
def _context(file: str | None, folder: str | None) -> ssl.SSLContext:
    return ssl.create_default_context(cafile=file, capath=folder)
