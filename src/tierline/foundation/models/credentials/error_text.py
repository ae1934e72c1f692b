"""Describes a failure to get a credential, without the secret that the failure may quote."""

import re

from tierline.foundation.text.redaction import REDACTION_MARK, SecretRedactor

# Such a secret was never handed to us, so no redactor knows it. A file's path starts with a slash, and is kept.
_SECRET_LIKE = re.compile(r"(?<![\w+/=-])(?!/)(?=[\w+/=-]*\d)[\w+/=-]{24,}")
_MAX_SUMMARY_CHARS = 400


def redacted_error_summary(text: str) -> str:
    text = " ".join(SecretRedactor().redact(text)[: 10 * _MAX_SUMMARY_CHARS].split())
    return _SECRET_LIKE.sub(REDACTION_MARK, text)[:_MAX_SUMMARY_CHARS].rstrip(".")


def exception_chain(error: BaseException) -> list[BaseException]:
    """The error and those that led to it. Libraries wrap a network's failure in errors of their own."""
    chain = [error]
    while (earlier := chain[-1].__cause__ or chain[-1].__context__) and earlier not in chain:
        chain.append(earlier)
    return chain
