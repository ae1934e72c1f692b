"""Real clients against real servers that fail: which of their exceptions leave a write's outcome open."""

import asyncio
import io
import json
import smtplib
import socket
import ssl
import subprocess
import sys
import urllib.error
import urllib.request
from functools import partial
from http import HTTPStatus
from types import SimpleNamespace

import aiohttp
import anthropic
import botocore.config
import botocore.session
import httpx
import httpx2
import openai
import psycopg
import pytest
import requests
import tenacity
import urllib3
from azure.core import PipelineClient
from azure.core.pipeline.policies import RetryPolicy
from azure.core.rest import HttpRequest

from tests.support.faulty_servers import faulty_url, redirecting_url, refusing_port, reset, tcp_server, wait_for_close
from tests.support.postgres import sql
from tierline import ToolError
from tierline.governance.ambiguous_errors import MAX_LINKED_ERRORS, ambiguous_cause

BRIEF = 0.05  # Seconds, for a wait that cannot end in any other way.
LONG = 60
TLS = ssl.create_default_context()  # Each of these is slow to make.
AWS = botocore.session.Session()


@pytest.fixture(autouse=True)
def only_loopback(monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    monkeypatch.setenv("NO_PROXY", "*")
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")


def raised(work, *arguments):
    try:
        work(*arguments)
    except Exception as error:
        return error
    pytest.fail("It raised nothing.")


def is_ambiguous(work, *arguments):
    return ambiguous_cause(raised(work, *arguments)) is not None


def with_urllib(url, connect=LONG, read=LONG):
    try:
        with urllib.request.urlopen(url, b"{}", timeout=min(connect, read)) as response:
            response.read()
    except urllib.error.HTTPError as error:
        error.close()
        raise


def with_requests(url, connect=LONG, read=LONG):
    requests.post(url, json={}, timeout=(connect, read)).raise_for_status()


def with_urllib3(url, connect=LONG, read=LONG):
    retries = urllib3.Retry(0, allowed_methods=None, status_forcelist=range(400, 600))
    with urllib3.PoolManager(timeout=urllib3.Timeout(connect=connect, read=read), retries=retries) as pool:
        pool.request("POST", url, json={})


def with_httpx(url, connect=LONG, read=LONG, library=httpx):
    library.post(url, json={}, verify=TLS, timeout=library.Timeout(read, connect=connect)).raise_for_status()


def with_async_httpx(url, connect=LONG, read=LONG, library=httpx):
    async def post():
        async with library.AsyncClient(verify=TLS, timeout=library.Timeout(read, connect=connect)) as client:
            (await client.post(url, json={})).raise_for_status()

    asyncio.run(post())


def with_aiohttp(url, connect=LONG, read=LONG):
    async def post():
        timeout = aiohttp.ClientTimeout(sock_connect=connect, sock_read=read)
        async with aiohttp.ClientSession(timeout=timeout) as session, session.post(url, json={}) as response:
            await response.json()

    asyncio.run(post())


def with_botocore(url, connect=LONG, read=LONG):
    config = botocore.config.Config(connect_timeout=connect, read_timeout=read, retries={"total_max_attempts": 1})
    keys = {"aws_access_key_id": "test", "aws_secret_access_key": "test"}
    client = AWS.create_client("sqs", "us-east-1", endpoint_url=url, config=config, **keys)
    try:
        client.send_message(QueueUrl=url, MessageBody="pay")
    finally:
        client.close()


def with_azure(url, connect=LONG, read=LONG):
    with PipelineClient(url, policies=[RetryPolicy.no_retries()]) as client:
        request = HttpRequest("POST", url, json={})
        client.send_request(request, connection_timeout=connect, read_timeout=read).raise_for_status()


def with_sdk(library, client_class, url, connect=LONG, read=LONG):
    timeout = library.Timeout(read, connect=connect)
    http = library.DefaultHttpxClient(verify=TLS)
    with client_class(base_url=url, api_key="test", max_retries=0, timeout=timeout, http_client=http) as client:
        client.post("/pay", cast_to=object, body={})


CLIENTS = {
    "urllib": with_urllib,
    "requests": with_requests,
    "urllib3": with_urllib3,
    "httpx": with_httpx,
    "async httpx": with_async_httpx,
    "httpx2": partial(with_httpx, library=httpx2),
    "async httpx2": partial(with_async_httpx, library=httpx2),
    "aiohttp": with_aiohttp,
    "botocore": with_botocore,
    "azure": with_azure,
    "openai": partial(with_sdk, openai, openai.OpenAI),
    "anthropic": partial(with_sdk, anthropic, anthropic.Anthropic),
}
LOST = ["hang", "reset", "close", "garbage", "short body", "short chunk", "stalled body", 500, 502, 503, 504, 524]
REFUSED = ["refused", "unanswered", "tls untrusted", "tls hang", "tls reset", "tls absent", 400, 408, 429, 501, 521]


def meet(client, fault):
    with faulty_url(fault) as url:
        connect = BRIEF if fault in ("unanswered", "tls hang") else LONG
        client(url, connect, BRIEF if fault in ("hang", "stalled body") else LONG)


@pytest.mark.slow
@pytest.mark.parametrize("client", CLIENTS.values(), ids=CLIENTS)
def test_a_request_is_ambiguous_if_it_was_lost_and_not_if_it_was_refused(client):
    assert [fault for fault in LOST + REFUSED if is_ambiguous(meet, client, fault)] == LOST


@pytest.mark.parametrize("client", CLIENTS.values(), ids=CLIENTS)
def test_a_name_that_does_not_resolve_is_a_plain_failure(client, monkeypatch):
    def no_such_name(*_, **__):
        raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")

    monkeypatch.setattr(socket, "getaddrinfo", no_such_name)

    assert not is_ambiguous(client, "http://localhost:1")


@pytest.mark.parametrize("client", [with_urllib, with_requests, with_httpx, with_aiohttp, CLIENTS["openai"]])
def test_an_invalid_url_is_a_plain_failure(client):
    assert not is_ambiguous(client, "htp://127.0.0.1")


@pytest.mark.slow
@pytest.mark.parametrize("client", CLIENTS.values(), ids=CLIENTS)
def test_a_retry_is_ambiguous_if_either_attempt_was(client):
    def retry(first, second):
        try:
            meet(client, first)
        except Exception:
            meet(client, second)

    lost = [("hang", "refused"), ("reset", "unanswered"), ("close", 409), ("refused", "close"), ("refused", "hang")]
    refused = [("refused", "refused"), ("unanswered", "refused"), ("refused", "unanswered")]

    assert [faults for faults in lost + refused if is_ambiguous(retry, *faults)] == lost


def test_a_wait_for_a_pooled_connection_is_a_plain_failure():
    with (
        faulty_url("stalled body") as url,
        httpx.Client(limits=httpx.Limits(max_connections=1), timeout=httpx.Timeout(LONG, pool=BRIEF)) as client,
        client.stream("GET", url),
    ):
        assert not is_ambiguous(client.post, url)


@pytest.mark.parametrize("library", [requests, httpx])
def test_a_page_that_is_not_json_is_judged_by_its_status(library):
    def pay(status):
        with faulty_url(status) as url:
            library.post(url).json()

    assert [status for status in (200, 403, 502) if is_ambiguous(pay, status)] == [200, 502]


def load_with_urllib(method, url):
    try:
        with urllib.request.urlopen(urllib.request.Request(url, method=method)) as response:
            json.load(response)
    except urllib.error.HTTPError as error:
        error.close()
        raise


def load_with_aiohttp(method, url):
    async def load():
        async with aiohttp.request(method, url) as response:
            response.raise_for_status()

    asyncio.run(load())


FOLLOWERS = {
    "urllib": load_with_urllib,
    "requests": lambda method, url: requests.request(method, url).raise_for_status(),
    "requests json": lambda method, url: requests.request(method, url).json(),
    "httpx": lambda method, url: httpx.request(method, url, verify=TLS, follow_redirects=True).raise_for_status(),
    "httpx, not following": lambda method, url: httpx.request(method, url, verify=TLS).raise_for_status(),
    "aiohttp": load_with_aiohttp,
}


@pytest.mark.parametrize("fault", ["refused", 404])
@pytest.mark.parametrize("client", FOLLOWERS.values(), ids=FOLLOWERS)
def test_a_write_that_was_redirected_to_its_result_has_arrived(client, fault):
    def follow(method, status):
        with faulty_url(fault) as target, redirecting_url(status, target) as url:
            client(method, url)

    arrived = [("POST", 302), ("POST", 303)]
    harmless = [("POST", 301), ("POST", 307), ("POST", 308), ("GET", 302), ("GET", 303)]

    assert [case for case in arrived + harmless if is_ambiguous(follow, *case)] == arrived


def test_json_that_is_loaded_from_a_response_is_ambiguous_if_it_was_cut_short():
    with faulty_url("short body of no length") as url:
        assert is_ambiguous(load_with_urllib, "POST", url)
    assert not is_ambiguous(json.load, io.StringIO('{"id":'))


def test_text_that_is_not_json_is_ambiguous_only_if_it_is_a_gateways_page():
    texts = ["<h1>502 Bad Gateway</h1>", "upstream connect error", "<h1>Not found</h1>", '{"total": 502', ""]

    assert [text for text in texts if is_ambiguous(json.loads, text)] == texts[:2]


def explicit(work):
    try:
        work()
    except Exception as error:
        raise RuntimeError("The payment failed.") from error


def implicit(work):
    try:
        work()
    except Exception:
        raise ToolError("The payment failed.")  # noqa: B904


def suppressed(work):
    try:
        work()
    except Exception:
        raise ToolError("The payment failed.") from None


def as_argument(work):
    raise RuntimeError("The payment failed.", raised(work))


def in_groups(work):
    raise ExceptionGroup("", [ValueError(), raised(meet, with_httpx, "refused"), ExceptionGroup("", [raised(work)])])


def with_tenacity(work):
    tenacity.Retrying(stop=tenacity.stop_after_attempt(2))(work)


@pytest.mark.parametrize("wrap", [explicit, implicit, suppressed, as_argument, in_groups, with_tenacity])
def test_a_wrapped_error_is_judged_as_the_error_itself(wrap):
    assert type(ambiguous_cause(raised(wrap, partial(meet, with_httpx, "hang")))) is httpx.ReadTimeout
    assert not is_ambiguous(wrap, partial(meet, with_httpx, "unanswered"))


def test_retries_that_end_on_a_response_are_judged_by_its_status():
    def pay(status):
        retrying = tenacity.Retrying(stop=tenacity.stop_after_attempt(2), retry=tenacity.retry_if_result(bool))
        with faulty_url(status) as url:
            retrying(httpx.post, url)

    assert [status for status in (429, 502) if is_ambiguous(pay, status)] == [502]


@pytest.mark.slow
def test_mail_is_ambiguous_only_once_its_text_is_on_its_way():
    def send(failing_at, fail):
        def converse(connection):
            with connection.makefile("rb") as lines:
                connection.sendall(b"220 ready\r\n")
                while not (line := lines.readline().lower()).startswith(failing_at):
                    if line.startswith((b"ehlo", b"mail", b"rcpt", b"data")):
                        connection.sendall(b"354 go on\r\n" if line.startswith(b"data") else b"250 ok\r\n")
            fail(connection)

        timeout = 0.5 if fail is wait_for_close else LONG
        with tcp_server(converse) as port, smtplib.SMTP("127.0.0.1", port, "localhost", timeout) as client:
            client.sendmail("shop@example.com", "buyer@example.com", "Paid.")

    assert is_ambiguous(send, b".", reset)
    assert is_ambiguous(send, b".", wait_for_close)
    assert not is_ambiguous(send, b".", lambda connection: connection.sendall(b"554 refused\r\n"))
    assert not is_ambiguous(send, b"rcpt", reset)
    with refusing_port() as port:
        assert not is_ambiguous(smtplib.SMTP, "127.0.0.1", port, "localhost")


@pytest.mark.slow
def test_postgres_is_ambiguous_only_when_the_connection_is_lost(postgres_url):
    def execute(statement, before_commit=lambda db: None):
        with psycopg.connect(postgres_url) as db:
            db.execute(statement)
            before_commit(db)

    def cut(db):
        with socket.fromfd(db.fileno(), socket.AF_INET, socket.SOCK_STREAM) as connection:
            connection.shutdown(socket.SHUT_RDWR)

    sql(postgres_url, "CREATE TABLE payments (id int PRIMARY KEY)")

    assert is_ambiguous(execute, "SELECT pg_terminate_backend(pg_backend_pid())")
    assert is_ambiguous(execute, "INSERT INTO payments VALUES (1)", cut)
    assert not is_ambiguous(execute, "INSERT INTO payments VALUES (2), (2)")
    assert not is_ambiguous(execute, "SET statement_timeout = 1; SELECT pg_sleep(60)")
    assert not is_ambiguous(psycopg.connect, postgres_url + "_absent")
    with refusing_port() as port:
        assert not is_ambiguous(psycopg.connect, f"postgresql://127.0.0.1:{port}")


def test_a_command_that_timed_out_is_ambiguous_and_one_that_failed_is_not():
    assert is_ambiguous(partial(subprocess.run, [sys.executable, "-c", "while True: pass"], timeout=BRIEF))
    assert not is_ambiguous(partial(subprocess.run, [sys.executable, "-c", "1 / 0"], check=True))


def test_a_bare_timeout_is_ambiguous_even_while_connecting():
    with faulty_url("unanswered") as url:
        assert is_ambiguous(socket.create_connection, ("127.0.0.1", int(url.rpartition(":")[2])), BRIEF)


def foreign(name, *arguments, **attributes):
    """An exception shaped as those of a library that the tests do not install."""
    module, _, name = name.rpartition(".")
    return type(name, (Exception,), {"__module__": module, **attributes})(*arguments)


def rpc_error(code, details=""):
    return foreign("grpc.RpcError", code=lambda _: SimpleNamespace(name=code), details=lambda _: details)


@pytest.mark.parametrize(
    ("lost", "refused"),
    [
        (ToolError("", outcome="unknown"), ToolError("It timed out with a 502.")),
        (ConnectionResetError(), ConnectionRefusedError()),
        (BrokenPipeError(), FileNotFoundError()),
        (foreign("shop.ApiError", status_code=502), foreign("shop.ApiError", status_code=422)),
        (foreign("shop.ApiError", status=HTTPStatus.GATEWAY_TIMEOUT), foreign("shop.ApiError", status="declined")),
        (
            foreign("shop.ApiError", response=httpx.Response(500)),
            foreign("shop.ApiError", response=httpx.Response(200)),
        ),
        (foreign("stripe.APIError", http_status=500), foreign("stripe.CardError", http_status=402)),
        (foreign("google.api_core.BadGateway", code=502), foreign("shop.OutOfStock", code=502)),
        (rpc_error("DEADLINE_EXCEEDED"), rpc_error("INVALID_ARGUMENT")),
        (rpc_error("UNAVAILABLE", "Socket closed"), rpc_error("UNAVAILABLE", "failed to connect to all addresses")),
        (foreign("pymysql.err.OperationalError", 2013), foreign("pymysql.err.OperationalError", 1213)),
        (foreign("asyncpg.Error", sqlstate="08003"), foreign("asyncpg.Error", sqlstate="23505")),
        (foreign("psycopg2.OperationalError", pgcode=None), foreign("psycopg2.OperationalError", pgcode="40001")),
        (httpx.WriteError(""), foreign("pymongo.errors.WriteError")),
        (foreign("shop.ConnectError"), httpx.ConnectError("")),
        (foreign("shop.TransportError", status_code=504), foreign("shop.TransportError", status_code=404)),
        (foreign("redis.exceptions.TimeoutError"), foreign("sqlalchemy.exc.TimeoutError")),
        (foreign("pymongo.errors.ConnectionFailure"), foreign("pymongo.errors.ServerSelectionTimeoutError")),
    ],
    ids=lambda error: f"{type(error).__module__}.{type(error).__name__}",
)
def test_an_error_is_known_by_its_class_and_its_fields(lost, refused):
    assert (ambiguous_cause(lost), ambiguous_cause(refused)) == (lost, None)


def test_a_cycle_of_errors_ends():
    first = ValueError()
    second = ValueError(first)
    first.__cause__ = second
    looped = requests.ConnectionError()
    looped.__cause__ = looped

    assert (ambiguous_cause(first), ambiguous_cause(looped)) == (None, looped)


@pytest.mark.slow
def test_a_group_too_large_to_look_through_is_ambiguous():
    within = ExceptionGroup("", [ValueError() for _ in range(MAX_LINKED_ERRORS - 1)])
    past = ExceptionGroup("", [ValueError() for _ in range(10 * MAX_LINKED_ERRORS)])

    assert (ambiguous_cause(within), ambiguous_cause(past)) == (None, past)


def test_an_error_whose_every_attribute_raises_is_still_judged():
    def explode(*_):
        raise SystemExit

    hostile = dict.fromkeys(["__getattribute__", "__str__", "__eq__", "__hash__", "__bool__"], explode)
    plain = type("Hostile", (Exception,), hostile)()
    lost = type("Hostile", (ConnectionResetError,), hostile)()

    assert [ambiguous_cause(plain) is None, ambiguous_cause(lost) is lost] == [True, True]
