"""Downloads an OpenAPI document. All runs share it, so it is not asked for with the credentials of any one."""

from yarl import URL

from tierline.capabilities.openapi.client import OpenAPIExchange
from tierline.capabilities.openapi.credentials import OpenAPISecurityScheme, with_credentials
from tierline.capabilities.openapi.document import MAX_DOCUMENT, parse_document
from tierline.capabilities.openapi.requests import OpenAPIRequest
from tierline.capabilities.openapi.tools import OpenAPISettings, OpenAPITools
from tierline.capabilities.web.download import parse_web_url
from tierline.core.errors import ServerUnavailableError, ToolError, UsageError
from tierline.foundation.system.concurrency import run_in_thread


async def download_tools(settings: OpenAPISettings) -> OpenAPITools:
    url = settings.document_url
    assert url
    is_own_origin = not settings.base_url or str(settings.base_url.origin()) == str(url.origin())
    credentials = settings.credentials.fixed if is_own_origin else {}
    request = with_credentials(OpenAPIRequest("GET", ""), credentials, [OpenAPISecurityScheme()])
    title = f"The document at {url.with_query(None)}"
    try:
        data = await OpenAPIExchange(url, request, settings.timeout).download(MAX_DOCUMENT)
    except ToolError as error:
        advice = "Resume once it can be read, or give the document as a file."
        raise ServerUnavailableError(f"{title} cannot be read: {error}\n{advice}") from None
    return await run_in_thread(lambda: OpenAPITools(parse_document(data, title), settings))


def checked_url(text: object, what: str) -> URL:
    try:
        return parse_web_url(str(text))
    except ToolError:
        raise UsageError(
            f"{what} must start with http:// or https://, and hold no password. Give that as auth=."
        ) from None
