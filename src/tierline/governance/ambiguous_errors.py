"""Tells whether an exception leaves it open that a request arrived and took effect.

A network error is ambiguous unless something shows that the request never left. No client library is imported:
an exception is known by the names of its classes, by its attributes, and by the functions in its traceback.
"""

import errno
import re
from collections import deque
from collections.abc import Callable, Iterator
from enum import Enum, auto
from itertools import islice
from types import FrameType, TracebackType
from typing import Any, TypeVar

from tierline.core.errors import ToolError

T = TypeVar("T")
D = TypeVar("D")

MAX_LINKED_ERRORS = 10_000
_MAX_WRAPPERS = 32


class DeliveryStatus(Enum):
    AMBIGUOUS = auto()
    NETWORK = auto()  # Ambiguous, unless all that it wraps is UNSENT.
    UNSENT = auto()
    SILENT = auto()  # It says nothing of a lost request, though an exception behind it may.


# By package, the classes that decide. The first of an exception's classes that is named here counts, and "*" is any
# package, which covers the SDKs that use the customary names.
_FATES_BY_PACKAGE = {
    DeliveryStatus.AMBIGUOUS: {
        "*": "IncompleteRead IncompleteReadError RemoteProtocolError",
        "aiohttp": "ClientPayloadError ServerDisconnectedError SocketTimeoutError HttpProcessingError",
        "azure": "DecodeError",
        "botocore": "ResponseParserError ResponseStreamingError ChecksumError FlexibleChecksumError",
        "http": "BadStatusLine LineTooLong",
        "httpcore": "ReadError WriteError",
        "httplib2": "FailedToDecompressContent",
        "httpx": "ReadError WriteError DecodingError",
        "pymongo": "WriteConcernError ExecutionTimeout",
        "redis": "InvalidResponse",
        "requests": "ChunkedEncodingError ContentDecodingError",
        "subprocess": "TimeoutExpired",
        "urllib": "ContentTooShortError",
        "urllib3": "DecodeError",
    },
    DeliveryStatus.NETWORK: {
        "*": "TimeoutError Timeout TimeoutException ReadTimeout ReadTimeoutError RequestTimeout RequestTimeoutError "
        "APITimeoutError DeadlineExceeded TimedOut ConnectionError APIConnectionError ConnectionClosed "
        "ConnectionClosedError ConnectError ConnectionLost NetworkError TransportError SSLError SSLException",
        "aiohttp": "ClientConnectionError",
        "aiosmtplib": "SMTPServerDisconnected",
        "anyio": "BrokenResourceError EndOfStream",
        "azure": "ServiceRequestError ServiceResponseError",
        "botocore": "HTTPClientError",
        "pymongo": "ConnectionFailure",
        "smtplib": "SMTPServerDisconnected",
        "urllib3": "ProtocolError",
    },
    DeliveryStatus.UNSENT: {
        "*": "ConnectTimeout ConnectTimeoutError PoolTimeout InvalidURL",
        "aiohttp": "ClientConnectorError ConnectionTimeoutError ClientHttpProxyError ServerFingerprintMismatch",
        "botocore": "EndpointConnectionError",
        "builtins": "ConnectionRefusedError",
        "httpcore": "ConnectError ProxyError UnsupportedProtocol LocalProtocolError",
        "httpx": "ConnectError ProxyError UnsupportedProtocol LocalProtocolError",
        "pymongo": "ServerSelectionTimeoutError WaitQueueTimeoutError",
        "redis": "AuthenticationError AuthorizationError BusyLoadingError MaxConnectionsError",
        "requests": "MissingSchema InvalidSchema InvalidHeader",
        "socket": "gaierror herror",
        "sqlalchemy": "TimeoutError",  # Its pool's.
        "ssl": "SSLCertVerificationError",
        "urllib3": "EmptyPoolError LocationValueError",
    },
}
_FATES = {
    (package, name): fate
    for fate, packages in _FATES_BY_PACKAGE.items()
    for package, names in packages.items()
    for name in names.split()
}

# By package, the functions that run before a request is written. Many libraries raise one class for a connection
# that could not be made and for one that was lost, and only the traceback tells the two apart.
_CONNECT_FUNCTIONS = {
    "asyncio": "create_connection create_unix_connection start_tls",
    "asyncpg": "connect",
    "http": "connect",
    "MySQLdb": "Connect",
    "psycopg": "connect",
    "psycopg2": "connect",
    "pymysql": "connect",
    "redis": "connect connect_check_health get_connection",
    "smtplib": "connect ehlo helo starttls login mail rcpt",
    "socket": "create_connection",
    "ssl": "do_handshake",
    "urllib3": "connect",
}

# Every other 5xx is ambiguous. A gateway sends 502 and 504, and Cloudflare 520, 522 and 524, when it has lost the
# origin's reply. Stripe says to treat a 500 as indeterminate. Envoy answers 503 when the origin resets a connection,
# and Google says of its 503 that a write is not always safe to retry. A 408 means that the request was incomplete.
_REFUSING_5XX = {
    *(501, 505, 511),  # The method, the version or the network's login is refused.
    *(521, 523, 525, 526),  # Cloudflare could not connect to the origin.
    529,  # Overloaded.
}
# A server answers a write with these to point at its result. With 301, 307 and 308 it has not taken the request.
_SEE_RESULT_STATUSES = (302, 303)
# By package and function, the local variable in which a client keeps the redirects that it has followed.
_REDIRECT_HISTORIES = {
    ("aiohttp", "_request"): "history",
    ("httpx", "_send_handling_redirects"): "history",
    ("requests", "resolve_redirects"): "hist",
}
# UNKNOWN, INTERNAL and DATA_LOSS are gRPC's 500.
_AMBIGUOUS_GRPC = {"DEADLINE_EXCEEDED", "UNAVAILABLE", "CANCELLED", "UNKNOWN", "INTERNAL", "DATA_LOSS"}
# A lost connection, a server that shuts down, "statement completion unknown", and ODBC's timeout.
_AMBIGUOUS_SQLSTATE = re.compile(r"08(?!001|004|P01)...|57P0[12]|40003|HYT00")
# A server that shuts down, has killed the connection or has gone away, and a connection lost during a query.
_AMBIGUOUS_MYSQL = {1053, 1927, 2006, 2013, 2055}
_NETWORK_ERRNOS = {errno.EHOSTUNREACH, errno.EHOSTDOWN, errno.ENETUNREACH, errno.ENETDOWN, errno.ENETRESET}
_GATEWAY_PAGE = re.compile(r"\b5(0[0234]|2[024])\b|bad gateway|gateway time-?out|upstream", re.IGNORECASE)


def ambiguous_cause(error: BaseException) -> BaseException | None:
    """The exception in `error` which means that a request may have taken effect, or None for a plain failure.

    It looks through causes, contexts (even suppressed ones), groups, and exceptions that are held as arguments or
    attributes. If it cannot look at them all, the answer is `error` itself. It never raises.
    """
    if type(error) is TimeoutError:
        return error
    return _call_or_default(error, lambda: _find_ambiguous_error(error))


def _find_ambiguous_error(error: BaseException) -> BaseException | None:
    # With each exception goes whether a client has wrapped it as a failure to connect.
    queue = deque([(error, False)])
    seen = {(id(error), False): error}
    while queue:
        current, connecting = queue.popleft()
        fate = _request_fate(current)
        if fate is DeliveryStatus.AMBIGUOUS:
            return current
        excused = connecting and _package_name(type(current)) in ("builtins", "ssl", "anyio")
        if fate is DeliveryStatus.NETWORK and not excused and not _wraps_only_unsent(current):
            return current
        wrapped = _wrapped_errors(current)
        # The operating system's errors wrap nothing: what is behind a refused connection is an earlier attempt.
        explains = excused or (fate is DeliveryStatus.UNSENT and _package_name(type(current)) != "builtins")
        links = [(inner, explains) for inner in wrapped]
        context = _safe_getattr(current, "__context__")
        if context is not None and not any(context is inner for inner in wrapped):
            links.append((context, False))
        for inner, explained in links:
            if (id(inner), explained) not in seen:
                seen[id(inner), explained] = inner
                queue.append((inner, explained))
        if len(seen) > MAX_LINKED_ERRORS:
            return error
    return None


def _wraps_only_unsent(error: BaseException) -> bool:
    pending = [error]
    for _ in range(_MAX_WRAPPERS):
        current = pending.pop()
        fate = _request_fate(current)
        if fate is not DeliveryStatus.UNSENT:
            wrapped = _wrapped_errors(current)
            if fate is DeliveryStatus.AMBIGUOUS or not wrapped:
                return False
            pending += wrapped
        if not pending:
            return True
    return False


def _wrapped_errors(error: BaseException) -> list[BaseException]:
    """The exceptions that this one reports, as opposed to an earlier failure that was being handled."""
    candidates = [_safe_getattr(error, "__cause__"), _safe_getattr(error, "args"), _safe_getattr(error, "exceptions")]
    candidates += _call_or_default([], lambda: list(vars(error).values()))
    context = _safe_getattr(error, "__context__")
    catcher = next(_frames(context), None)
    if catcher and _package_name(catcher) == _package_name(type(error)):
        candidates.append(context)
    found: dict[int, BaseException] = {}
    for value in candidates:
        items = value[: MAX_LINKED_ERRORS + 1] if type(value) in (list, tuple) else [value]
        found |= {id(item): item for item in items if issubclass(type(item), BaseException)}
    return list(found.values())


def _request_fate(error: BaseException) -> DeliveryStatus:
    if issubclass(type(error), ToolError):
        return DeliveryStatus.AMBIGUOUS if _safe_getattr(error, "outcome") == "unknown" else DeliveryStatus.SILENT
    exchanges = _http_exchanges(error)
    if any(status in _SEE_RESULT_STATUSES and method not in ("GET", "HEAD") for method, status in exchanges):
        return DeliveryStatus.AMBIGUOUS  # Whatever became of the next request, this one arrived.
    if any(map(_is_connecting, _frames(error))):
        return DeliveryStatus.UNSENT
    classes = [(_package_name(base), base.__name__) for base in type(error).__mro__]
    for package, name in classes:
        if fate := _FATES.get((package, name)) or _FATES.get(("*", name)):
            # Some SDKs give a 408 the name of a timeout, or derive all their errors from a TransportError.
            refused = fate is DeliveryStatus.NETWORK and 400 <= (_http_status(error) or 0) < 500
            return DeliveryStatus.SILENT if refused else fate
    for classify in (_grpc_fate, _database_fate, _response_fate):
        if fate := classify(error, classes):
            return fate
    if ("builtins", "OSError") in classes and _int_attribute(error, "errno") in _NETWORK_ERRNOS:
        return DeliveryStatus.NETWORK
    return DeliveryStatus.SILENT


def _is_connecting(frame: FrameType) -> bool:
    return frame.f_code.co_name in _CONNECT_FUNCTIONS.get(_package_name(frame), "").split()


def _http_exchanges(error: BaseException) -> Iterator[tuple[str, int | None]]:
    """The method and the status of each HTTP request that is known to have been answered on the way to an error."""
    last = [error, _safe_getattr(error, "response"), *map(_parsed_response, _frames(error))]
    histories = [last, *(_safe_getattr(response, "history") for response in last)]
    for frame in _frames(error):
        origin = (_package_name(frame), frame.f_code.co_name)
        if origin in _REDIRECT_HISTORIES:
            histories.append(frame.f_locals.get(_REDIRECT_HISTORIES[origin]))
        elif origin == ("urllib", "http_error_302"):  # It handles every redirect.
            yield _call_or_default("", frame.f_locals["req"].get_method), frame.f_locals["code"]
    for history in histories:
        for response in history if type(history) in (list, tuple) else ():
            methods = (_safe_getattr(_safe_getattr(response, name), "method") for name in ("request", "request_info"))
            method = next(filter(None, methods), None)
            if type(method) is str:
                yield method, _http_status(response)


def _parsed_response(frame: FrameType) -> object:
    """What is being parsed, if this is the frame of `response.json()` or of `json.load(response)`."""
    if frame.f_code.co_name == "json":
        return frame.f_locals.get("self")
    if frame.f_code.co_name == "load" and _package_name(frame) in ("json", "simplejson"):
        return frame.f_locals.get("fp")
    return None


def _grpc_fate(error: Any, classes: list[tuple[str, str]]) -> DeliveryStatus | None:
    if ("google", "GoogleAPICallError") in classes and _package_name(type(_safe_getattr(error, "__cause__"))) == "grpc":
        return DeliveryStatus.SILENT  # Its status is a translation of the cause, which says more.
    if ("grpc", "RpcError") not in classes:
        return None
    code = _call_or_default("UNKNOWN", lambda: str(error.code().name))
    # gRPC tells a connection that was never made from one that was lost only in these words.
    unconnected = ("failed to connect to all addresses", "DNS resolution failed", "errors resolving")
    if code == "UNAVAILABLE" and _call_or_default(False, lambda: str(error.details()).startswith(unconnected)):
        return DeliveryStatus.UNSENT
    return DeliveryStatus.AMBIGUOUS if code in _AMBIGUOUS_GRPC else DeliveryStatus.SILENT


def _database_fate(error: Any, classes: list[tuple[str, str]]) -> DeliveryStatus | None:
    package, name = classes[0]
    first = _call_or_default(None, lambda: error.args[0])
    lost = _safe_getattr(error, "connection_invalidated") is True  # SQLAlchemy's verdict, for any driver.
    if package in ("pymysql", "MySQLdb", "mysql"):
        lost = type(first) is int and first in _AMBIGUOUS_MYSQL
    states = [_safe_getattr(error, "sqlstate"), _safe_getattr(error, "pgcode"), first if package == "pyodbc" else None]
    if state := next((state for state in states if type(state) is str), None):
        lost = lost or bool(_AMBIGUOUS_SQLSTATE.fullmatch(state))
    elif package in ("psycopg", "psycopg2"):
        lost = name in ("OperationalError", "DatabaseError")  # With no SQLSTATE, it is not the server's answer.
    elif ("pymongo", "BulkWriteError") in classes:
        lost = _call_or_default(False, lambda: bool(error.details["writeConcernErrors"]))
    return DeliveryStatus.AMBIGUOUS if lost else None


def _response_fate(error: Any, classes: list[tuple[str, str]]) -> DeliveryStatus | None:
    status = _http_status(error)
    unreadable = ("aiohttp", "ContentTypeError") in classes
    # A reply that could not be parsed. After a 2xx, the write did take effect.
    for frame in _frames(error):
        if parsed_status := _http_status(_parsed_response(frame)):
            status = parsed_status
            unreadable = True
    if ("tenacity", "RetryError") in classes:
        status = _call_or_default(None, lambda: _last_attempt_status(error.last_attempt))
    elif ("urllib3", "ResponseError") in classes:  # The status that used up the retries is only in the message.
        status = _call_or_default(None, lambda: int(re.findall(r"\d{3}", error.args[0])[0]))
    elif status is None and any(name == "JSONDecodeError" for _, name in classes):
        page = _safe_getattr(error, "doc")
        if type(page) is str and not page.lstrip().startswith(("{", "[")) and _GATEWAY_PAGE.search(page[:4096]):
            return DeliveryStatus.AMBIGUOUS
    if status is None:
        return None
    lost = (status >= 500 and status not in _REFUSING_5XX) or (unreadable and status < 400)
    return DeliveryStatus.AMBIGUOUS if lost else DeliveryStatus.SILENT


def _last_attempt_status(attempt: Any) -> int | None:
    return None if attempt.failed else _http_status(attempt.result(0))


def _http_status(holder: Any) -> int | None:
    """The HTTP status of a response, or of an exception that has one or holds a response."""
    response = _safe_getattr(holder, "response")
    candidates = [
        _int_attribute(owner, name)
        for owner in (holder, response, _safe_getattr(holder, "resp"))
        for name in ("status_code", "status", "http_status", "statusCode")
    ]
    if type(response) is dict:  # botocore's.
        candidates.append(_call_or_default(None, lambda: int(response["ResponseMetadata"]["HTTPStatusCode"])))
    if _package_name(type(holder)) in ("google", "urllib"):
        candidates.append(_int_attribute(holder, "code"))
    if _package_name(type(holder)) == "xmlrpc":
        candidates.append(_int_attribute(holder, "errcode"))
    return next((status for status in candidates if status and 200 <= status < 600), None)


def _frames(error: object) -> Iterator[FrameType]:
    """From the frame that caught an exception to the one that raised it."""

    def walk(traceback: object) -> Iterator[FrameType]:
        while type(traceback) is TracebackType:
            yield traceback.tb_frame
            traceback = traceback.tb_next

    return islice(walk(_safe_getattr(error, "__traceback__")), 1_000)


def _package_name(origin: type | FrameType) -> str:
    module = origin.f_globals.get("__name__") if isinstance(origin, FrameType) else _safe_getattr(origin, "__module__")
    package = module.partition(".")[0] if type(module) is str else ""
    return {"httpx2": "httpx", "httpcore2": "httpcore"}.get(package, package)


def _int_attribute(holder: object, name: str) -> int | None:
    value = _safe_getattr(holder, name)
    return _call_or_default(None, lambda: int(value) if isinstance(value, int | str) else None)


def _safe_getattr(holder: object, name: str) -> Any:
    return _call_or_default(None, lambda: getattr(holder, name, None))


def _call_or_default(default: D, read: Callable[[], T]) -> T | D:
    """An exception's attributes are other people's code, which may raise anything."""
    try:
        return read()
    except BaseException:
        return default
