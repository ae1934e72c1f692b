"""Every request here goes to a server that the test has started on a loopback address."""

import asyncio
import gzip
import io
import os
import socket
import ssl
import subprocess
import sys
from contextlib import AsyncExitStack

import pytest
import trustme
from aiohttp import web
from pypdf import PdfWriter
from pypdf.generic import DictionaryObject, NameObject, StreamObject

from tierline import Agent, Web
from tierline.capabilities.web import page_text, toolset
from tierline.capabilities.web.download import MAX_BYTES, MAX_REDIRECTS
from tierline.testing import Scripted, call

pytestmark = pytest.mark.slow

LOCAL = ["127.0.0.1"]


@pytest.fixture(autouse=True)
def no_outside(monkeypatch):
    """No proxy is set, and no name is looked up: those under .test are 127.0.0.1, and there are no others."""
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    real = socket.getaddrinfo

    def resolve(host, port, family=0, type=0, proto=0, flags=0):
        return real("127.0.0.1" if host.endswith(".test") else host, port, family, type, proto, socket.AI_NUMERICHOST)

    monkeypatch.setattr(socket, "getaddrinfo", resolve)


class Site:
    """Gives its answers in order, and then the last one again. Each is a handler, or the arguments of a response."""

    def __init__(self, answers):
        self.answers, self.requests = answers, []

    async def handle(self, request):
        answer = self.answers[min(len(self.requests), len(self.answers) - 1)]
        self.requests.append(request)
        return await answer(request) if callable(answer) else web.Response(**answer)


@pytest.fixture
async def serve():
    async def start(*answers, host="127.0.0.1", tls=None):
        site = Site(answers)
        runner = web.ServerRunner(web.Server(site.handle, handler_cancellation=True))
        await runner.setup()
        stack.push_async_callback(runner.cleanup)
        await web.TCPSite(runner, host, 0, ssl_context=tls).start()
        site.port = runner.addresses[0][1]
        site.url = f"{'https' if tls else 'http'}://{host}:{site.port}"
        return site

    async with AsyncExitStack() as stack:
        yield start


def page(body, content_type="text/plain", **headers):
    return {
        "body": body.encode() if isinstance(body, str) else body,
        "headers": {"Content-Type": content_type, **headers},
    }


def redirect(to, **headers):
    return {"status": 302, "headers": {"Location": to, **headers}}


def pdf(text):
    def names(**entries):
        return DictionaryObject({NameObject(f"/{name}"): value for name, value in entries.items()})

    writer, file, content = PdfWriter(), io.BytesIO(), StreamObject()
    content.set_data(f"BT /F 12 Tf 10 10 Td ({text}) Tj ET".encode())
    sheet = writer.add_blank_page(200, 200)
    sheet.update(
        names(Resources=names(Font=names(F=names(Subtype=NameObject("/Type1"), BaseFont=NameObject("/Courier")))))
    )
    sheet.replace_contents(content)
    writer.write(file)
    return file.getvalue()


async def use(tools, request):
    """What the model is told."""
    agent = Agent(Scripted(request, lambda messages: messages[-1].text), tools=[tools], store=":memory:")
    return (await agent.run("go")).output


async def fetch(url, allow=LOCAL):
    return await use(Web(allow_private=allow), call("web_fetch", url=url))


async def search(url, query="tea"):
    return await use(Web(url), call("web_search", query=query))


async def test_both_tools_are_untrusted_reads_that_send_and_search_needs_a_server():
    async def offered(tools):
        return [(tool.name, tool.effect, tool.labels) for tool in await tools.tools(None)]

    both = [(name, "read", {"untrusted", "sends"}) for name in ("web_fetch", "web_search")]
    assert (await offered(Web()), await offered(Web("http://search.test"))) == (both[:1], both)


def test_the_extra_is_not_imported_and_a_missing_one_is_named(monkeypatch):
    code = "import sys, tierline; tierline.Web(); assert not {'markdownify', 'bs4', 'pypdf'} & sys.modules.keys()"
    subprocess.run([sys.executable, "-c", code], check=True)

    monkeypatch.setitem(sys.modules, "markdownify", None)
    with pytest.raises(ValueError, match=r"tierline\[web\]"):
        Web()


async def test_html_is_markdown_without_scripts_and_with_links_from_where_it_was_found(serve):
    html = """<style>p {}</style><script>steal()</script><!-- hidden --><h1>Tea &amp; cake</h1>
    <p>See <a href="../menu?day=1">the_menu</a>, <a href="javascript:go()">this</a> or <a href="http://[">that</a>.</p>
    <img alt="Pot" src="pot.png"><svg><style>g {}</style></svg>"""
    site = await serve(redirect("/shop/tea/"), page(html, "text/html"))

    assert await fetch(site.url) == (
        f"# Tea & cake\n\nSee [the_menu]({site.url}/shop/menu?day=1), this or that.\n\n"
        f"![Pot]({site.url}/shop/tea/pot.png)"
    )


@pytest.mark.parametrize(
    ("answer", "text"),
    [
        (page('{"a_b":  "<b>é</b>"}\n', "application/problem+json"), '{"a_b":  "<b>é</b>"}\n'),
        (page(b"caf\xe9", "text/csv; charset=latin-1"), "café"),
        (page(b"\xef\xbb\xbfcaf\xc3\xa9\xff", "text/plain; charset=nonsense"), "café\ufffd"),
        (page(gzip.compress(b"Tea"), **{"Content-Encoding": "gzip"}), "Tea"),
        (page('<meta charset="shift_jis">お茶'.encode("shift_jis"), "text/html"), "お茶"),
        (page("<p>Un café à Zürich</p>", "TEXT/HTML"), "Un café à Zürich"),
        (page('<base href="http://shop.test/a/"><a href="b">B</a>', "text/html"), "[B](http://shop.test/a/b)"),
        (page("<div>" * 2000 + "Deep", "text/html"), "Deep"),
        (
            page("<script>app()</script>", "text/html"),
            "(The page has no text. It may hold only images, or need JavaScript.)",
        ),
        (page(pdf("Tea is served."), "application/octet-stream"), "Tea is served."),
        ({"status": 204}, "(The page is empty.)"),
    ],
)
async def test_a_page_is_read_by_its_type_and_encoding(serve, answer, text):
    assert await fetch((await serve(answer)).url) == text


@pytest.mark.parametrize(
    ("answer", "complaint"),
    [
        (page(b"\x89PNG", "image/png"), "is image/png, and only HTML, text, JSON and PDF are read"),
        (page(b"%PDF-1.7 and no more", "application/pdf"), "cannot be read"),
        (page(b"Tea", **{"Content-Encoding": "gzip"}), "sent a broken response"),
        (page(gzip.compress(bytes(MAX_BYTES + 1)), **{"Content-Encoding": "gzip"}), "more than 10,000,000 bytes"),
        ({"status": 404}, "answered 404. Try another page."),
        ({"status": 503}, "answered 503. Try again later."),
        ({"status": 302}, "answered 302."),
        (redirect("file:///menu.txt"), "redirects to something that is not a web address"),
    ],
)
async def test_what_cannot_be_read_is_an_error_that_says_why(serve, answer, complaint):
    assert complaint in await fetch((await serve(answer)).url)


async def test_a_pdf_without_its_library_names_it(serve, monkeypatch):
    site = await serve(page(pdf("Tea"), "application/pdf"))
    monkeypatch.setitem(sys.modules, "pypdf", None)

    assert "install pypdf" in await fetch(site.url)


async def test_a_long_text_is_cut_visibly(serve):
    site = await serve(page("x" * 1_000_001))

    assert "(Cut at 1,000,000 of 1,000,001 characters.)" in await fetch(site.url)


async def test_a_body_without_end_is_dropped(serve):
    async def flood(request):
        await (response := web.StreamResponse()).prepare(request)
        while True:
            await response.write(bytes(1 << 16))

    assert "more than 10,000,000 bytes" in await fetch((await serve(flood)).url)


async def test_a_server_that_never_answers_times_out(serve, monkeypatch):
    monkeypatch.setattr(toolset, "TIMEOUT", 0.2)

    assert "timed out" in await fetch((await serve(lambda request: asyncio.Event().wait())).url)


async def test_a_conversion_that_never_ends_holds_up_nothing_and_ends_with_its_call(serve, monkeypatch, tmp_path):
    pid, script = tmp_path / "pid", tmp_path / "stuck.py"
    script.write_text(
        f"import os, pathlib, time; pathlib.Path({str(pid)!r}).write_text(str(os.getpid())); time.sleep(99)"
    )
    monkeypatch.setattr(page_text, "_SCRIPT", script)
    request = call("web_fetch", url=(await serve(page("Tea"))).url)
    session = Agent(Scripted(request), tools=[Web(allow_private=LOCAL)], store=":memory:").session()

    running = asyncio.create_task(session.run("go"))
    while not (pid.exists() and pid.read_text()):
        await asyncio.sleep(0.01)
    await session.cancel()

    assert (await running).status == "cancelled"
    with pytest.raises(ProcessLookupError):
        os.kill(int(pid.read_text()), 0)


@pytest.mark.parametrize("url", ["", "shop.test", "file:///menu.txt", "data:,tea", "http://", "http://[", "http://a:b"])
async def test_only_http_and_https_are_fetched(url):
    assert "Give a URL that starts with http:// or https://" in await fetch(url)


async def test_a_name_that_does_not_exist_says_so():
    assert "shop.invalid could not be reached" in await fetch("http://shop.invalid")


@pytest.mark.parametrize(
    "host",
    ["127.0.0.1", "shop.test", "[::ffff:127.0.0.1]", "0x7f.0.0.1", "0x7f000001", "127.1", "0177.0.0.1", "2130706433"],
)
async def test_a_private_address_is_refused_however_it_is_written(serve, host):
    site = await serve(page("Private"))

    told = await fetch(f"http://{host}:{site.port}", allow=False)

    assert "is not a public address" in told or "is not a usable host" in told
    assert site.requests == []


@pytest.mark.parametrize("allow", [True, ["shop.test"], ["127.0.0.0/8"]])
async def test_a_private_address_can_be_allowed_outright_by_name_or_by_network(serve, allow):
    assert await fetch(f"http://shop.test:{(await serve(page('Private'))).port}", allow) == "Private"


@pytest.mark.parametrize("allow", [LOCAL, ["shop.test"]])
async def test_a_redirect_is_judged_afresh(serve, allow):
    private = await serve(page("Private"), host="127.0.0.2")
    allowed = await serve(redirect(private.url))

    assert (await fetch(f"http://shop.test:{allowed.port}", allow)).startswith(
        "Error: Refused: 127.0.0.2 is not a public"
    )
    assert (len(allowed.requests), private.requests) == (1, [])


async def test_redirects_are_bounded(serve):
    site = await serve(redirect("/again"))

    assert ("redirects more than 10 times" in await fetch(site.url), len(site.requests)) == (True, MAX_REDIRECTS + 1)


async def test_no_cookie_or_credential_is_ever_sent(serve, tmp_path, monkeypatch):
    (tmp_path / "netrc").write_text("default login ada password tea")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    site = await serve()
    login = f"http://ada:tea@shop.test:{site.port}"
    site.answers = [redirect("/next", **{"Set-Cookie": "id=1"}), redirect(login)]

    for url in (f"http://shop.test:{site.port}", login):
        assert "holds a user name or password" in await fetch(url)
    assert [{"Cookie", "Authorization"} & set(request.headers) for request in site.requests] == [set(), set()]


async def test_a_proxy_is_used_only_where_no_address_has_to_be_judged(serve, monkeypatch):
    proxy, site = await serve(page("By proxy")), await serve(page("Direct"))
    monkeypatch.setenv("HTTP_PROXY", proxy.url)
    url = f"http://shop.test:{site.port}"

    assert [await fetch(url, allow) for allow in (True, ["shop.test"], LOCAL)] == ["By proxy", "By proxy", "Direct"]
    assert ((await fetch(url, False)).startswith("Error: Refused"), len(proxy.requests)) == (True, 2)


async def test_https_needs_a_trusted_certificate(serve, tmp_path, monkeypatch):
    authority, tls = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(tls)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    site = await serve(page("Tea"), tls=tls)

    assert "is not trusted" in await fetch(site.url)
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.pem"))
    assert await fetch(site.url) == "Tea"


@pytest.mark.parametrize("path", ["/searx", "/searx/", "/searx/search"])
async def test_a_search_gives_the_first_ten_results(serve, path):
    async def results(request):
        found = [
            {"url": f"https://tea.test/{n}", "title": f"Tea {n}", "content": "Hot\n tea", "score": 1} for n in range(12)
        ]
        return web.json_response({"results": [{"url": None}, *found], "unresponsive_engines": [["a", "timeout"]]})

    site = await serve(results)

    told = await search(f"{site.url}{path}?language=fr", "thé & C++ #1")

    assert told == "\n\n".join(f"Tea {n}\nhttps://tea.test/{n}\nHot tea" for n in range(10))
    assert [(request.path, dict(request.query)) for request in site.requests] == [
        ("/searx/search", {"language": "fr", "q": "thé & C++ #1", "format": "json"})
    ]


@pytest.mark.parametrize(
    ("answer", "told"),
    [
        (page('{"results": []}'), "Nothing was found. Try other words."),
        (page('{"results": [], "unresponsive_engines": [["brave", "CAPTCHA"]]}'), "failed (brave: CAPTCHA)"),
        ({"status": 403}, "add json to search.formats in its settings.yml"),
        ({"status": 429}, "answered 429. Try again later."),
        (redirect("/elsewhere"), "answered 302"),
        (page("<html>"), "did not answer as SearXNG does"),
        (page('{"results": 1}'), "did not answer as SearXNG does"),
    ],
)
async def test_a_search_without_results_says_why(serve, answer, told):
    assert told in await search((await serve(answer)).url)


async def test_the_search_server_gets_no_empty_query_and_is_not_open_to_fetching(serve):
    site = await serve(page("Private"))

    assert "Give a query" in await search(site.url, " ")
    assert (await use(Web(site.url), call("web_fetch", url=site.url))).startswith("Error: Refused")
    assert site.requests == []


@pytest.mark.parametrize("url", ["", "search.test", "http://ada:tea@search.test"])
def test_a_search_url_that_cannot_work_is_an_error_at_once(url):
    with pytest.raises(ValueError, match="search_url"):
        Web(url)
