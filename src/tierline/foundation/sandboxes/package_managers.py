"""What npm, pip, uv, cargo and Go need in the sandbox: the user's settings less their keys, and caches to write to.

The user's own caches stay read-only, since programs outside the sandbox run what is in them.
"""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from tierline.foundation.system.paths import is_within, real_path

MAX_SETTINGS_FILE = 1_000_000  # Bytes of a file of settings or certificates.

_VARIABLE = re.compile(
    r"(PIP|UV|NPM_CONFIG|YARN|COREPACK|CARGO_(HTTP|NET|REGISTRIES|REGISTRY))_\w+|GIT_SSL_CA(INFO|PATH)"
    r"|GO(PROXY|PRIVATE|NOPROXY|SUMDB|NOSUMDB|INSECURE)",
    re.IGNORECASE,
)
# Where things are kept outside the sandbox, where it would find nothing or could not write.
_LOCATION = re.compile(r"cache|prefix|config_file|(user|global)config|store.dir|_dir$|_home$|_folder$", re.IGNORECASE)
_SECRET_NAME = re.compile(r"auth|token|passw|secret|credential|username|key|otp|client.cert", re.IGNORECASE)
_SECRET_VALUE = re.compile(r"PRIVATE KEY|[?&]\w*(token|key|sig\w*)=", re.IGNORECASE)
_ADDRESS_WITH_USER = re.compile(r"(?<=://)[^/\s]*@")
_CERTIFICATE_SETTING = re.compile(r"^[ \t]*(?:cafile|cert|cainfo)\s*[=:]\s*[\"']?([^\"'\r\n]+)", re.MULTILINE)
_SETTINGS_VARIABLES = {
    ".npmrc": "NPM_CONFIG_USERCONFIG",
    ".config/pip/pip.conf": "PIP_CONFIG_FILE",
    ".config/go/env": "GOENV",
}
_CERTIFICATE_VARIABLES = (
    *("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "NODE_EXTRA_CA_CERTS", "PIP_CERT", "GIT_SSL_CAINFO"),
    *("NPM_CONFIG_CAFILE", "npm_config_cafile", "CARGO_HTTP_CAINFO"),
)


def copy_settings(tmp: Path) -> None:
    """Fill a session's new temporary folder."""
    for name, text in _settings_files():
        (tmp / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp / name).write_text("".join(_public_lines(text)), encoding="utf-8")


def variables(tmp: Path, seen_as: Path, opened: Sequence[Path], *, network: bool) -> dict[str, str]:
    """`tmp` is the session's temporary folder, which the command knows as `seen_as`. It can write `opened`."""
    public = {name: _ADDRESS_WITH_USER.sub("", value) for name, value in os.environ.items()}
    # Also with no network: under other settings, uv would find its lock file out of date.
    found = {"UV_LINK_MODE": "copy"} | {name: value for name, value in public.items() if _is_public(name, value)}
    for name, variable in _SETTINGS_VARIABLES.items():
        if os.path.lexists(tmp / name):
            found[variable] = f"{seen_as}/{name}"
    if os.path.lexists(tmp / ".config/uv/uv.toml"):  # UV_CONFIG_FILE would switch off the project's own settings.
        found["XDG_CONFIG_DIRS"] = f"{seen_as}/.config:/etc/xdg"
    if not network:  # Or they try again for up to a minute.
        found |= {"npm_config_fetch_retries": "0", "PIP_RETRIES": "1", "UV_HTTP_RETRIES": "0", "CARGO_NET_RETRY": "0"}

    def is_closed(variable: str, usual: str) -> bool:
        return not is_within(real_path(os.environ.get(variable) or os.path.expanduser(usual)), opened)

    if is_closed("npm_config_cache", "~/.npm"):
        found["npm_config_cache"] = f"{seen_as}/.cache/npm"
    # Once a command has downloaded into the session's cache, the later ones build from it.
    has_crates = os.path.lexists(tmp / ".cargo/registry/cache") or os.path.lexists(tmp / ".cargo/git")
    if (network or has_crates) and is_closed("CARGO_HOME", "~/.cargo"):
        found["CARGO_HOME"] = f"{seen_as}/.cargo"
    if (network or os.path.lexists(tmp / ".go/pkg/mod")) and is_closed("GOPATH", "~/go"):
        found |= {"GOPATH": f"{seen_as}/.go", "GOMODCACHE": f"{seen_as}/.go/pkg/mod"}
    # Outside a virtual environment, pip would install into the empty home, and it would be gone with the command.
    if "PYTHONUSERBASE" not in os.environ and not any(Path(os.path.expanduser("~/.local/lib")).glob("python*")):
        found["PYTHONUSERBASE"] = f"{seen_as}/.local"
    return found


def certificate_paths() -> Iterator[Path]:
    """The files of public certificates that the settings name."""
    names = [os.environ.get(name, "") for name in _CERTIFICATE_VARIABLES]
    names += [name.strip() for _, text in _settings_files() for name in _CERTIFICATE_SETTING.findall(text)]
    for path in {real_path(os.path.expanduser(name)) for name in names if name.startswith(("/", "~"))}:
        text = _read(path)
        if "BEGIN CERTIFICATE" in text and "PRIVATE KEY" not in text:
            yield path


def _settings_files() -> Iterator[tuple[str, str]]:
    """For each program, where its settings go in the temporary folder, and the text of the user's."""
    home = Path(os.path.expanduser("~"))
    config = Path(os.environ.get("XDG_CONFIG_HOME") or home / ".config")
    mac_config = home / "Library/Application Support"
    cargo = Path(os.environ.get("CARGO_HOME") or home / ".cargo")
    get = os.environ.get
    places: dict[str, list[str | Path | None]] = {
        ".npmrc": [get("NPM_CONFIG_USERCONFIG"), get("npm_config_userconfig"), home / ".npmrc"],
        ".config/pip/pip.conf": [
            *(get("PIP_CONFIG_FILE"), config / "pip/pip.conf", mac_config / "pip/pip.conf", home / ".pip/pip.conf")
        ],
        ".config/uv/uv.toml": [get("UV_CONFIG_FILE"), config / "uv/uv.toml"],
        ".config/go/env": [config / "go/env"],
        ".cargo/config.toml": [cargo / "config.toml", cargo / "config"],
    }
    for name, candidates in places.items():
        if text := next(filter(None, (_read(Path(path)) for path in candidates if path)), ""):
            yield name, text


def _public_lines(text: str) -> Iterator[str]:
    """An address loses its password and stays, or packages would come from the public registry in its place."""
    is_dropped = False
    is_in_variables = False  # Cargo's [env] holds variables of any name.
    for line in text.splitlines(keepends=True):
        line = _ADDRESS_WITH_USER.sub("", line)
        if re.match(r"\s*\[+[\w.\"' -]+\]+\s*$", line):
            is_dropped = False
            is_in_variables = line.strip().startswith("[env")
        elif setting := re.match(r"\s*([^\s=]+)\s*=|\s*([\w-]+)\s*:\s", line):
            key = (setting[1] or setting[2]).rpartition(":")[2]
            is_dropped = bool(_SECRET_NAME.search(key) or _LOCATION.search(key))
        has_secret = _SECRET_VALUE.search(line) or re.search(r"[{,]\s*(token|password)\s*=", line)
        if not (is_dropped or is_in_variables or has_secret or line.lstrip().startswith(("#", ";"))):
            yield line


def _is_public(name: str, value: str) -> bool:
    if not _VARIABLE.fullmatch(name) or _SECRET_NAME.search(name) or _LOCATION.search(name):
        return False
    return not (_SECRET_VALUE.search(value) or "@" in value)


def _read(path: Path) -> str:
    with suppress(OSError):
        if path.is_file() and path.stat().st_size <= MAX_SETTINGS_FILE:
            return path.read_text("utf-8-sig", errors="replace")
    return ""
