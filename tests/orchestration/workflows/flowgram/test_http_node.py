import json

import pytest

from tests.support.flowgram.documents import document, end, http, llm, ref, start, text
from tests.support.flowgram.mock_site import open_site
from tests.support.wire import says
from tierline import FlowGram, Policy, TierlineError
from tierline.capabilities.web import http_request

KEY = "sk-of-the-document-0123"


def one(request, **inputs):
    return document([start(**inputs), request, end(status=ref("h.statusCode"), body=ref("h.body"))])


async def journal(session):
    return json.dumps([event.to_dict() for event in await session.events()])


async def test_a_get_is_a_read_that_taints_so_that_a_later_write_asks_first(run, site):
    drawn = document([start(), http("a", "GET", site.url), http("h", "DELETE", f"{site.url}/7"), end()])
    session, result = await run(drawn, hosts=[site.host])
    (question,) = result.questions
    assert (question.cause, question.arguments) == ("taint", {"method": "DELETE", "url": f"{site.url}/7"})
    assert len(site.requests) == 1

    await session.answer(question.id, approve=True)
    assert (await session.resume()).status == "completed"
    started = [(event.tool, event.effect) for event in await session.events() if event.type == "tool.started"]
    assert (started, len(site.requests)) == ([("http_get", "read"), ("http_send", "write")], 2)


async def test_a_request_that_policy_denies_is_not_sent(run, site):
    _, result = await run(one(http("h", "POST", site.url)), hosts=[site.host], policy=Policy(deny=["http_send"]))
    assert (result.error.startswith("Node h failed. Policy denied"), site.requests) == (True, [])


@pytest.mark.parametrize(("method", "path"), [("PUT", "drop"), ("POST", "drop"), ("POST", "silent")])
async def test_a_write_with_no_answer_is_sent_once_and_its_outcome_is_unknown(run, site, method, path):
    drawn = one(http("h", method, f"{site.url}/{path}", timeout=300 if path == "silent" else 10_000, retries=3))
    session, result = await run(drawn, hosts=[site.host])
    assert ["Outcome unknown" in ending.error for ending in (result, await session.resume())] == [True, True]
    assert len(site.requests) == 1


async def test_a_read_with_no_answer_is_tried_again_as_often_as_the_node_says(run, site, monkeypatch):
    monkeypatch.setattr(http_request, "BACKOFF", 0)
    _, result = await run(one(http("h", "GET", f"{site.url}/drop", retries=2)), hosts=[site.host])
    assert ("broke off" in result.error, len(site.requests)) == (True, 3)


async def test_a_response_past_the_limit_is_refused(run, site):
    assert (
        "more than 4,000,000 bytes"
        in (await run(one(http("h", "GET", f"{site.url}/large")), hosts=[site.host]))[1].error
    )


@pytest.mark.parametrize("way", ["{{start.url}}", "SITE/away?to={{start.url}}"], ids=["input", "redirect"])
@pytest.mark.parametrize(("more", "error"), [([], "is not among those"), (["*"], "is not a public address")])
async def test_neither_an_input_nor_a_redirect_leads_to_a_host_that_is_not_listed(run, site, way, more, error):
    async with open_site() as other:
        drawn = one(http("h", "GET", way.replace("SITE", site.url)), url="string")
        _, result = await run(drawn, {"url": other.url}, hosts=[site.host, *more])
    assert (error in result.error, other.requests) == (True, [])


async def test_headers_follow_neither_a_redirect_nor_an_approver_to_another_origin(run, site):
    async with open_site() as other:
        drawn = one(http("h", "GET", f"{site.url}/away?to={other.url}", headers={"Authorization": KEY}))
        await run(drawn, hosts=["127.0.0.1"])
        session, result = await run(drawn, hosts=["127.0.0.1"], policy=Policy(ask=["http_get"]))
        (question,) = result.questions
        await session.answer(question.id, approve=True, arguments=question.arguments | {"url": other.url})
        await session.resume()
    sent = [headers.get("Authorization") for headers in (*site.headers, *other.headers)]
    assert sent == [KEY, None, "[redacted]"]


async def test_a_value_stays_a_value_in_a_url_and_in_json(run, site):
    odd = 'a&b=c?d#e "f", "admin": true\n\\'
    body = {"bodyType": "JSON", "json": text('{"say": "\\"{{start.odd}}", "all": {{start.all}}}')}
    drawn = one(http("h", "POST", site.url + "/{{start.odd}}?q={{start.odd}}", body), odd="string", all=["object"])
    await run(drawn, {"odd": odd, "all": [{"n": 1}]}, hosts=[site.host])
    (seen,) = site.requests
    assert (seen["path"], seen["query"]) == (f"/{odd}", {"q": odd})
    assert json.loads(seen["body"]) == {"say": f'"{odd}', "all": [{"n": 1}]}


@pytest.mark.parametrize("headers", [{"X-Note": "a\r\nX-Admin: 1"}, {"Host": "intranet"}])
async def test_a_header_that_would_change_the_request_is_refused(run, site, headers):
    _, result = await run(one(http("h", "GET", site.url, headers=headers)), hosts=[site.host])
    assert ("header" in result.error, site.requests) == (True, [])


async def test_the_keys_of_a_request_are_sent_and_never_journalled_even_if_the_site_quotes_them(run, site):
    request = http(
        "h", "GET", f"{site.url}/mirror", headers={"Authorization": f"Bearer {KEY}"}, params={"api_key": KEY}
    )
    session, result = await run(one(request), hosts=[site.host])
    assert (site.headers[0]["Authorization"], site.requests[0]["query"]) == (f"Bearer {KEY}", {"api_key": KEY})
    assert (result.output["body"], KEY in await journal(session)) == ("[redacted] [redacted]", False)


def asking(site, **more):
    settings = {"modelName": "theirs", "apiHost": f"{site.url}/v1", "temperature": 0.5, "systemPrompt": "Be brief."}
    return document([start(), llm("a", "hi", **settings | more), end(said=ref("a.result"))])


@pytest.mark.parametrize("hosts", [[], ["*"], ["127.0.0.1:1"]])
async def test_an_api_host_that_is_not_named_gives_way_to_the_agents_model(run, site, hosts):
    session, result = await run(asking(site, apiKey=KEY), hosts=hosts)
    assert (result.output, site.requests, KEY in await journal(session)) == ({"said": "HI"}, [], False)


@pytest.mark.parametrize(("key", "sent"), [(KEY, f"Bearer {KEY}"), ("", None)])
async def test_a_named_api_host_gets_the_documents_key_and_never_ours(run, site, monkeypatch, key, sent):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-our-own-key-0123")
    session, result = await run(asking(site, apiKey=key), hosts=[site.host])
    assert (result.output, site.headers[0].get("Authorization")) == ({"said": "theirs 0.5 Be brief. hi"}, sent)
    assert ("our-own" in str(site.headers), KEY in await journal(session)) == (False, False)


def test_a_temperature_that_is_text_is_refused_before_the_run(site):
    with pytest.raises(TierlineError, match=r"Node a \(llm\): Its temperature must be a number"):
        FlowGram(asking(site, temperature="0.5"), hosts=[site.host])


async def test_a_key_that_the_model_quotes_is_struck_out(run, wire):
    wire.responses.append(says(f"You sent {KEY}."))
    session, result = await run(asking(wire, apiKey=KEY), hosts=["127.0.0.1"])
    assert (result.output, KEY in await journal(session)) == ({"said": "You sent [redacted]."}, False)


@pytest.mark.parametrize(("given", "sent"), [('1, "admin": true', '1, "admin": true'), ("Hi", "Hi"), ("[1]", [1])])
async def test_a_text_outside_a_json_string_is_one_value(run, site, given, sent):
    body = {"bodyType": "JSON", "json": text('{"n": {{start.n}}}')}
    await run(one(http("h", "POST", site.url, body), n="string"), {"n": given}, hosts=[site.host])
    assert json.loads(site.requests[0]["body"]) == {"n": sent}


@pytest.mark.parametrize("id", ["..", "7/../../admin", "%2e%2E/admin"])
async def test_a_value_cannot_lead_out_of_the_path_that_it_is_put_in(run, site, id):
    drawn = one(http("h", "GET", site.url + "/items/{{start.id}}"), id="string")
    _, result = await run(drawn, {"id": id}, hosts=[site.host])
    assert ("out of the path" in result.error, site.requests) == (True, [])


async def test_keys_go_to_a_host_that_a_value_chose_only_if_it_is_listed_by_name(run, site):
    drawn = one(http("h", "GET", "http://{{start.host}}/", headers={"Authorization": KEY}), host="string")
    _, refused = await run(drawn, {"host": site.host}, hosts=["*"])
    await run(drawn, {"host": site.host}, hosts=[site.host])
    assert ("keys are not sent" in refused.error, [sent["Authorization"] for sent in site.headers]) == (True, [KEY])


@pytest.mark.parametrize(("charset", "read"), [("punycode", "a-bc"), ("utf-16-be", "\u612d\u6263")])
async def test_a_response_is_read_in_its_charset_unless_only_python_has_that(run, site, charset, read):
    _, result = await run(one(http("h", "GET", f"{site.url}/coded?charset={charset}")), hosts=[site.host])
    assert result.output["body"] == read
