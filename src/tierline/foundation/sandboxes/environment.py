"""The allowlist of environment variables that a sandboxed command inherits, since a key can have any name."""

import os
import re
from collections.abc import Iterable
from fnmatch import fnmatchcase

from tierline.core.errors import UsageError

_TOOLCHAIN = re.compile(
    r"PATH|HOME|USER|LOGNAME|SHELL|LANG|LANGUAGE|LC_\w+|TZ|CI|VIRTUAL_ENV|CONDA_(PREFIX|DEFAULT_ENV)|PYTHON[A-Z]+"
    r"|(PYENV|RBENV)_(ROOT|VERSION)|(CARGO|RUSTUP|JAVA|VOLTA|PNPM|GEM|ANDROID)_HOME|RUSTUP_TOOLCHAIN|RUSTFLAGS"
    r"|GO(PATH|ROOT|FLAGS|MODCACHE|TOOLCHAIN)|NODE_(PATH|ENV|OPTIONS)|(NVM|ASDF|ASDF_DATA|SDKMAN|DEVELOPER)_DIR"
    r"|(GEM|PKG_CONFIG|LIBRARY|LD_LIBRARY)_PATH|CLASSPATH|CPATH|CC|CXX|(C|CXX|CPP|LD)FLAGS|SDKROOT|DOTNET_ROOT"
)
_NETWORK = re.compile(
    r"(HTTPS?|ALL|NO)_PROXY|SSL_CERT_(FILE|DIR)|(REQUESTS|CURL)_CA_BUNDLE|NODE_EXTRA_CA_CERTS|GOPROXY"
    r"|(PIP|UV)_(EXTRA_)?INDEX_URL|UV_DEFAULT_INDEX|PIP_(CERT|TRUSTED_HOST)|NPM_CONFIG_REGISTRY",
    re.IGNORECASE,
)
_PASSWORD_IN_ADDRESS = re.compile(r"://[^/\s]*@")


def inherited_environment(*, network: bool) -> dict[str, str]:
    return {
        name: value
        for name, value in os.environ.items()
        if _TOOLCHAIN.fullmatch(name) or (network and _NETWORK.fullmatch(name) and "@" not in value)
        if not _PASSWORD_IN_ADDRESS.search(value)
    }


def chosen_environment(entries: Iterable[str]) -> dict[str, str]:
    """What the user passes on: each entry is a name, a glob of names, or NAME=value."""
    chosen = {}
    for entry in entries:
        pattern, has_value, value = entry.partition("=")
        if not pattern or "\0" in entry:
            raise UsageError(f"env takes names, such as NODE_ENV or AWS_*, and NAME=value, but not {pattern!r:.60}.")
        if has_value:
            chosen[pattern] = value
        else:
            chosen |= {name: value for name, value in os.environ.items() if fnmatchcase(name, pattern)}
    return chosen
