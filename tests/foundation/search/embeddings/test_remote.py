import base64
import itertools
import struct
import subprocess
import sys

import pytest
from aiohttp import web

from tests.support.wire import KEY, refuses
from tierline import Embedder, ModelError
from tierline.core.errors import UsageError
from tierline.foundation.search.embeddings.embedder import MAX_CHARACTERS

AT_ONCE = {"retry-after-ms": "1"}


def vectors(*embeddings, indexes=None):
    pairs = zip(embeddings, indexes or range(len(embeddings)), strict=True)
    return {"object": "list", "data": [{"embedding": embedding, "index": index} for embedding, index in pairs]}


def packed(*numbers):
    return base64.b64encode(struct.pack(f"<{len(numbers)}f", *numbers)).decode()


@pytest.fixture
def embedder(wire):
    def make(*responses, spec="openai-chat:e", **options):
        wire.responses += responses
        return Embedder(spec, **{"base_url": f"{wire.url}/v1", "api_key": KEY, "retries": 0} | options)

    return make


@pytest.mark.parametrize("spec", ["openai:e", "openai-chat:e", "ollama:e"])
async def test_texts_go_to_the_embeddings_path_with_the_key(wire, embedder, spec):
    model = embedder(vectors([1, 0.5], [0, -2]), spec=spec)

    found = await model.embed(["cat", " dog\n"])

    assert (repr(found), model.name, model.dimensions) == ("[[1.0, 0.5], [0.0, -2.0]]", spec, 2)
    assert (wire.paths, wire.bodies) == (["/v1/embeddings"], [{"model": "e", "input": ["cat", " dog\n"]}])
    assert wire.headers[0]["authorization"] == f"Bearer {KEY}"


async def test_a_provider_of_ones_own_gives_the_url_and_the_key(wire, monkeypatch):
    monkeypatch.setenv("ACME_KEY", KEY)
    wire.responses.append(vectors([1]))
    acme = {"base_url": wire.url, "key_env": "ACME_KEY", "key_header": "api-key"}

    await Embedder("acme:e", providers={"acme": acme}, headers={"x-team": "search"}).embed(["cat"])

    assert (wire.headers[0]["api-key"], wire.headers[0]["x-team"]) == (KEY, "search")


@pytest.mark.parametrize(
    "answer",
    [
        vectors([3], [1], [2], indexes=[2, 0, 1]),
        vectors([1], [2], [3], indexes=[None, None, None]),
        vectors([1], [2], [3], indexes=[None, 1, 2]),
        vectors(packed(2), packed(1), packed(3), indexes=[1, 0, 2]),
    ],
)
async def test_vectors_come_in_the_order_of_the_texts_however_they_were_sent(embedder, answer):
    assert await embedder(answer).embed(["a", "b", "c"]) == [[1], [2], [3]]


async def test_many_texts_go_in_batches_and_only_the_one_that_failed_goes_again(wire, embedder):
    first, second, third = (vectors(*([n] for n in range(at, min(at + 32, 70)))) for at in (0, 32, 64))
    model = embedder(first, refuses(429, headers=AT_ONCE), second, third, retries=1)

    assert await model.embed(str(n) for n in range(70)) == [[n] for n in range(70)]
    sent = [(body["input"][0], len(body["input"])) for body in wire.bodies]
    assert sent == [("0", 32), ("32", 32), ("32", 32), ("64", 6)]


async def test_dimensions_are_asked_for_and_a_server_that_ignores_them_is_caught(wire, embedder):
    model = embedder(vectors([1, 2]), vectors([1, 2, 3]), dimensions=2, retries=2)

    assert await model.embed(["a"]) == [[1, 2]]
    with pytest.raises(ModelError, match=r"3 numbers when asked for 2\. Leave dimensions out"):
        await model.embed(["a"])
    assert [body["dimensions"] for body in wire.bodies] == [2, 2]


async def test_a_length_that_changes_between_calls_is_refused(embedder):
    model = embedder(vectors([1, 2]), vectors([1, 2, 3]))
    await model.embed(["a"])

    with pytest.raises(ModelError, match="3 numbers, and others have 2"):
        await model.embed(["a"])


@pytest.mark.parametrize(
    ("answer", "kind", "words"),
    [
        (vectors([1]), "malformed", "1 vectors for 2 texts"),
        (vectors([1], [2], [3]), "malformed", "3 vectors for 2 texts"),
        ({"choices": []}, "malformed", "0 vectors for 2 texts"),
        ([], "malformed", "0 vectors for 2 texts"),
        (vectors([1], [2], indexes=[0, 0]), "malformed", "indexes"),
        (vectors([1], [2], indexes=[1, 2]), "malformed", "indexes"),
        (vectors([1], [1, 2]), "request", "cannot be compared"),
        (vectors([], []), "malformed", "empty"),
        (vectors([1], [float("nan")]), "malformed", "not a finite number"),
        (vectors([1], packed(float("inf"))), "malformed", "not a finite number"),
        (vectors([1], "é?"), "malformed", "base64"),
        (vectors([1], "AAA="), "malformed", "base64"),
        (vectors([1], [None]), "transport", "not a list of embeddings"),
        (['{"data": [{"embedding": [1', "reset"], "transport", "broke off"),
        (["<html>"], "request", "web page"),
        ({"error": {"message": "Slow down.", "code": 429}}, "rate", "Slow down"),
    ],
)
async def test_an_answer_that_cannot_be_trusted_is_a_typed_error(embedder, answer, kind, words):
    with pytest.raises(ModelError, match=words) as caught:
        await embedder(answer).embed(["a", "b"])
    assert caught.value.kind == kind


@pytest.mark.parametrize(
    ("status", "message", "kind", "advice"),
    [
        (401, f"Incorrect API key: {KEY}", "auth", "OPENAI_API_KEY"),
        (429, "insufficient_quota", "quota", "credit"),
        (400, "This model's maximum context length is 8192 tokens", "overflow", "Split the longest"),
        (500, "input (900 tokens) is too large to process", "overflow", "Split the longest"),
        (404, "No such model", "request", "an embedding model"),
        (501, "This server does not support embeddings", "request", "an embedding model"),
    ],
)
async def test_a_refusal_that_will_not_pass_is_not_retried(wire, embedder, status, message, kind, advice):
    with pytest.raises(ModelError, match=advice) as caught:
        await embedder(refuses(status, message), retries=2).embed(["a"])
    assert (caught.value.kind, caught.value.status, len(wire.bodies)) == (kind, status, 1)
    assert KEY not in str(caught.value)


async def test_retries_run_out(wire, embedder):
    with pytest.raises(ModelError, match="503"):
        await embedder(*(web.Response(status=503, headers=AT_ONCE) for _ in range(3)), retries=2).embed(["a"])
    assert len(wire.bodies) == 3


async def test_a_silent_server_is_given_up_on(embedder):
    with pytest.raises(ModelError, match="did not answer in time"):
        await embedder([None], timeout=0.05).embed(["a"])


async def test_no_texts_need_no_request(wire, embedder):
    assert (await embedder().embed([]), wire.bodies) == ([], [])


async def test_a_lone_surrogate_is_replaced(wire, embedder):
    await embedder(vectors([1])).embed(["caf\udce9"])
    assert wire.bodies[0]["input"] == ["caf?"]


@pytest.mark.parametrize(
    ("texts", "words"),
    [
        ("cat", r"embed\(\[text\]\)"),
        (None, "not NoneType"),
        ({"cat", "dog"}, "not set"),
        (["cat"] * 40 + [" \n"], r"texts\[40\] is empty"),
        (["cat", b"dog"], r"texts\[1\] must be text"),
        (["x" * (MAX_CHARACTERS + 1)], "the limit is 100,000"),
        (itertools.repeat("cat"), "at most 50,000"),
    ],
)
async def test_bad_input_is_refused_before_any_request(wire, embedder, texts, words):
    with pytest.raises(UsageError, match=words):
        await embedder().embed(texts)
    assert wire.bodies == []


@pytest.mark.parametrize(
    ("spec", "options", "words"),
    [
        ("text-embedding-3-small", {}, "provider:model"),
        (None, {}, "named by text"),
        ("openai", {"api_key": KEY}, "embedding models"),
        ("openai:e", {}, "Set OPENAI_API_KEY"),
        ("anthropic:e", {}, "no embeddings"),
        ("gemini:e", {}, "no embeddings"),
        ("ollama:e", {"dimensions": 0}, "dimensions must be"),
        ("ollama:e", {"batch_size": True}, "batch_size must be"),
        ("ollama:e", {"retries": -1}, "retries"),
        ("local", {"dimensions": 64}, "has no dimensions"),
        ("local", {"retries": 0}, "has no retries"),
        ("local", {"base_url": "http://127.0.0.1/v1"}, "has no base_url"),
    ],
)
def test_an_embedder_that_cannot_work_is_refused_when_it_is_made(spec, options, words):
    with pytest.raises(UsageError, match=words):
        Embedder(spec, **options)


def test_a_setting_of_chat_models_is_not_ignored():
    with pytest.raises(TypeError, match="no setting 'temperature'"):
        Embedder("ollama:e", temperature=0)


def test_nothing_heavy_is_imported_until_it_is_used():
    script = "import sys, tierline; tierline.Embedder(); print(*{'aiohttp', 'fastembed', 'numpy'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "\n"
