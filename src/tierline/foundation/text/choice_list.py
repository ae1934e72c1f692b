"""Formats a list of choices for a tool's description.

The list is sent with every request, so the more choices there are, the shorter each description is cut.
"""

from collections.abc import Mapping

DESCRIPTION_BUDGET = 16_000  # Characters of all the descriptions together.
MAX_DESCRIPTION_WIDTH = 1024
MIN_DESCRIPTION_WIDTH = 80


def format_choice_list(descriptions: Mapping[str, str]) -> str:
    width = MAX_DESCRIPTION_WIDTH
    left = DESCRIPTION_BUDGET
    for done, length in enumerate(sorted(map(len, descriptions.values()))):  # Short ones leave room for long ones.
        if min(length, MAX_DESCRIPTION_WIDTH) > (share := left // (len(descriptions) - done)):
            width = max(MIN_DESCRIPTION_WIDTH, share)
            break
        left -= min(length, MAX_DESCRIPTION_WIDTH)
    cut = {name: text if len(text) <= width else f"{text[: width - 1]}…" for name, text in descriptions.items()}
    return "\n".join(f"- {name}: {text}" for name, text in cut.items())
