"""Asks a user's function for a key. The redactors know the key before it is used."""

import asyncio
import inspect

from tierline.core.errors import describe
from tierline.foundation.models.credentials.credential import KeyFunction
from tierline.foundation.models.credentials.failures import causes, summary
from tierline.foundation.models.transport.faults import Fault
from tierline.foundation.redaction import keep_secret
from tierline.foundation.threads import in_thread

ADVICE = "Check the function that was given as api_key."


async def key_from(function: KeyFunction, seconds: float) -> str:
    try:
        async with asyncio.timeout(seconds) as deadline:
            key: object = function() if inspect.iscoroutinefunction(function) else await in_thread(function)
            if inspect.isawaitable(key):
                key = await key
    except Exception as error:
        if deadline.expired():
            what = f"was not asked, as the key function did not return in {seconds:g} seconds"
            raise Fault("transport", what, ADVICE) from None
        may_pass = any(isinstance(cause, ConnectionError | TimeoutError) for cause in causes(error))
        what = f"was not asked, as the key function failed ({summary(describe(error))})"
        raise Fault("transport" if may_pass else "auth", what, ADVICE) from None
    if not isinstance(key, str):
        raise Fault("auth", f"was not asked, as the key function returned {type(key).__name__} and not text", ADVICE)
    key = key.strip()
    keep_secret([key])
    if not (key and key.isascii() and key.isprintable()):
        raise Fault(
            "auth", "was not asked, as the function's key is empty or has a character that HTTP forbids", ADVICE
        )
    return key
