"""The system's Chromium, for tests and pictures of the Agent Lab. Playwright downloads no browser of its own."""

import os
import shutil
import subprocess
from contextlib import asynccontextmanager

from filelock import FileLock
from playwright.async_api import async_playwright

from tests.support.nodejs import CACHE, npm_package

AXE = "axe-core@4.14.1"
NAMES = ("chromium", "chromium-browser", "google-chrome")


def chromium() -> str:
    """The browser on the path. If there is none, root installs Debian's."""
    CACHE.mkdir(parents=True, exist_ok=True)
    with FileLock(CACHE / "chromium.lock"):  # Its program is on the path before the installation has finished.
        if not _found() and shutil.which("apt-get") and os.geteuid() == 0:
            _apt("update")
            _apt("install", "--no-install-recommends", "chromium", "fonts-dejavu-core")
    if not (found := _found()):
        raise RuntimeError("These tests need Chromium on the path. Install it, as with: sudo apt-get install chromium")
    return found


@asynccontextmanager
async def launched():
    async with (
        async_playwright() as playwright,
        await playwright.chromium.launch(executable_path=chromium()) as browser,
    ):
        yield browser


async def violations(page, *, colours_only=False) -> list[str]:
    """What axe finds wrong with the page as it stands."""
    if not await page.evaluate("'axe' in window"):
        await page.evaluate((npm_package(AXE) / "axe.min.js").read_text(encoding="utf-8"))
    options = {"resultTypes": ["violations"]} | ({"runOnly": ["color-contrast"]} if colours_only else {})
    found = await page.evaluate("(options) => axe.run(options).then((report) => report.violations)", options)
    return [f"{rule['id']}: {node['html']:.120} {node['failureSummary']}" for rule in found for node in rule["nodes"]]


def _found() -> str | None:
    return next(filter(None, map(shutil.which, NAMES)), None)


def _apt(*words: str) -> None:
    command = ["apt-get", "-qy", "-o", "DPkg::Lock::Timeout=300", *words]
    env = os.environ | {"DEBIAN_FRONTEND": "noninteractive"}
    done = subprocess.run(command, env=env, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"`{' '.join(command)}` failed:\n{done.stderr[-2000:]}")
