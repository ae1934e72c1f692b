"""Describes a failure to get a credential, without the secret that the failure may quote."""

import re

from tierline.foundation.redaction import MARK, Redactor

# Such a secret was never handed to us, so no redactor knows it. A file's path starts with a slash, and is kept.
_OPAQUE = re.compile(r"(?<![\w+/=-])(?!/)(?=[\w+/=-]*\d)[\w+/=-]{24,}")
_LONGEST = 400


def summary(text: str) -> str:
    text = " ".join(Redactor().redact(text)[: 10 * _LONGEST].split())
    return _OPAQUE.sub(MARK, text)[:_LONGEST].rstrip(".")


def causes(error: BaseException) -> list[BaseException]:
    """The error and those that led to it. Libraries wrap a network's failure in errors of their own."""
    chain = [error]
    while (earlier := chain[-1].__cause__ or chain[-1].__context__) and earlier not in chain:
        chain.append(earlier)
    return chain
