"""Calls a user's `api_key` function. The key is registered for redaction before it is used."""

import asyncio
import inspect

from tierline.core.errors import describe_error
from tierline.foundation.models.credentials.error_text import exception_chain, redacted_error_summary
from tierline.foundation.models.settings import KeyFunction
from tierline.foundation.models.transport.failures import ProviderFailure
from tierline.foundation.system.concurrency import run_in_thread
from tierline.foundation.text.redaction import register_secrets

KEY_FUNCTION_ADVICE = "Check the function that was given as api_key."


async def call_key_function(function: KeyFunction, seconds: float) -> str:
    try:
        async with asyncio.timeout(seconds) as deadline:
            key: object = function() if inspect.iscoroutinefunction(function) else await run_in_thread(function)
            if inspect.isawaitable(key):
                key = await key
    except Exception as error:
        if deadline.expired():
            description = f"was not asked, as the key function did not return in {seconds:g} seconds"
            raise ProviderFailure("transport", description, KEY_FUNCTION_ADVICE) from None
        is_transient = any(isinstance(cause, ConnectionError | TimeoutError) for cause in exception_chain(error))
        description = f"was not asked, as the key function failed ({redacted_error_summary(describe_error(error))})"
        raise ProviderFailure("transport" if is_transient else "auth", description, KEY_FUNCTION_ADVICE) from None
    if not isinstance(key, str):
        description = f"was not asked, as the key function returned {type(key).__name__} and not text"
        raise ProviderFailure("auth", description, KEY_FUNCTION_ADVICE)
    key = key.strip()
    register_secrets([key])
    if not (key and key.isascii() and key.isprintable()):
        description = "was not asked, as the function's key is empty or has a character that HTTP forbids"
        raise ProviderFailure("auth", description, KEY_FUNCTION_ADVICE)
    return key
