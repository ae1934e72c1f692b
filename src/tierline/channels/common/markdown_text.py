"""Puts text into Markdown so that it stays text."""

import re

# What could begin a link, an image, a tag, code or emphasis. An underscore within a word does not.
_MARKUP = re.compile(r"[\\`*\[\]<&~]|(?<![^\W_])_|_(?![^\W_])|^[#>+=|-]", re.MULTILINE)


def code_fence(text: str, language: str = "") -> str:
    fence = "`" * max(3, max(map(len, re.findall("`+", text)), default=0) + 1)
    return "\n".join([fence + language, text.removesuffix("\n"), fence])


def escape_markdown(text: str) -> str:
    return _MARKUP.sub(r"\\\g<0>", text)
