"""The clouds' real libraries, against token servers on loopback."""

import asyncio
import json
import os
import subprocess
import sys

import pytest
from aiohttp import web

from tests.support.clouds import aws_role, entra_application, frame, google_service_account, loopback_only, signed_for
from tests.support.wire import DONE, KEY, Wire, delta, event, fragment, refuses, says
from tierline import Agent, Embedder, Model, ModelError, tool
from tierline.foundation.models.providers.account import ProviderAccount
from tierline.foundation.models.providers.catalogue import ProviderCatalogue
from tierline.foundation.models.settings import ModelSettings
from tierline.foundation.models.transport.failures import ProviderFailure

GEMINI = [event(candidates=[{"content": {"parts": [{"text": "Hi"}]}, "finishReason": "STOP"}])]
CLOUDS = {"bedrock:m": aws_role, "azure-chat:m": entra_application, "google:m": google_service_account}
# Chat Completions behind Google's credentials, so that one script serves all three clouds.
GOOGLE = {"google": {"base_url": "https://aiplatform.googleapis.com", "cloud": "google"}}
every_cloud = pytest.mark.parametrize("spec", CLOUDS)


@pytest.fixture(autouse=True)
def no_other_machine():
    with loopback_only():
        yield


@pytest.fixture
async def wire():
    """It also keeps the bytes of each body."""

    class Keeping(Wire):
        async def _handle(self, request):
            self.raw.append(await request.read())
            return await super()._handle(request)

    server = await Keeping().start()
    server.raw = []
    yield server
    await server.stop()


def keyless(wire, spec, *responses, **options):
    return wire(*responses, spec=spec, api_key=None, providers=GOOGLE, **options)


def account(provider, base_url=None, api_key=None):
    return ProviderAccount(provider, ProviderCatalogue(GOOGLE).entries[provider], ModelSettings(), base_url, api_key)


def tokens_sent(wire):
    return [sent.get("X-Amz-Security-Token") or sent["Authorization"].removeprefix("Bearer ") for sent in wire.headers]


def signatures(wire, keys):
    return [signed_for(keys, *request) for request in zip(wire.paths, wire.headers, wire.raw, strict=True)]


async def failure(model):
    with pytest.raises(ModelError) as raised:
        await model.complete("go")
    return raised.value


@pytest.mark.parametrize(
    "model", ["us.anthropic.claude-v1:0", "arn:aws:bedrock:us-east-1:123456789012:application-inference-profile/a1"]
)
@pytest.mark.slow
async def test_a_converse_request_has_the_path_that_botocore_sends_and_a_signature_over_it(wire, model):
    from urllib.parse import quote

    from botocore.session import Session

    wire.responses += [{}, {}]
    with aws_role() as role:
        endpoint = account("bedrock-converse", wire.url).endpoint(f"model/{quote(model, safe='')}/converse-stream")
        await endpoint.post('{"text":  "é"}'.encode(), lambda data: True)
        client = Session().create_client("bedrock-runtime", "us-east-1", endpoint_url=wire.url)
        await asyncio.to_thread(client.converse, modelId=model)
        client.close()
    assert wire.paths[0] == f"{wire.paths[1]}-stream"
    assert signatures(wire, role.keys) == [("us-east-1", "bedrock")] * 2


async def test_a_model_on_converse_answers_a_signed_request_with_frames(wire):
    frames = [
        frame("contentBlockDelta", {"contentBlockIndex": 0, "delta": {"text": "Hi"}}),
        frame("messageStop", {"stopReason": "end_turn"}),
        frame("metadata", {"usage": {"inputTokens": 1000, "outputTokens": 0}}),
    ]
    with aws_role() as role:
        answer = await keyless(wire, "bedrock-converse:us.amazon.nova-pro-v1:0", frames).complete("go")
    assert (answer.text, answer.usage.usd) == ("Hi", pytest.approx(0.0008))
    assert wire.paths == ["/model/us.amazon.nova-pro-v1%3A0/converse-stream"]
    assert signatures(wire, role.keys) == [("us-east-1", "bedrock")]


@pytest.mark.parametrize(
    ("provider", "service"),
    [
        ("bedrock", "bedrock-mantle"),
        ("bedrock-openai", "bedrock-mantle"),
        ("bedrock-anthropic", "bedrock-mantle"),
        ("bedrock-runtime-openai", "bedrock"),
        ("bedrock-runtime-anthropic", "bedrock"),
    ],
)
async def test_each_bedrock_entry_signs_for_its_own_service_with_a_profiles_keys_and_region(
    wire, tmp_path, monkeypatch, provider, service
):
    config = tmp_path / "config"
    config.write_text("[profile work]\nregion = eu-west-3\naws_access_key_id = AKIA1\naws_secret_access_key = s3\n")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(config))
    monkeypatch.setenv("AWS_PROFILE", "work")
    await failure(keyless(wire, f"{provider}:m", refuses(404), base_url=f"{wire.url}/v1?team=a b/c"))
    assert signatures(wire, {"AKIA1": "s3"}) == [("eu-west-3", service)]
    assert ".eu-west-3." in Model(f"{provider}:m").base_url


async def test_a_retry_is_signed_anew_with_the_keys_of_that_moment(wire):
    with aws_role(lifetime=60) as role:
        await keyless(wire, "bedrock:m", refuses(503, headers={"Retry-After": "0"}), says("Hi"), retries=1).complete(
            "go"
        )
    assert signatures(wire, role.keys) == [("us-east-1", "bedrock-mantle")] * 2
    assert len(set(tokens_sent(wire))) == 2
    assert "x-amz-security-token" in wire.headers[0]["Authorization"]


async def test_a_body_that_is_sent_in_pieces_is_signed_whole(wire):
    with aws_role() as role:
        await keyless(wire, "bedrock:m", says("Hi")).complete("x" * 2**20)
    assert signatures(wire, role.keys) == [("us-east-1", "bedrock-mantle")]


async def test_a_private_endpoint_of_bedrock_names_its_own_region_and_service():
    from yarl import URL

    url = "https://vpce-0a1-b2.bedrock-runtime.eu-west-1.vpce.amazonaws.com/openai/v1"
    with aws_role():
        credential = await account("bedrock-openai", url).credential()
    assert "/eu-west-1/bedrock/aws4_request" in credential.sign(URL(url), {}, b"")["Authorization"]


@every_cloud
async def test_concurrent_requests_and_later_models_share_one_token(wire, spec):
    with CLOUDS[spec]() as server:
        models = [keyless(wire, spec, says("Hi")) for _ in range(9)]
        await asyncio.gather(*(model.complete("go") for model in models[:8]))
        await models[8].complete("go")
    assert tokens_sent(wire) == server.issued * 9


@every_cloud
async def test_threads_and_event_loops_share_one_token(wire, spec):
    def twice():
        return [Agent(model).run_sync("go").output for _ in range(2)]

    with CLOUDS[spec]() as server:
        model = keyless(wire, spec, *[says("Hi")] * 6)
        outputs = await asyncio.gather(*(asyncio.to_thread(twice) for _ in range(3)))
    assert (outputs, tokens_sent(wire)) == ([["Hi", "Hi"]] * 3, server.issued * 6)


@pytest.mark.slow
def test_a_forked_child_gets_its_own_token_while_the_parent_is_still_waiting_for_one():
    script = """if True:
        import asyncio, os, threading
        from tierline.foundation.models.providers.account import ProviderAccount
        from tierline.foundation.models.providers.catalogue import ProviderCatalogue
        from tierline.foundation.models.settings import ModelSettings

        account = ProviderAccount("vertex", ProviderCatalogue().entries["vertex"], ModelSettings())
        asyncio.run(account.credential())
        print("fetched", flush=True)
        input()
        waiting = threading.Thread(target=lambda: asyncio.run(account.credential()))
        waiting.start()
        while not any(thread.name == "tierline" for thread in threading.enumerate()):
            pass
        if not os.fork():
            print("forked", flush=True)
            print(asyncio.run(account.credential()).secrets[0], flush=True)
            os._exit(0)
        os.wait()"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with google_service_account(60) as server, subprocess.Popen([sys.executable, "-c", script], **pipes) as process:
        assert process.stdout.readline() == "fetched\n"
        server.answering.clear()
        print(file=process.stdin, flush=True)
        assert process.stdout.readline() == "forked\n"
        server.answering.set()
        assert process.stdout.readline().strip() in server.issued[1:]


@every_cloud
async def test_a_token_renewed_during_a_run_is_used_and_stays_out_of_the_journal_and_the_wire_log(wire, tmp_path, spec):
    @tool(effect="read")
    def debug() -> str:
        """Show the last request's headers."""
        return f"It was {tokens_sent(wire)[-1]}."

    def calls(id):
        return [fragment("{}", "debug", id=id, index=0), delta("tool_calls"), DONE]

    with CLOUDS[spec](lifetime=1 if "azure" in spec else 60) as server:
        model = keyless(wire, spec, calls("a"), calls("b"), says("Done."), wire_log=tmp_path / "wire.jsonl")
        session = Agent(model, tools=[debug]).session()
        assert (await session.run("go")).output == "Done."
    recorded = repr(await session.events()) + (tmp_path / "wire.jsonl").read_text()
    assert (len(set(tokens_sent(wire))), wire.bodies[2]["messages"][-1]["content"]) == (3, "It was [redacted].")
    assert [token for token in server.issued if token in recorded] == []


@every_cloud
async def test_whose_rate_limit_it_is_does_not_change_when_a_token_is_renewed(spec):
    with CLOUDS[spec](lifetime=1 if "azure" in spec else 60):
        ours = account(spec[:-2], "https://a.test")
        first = await ours.credential()
        second = await ours.credential()
        elsewhere = await account(spec[:-2], "https://b.test").credential()
    assert first.secrets != second.secrets
    assert first.identity == second.identity != elsewhere.identity


@every_cloud
async def test_a_token_that_is_revoked_is_replaced_once(wire, spec):
    with CLOUDS[spec]() as server:
        revoked = [refuses(401, headers={"Retry-After": "0"}) for _ in range(3)]
        model = keyless(wire, spec, says("One."), revoked[0], says("Two."), *revoked[1:], retries=5)
        assert [(await model.complete("go")).text for _ in range(2)] == ["One.", "Two."]
        error = await failure(model)
    assert [server.issued.index(token) for token in tokens_sent(wire)] == [0, 0, 1, 1, 2]
    assert (error.kind, "API key" in str(error)) == ("auth", False)


@every_cloud
async def test_a_server_that_quotes_the_token_does_not_put_it_into_the_error(wire, spec):
    with CLOUDS[spec]() as server:
        model = keyless(wire, spec, says("Hi"))
        await model.complete("go")
        wire.responses.append(refuses(403, f"{'So long. ' * 63}{server.issued[0]}"))
        assert server.issued[0][:12] not in str(await failure(model))


@every_cloud
@pytest.mark.parametrize("options", [{"api_key": KEY}, {"headers": {"Authorization": f"Bearer {KEY}"}}])
async def test_a_key_or_the_users_own_header_wins_over_the_clouds_credentials(wire, spec, options):
    with CLOUDS[spec]() as server:
        await wire(says("Hi"), spec=spec, providers=GOOGLE, **{"api_key": None} | options).complete("go")
    assert (server.issued, [value for value in wire.headers[0].values() if KEY in value] != []) == ([], True)


@pytest.mark.parametrize(
    ("spec", "remedy"),
    [("bedrock:m", "aws sso login"), ("azure-chat:m", "az login"), ("google:m", "gcloud auth application-default")],
)
async def test_a_gateway_that_needs_no_key_works_with_no_credentials_and_a_rejection_says_why(wire, spec, remedy):
    model = keyless(wire, spec, says("Hi"), refuses(401))
    assert ((await model.complete("go")).text, "Authorization" in wire.headers[0]) == ("Hi", False)
    error = await failure(model)
    assert (error.kind, "No credentials were sent" in str(error), remedy in str(error)) == ("auth", True, True)


async def test_a_gateway_works_while_credentials_are_broken_and_they_are_sought_again_only_after_a_rejection(wire):
    with google_service_account() as server:
        server.status = 401
        model = keyless(wire, "google:m", says("One."), says("Two."), refuses(401), says("Three."))
        await model.complete("go")
        server.status = 200
        await model.complete("go")
        await failure(model)
        await model.complete("go")
    assert ["Authorization" in headers for headers in wire.headers] == [False, False, False, True]


async def test_an_empty_key_keeps_the_clouds_credentials_from_a_gateway(wire):
    with aws_role() as role:
        await wire(says("Hi"), spec="bedrock:m", api_key="").complete("go")
    assert (role.issued, "Authorization" in wire.headers[0]) == ([], False)


async def test_a_gateway_in_a_providers_table_needs_no_credentials_either(wire):
    wire.responses.append(says("Hi"))
    assert (await Model("bedrock:m", providers={"bedrock": {"base_url": wire.url}}).complete("go")).text == "Hi"


async def test_without_the_extra_a_gateway_still_works_and_the_cloud_itself_names_the_extra(wire, monkeypatch):
    monkeypatch.setitem(sys.modules, "azure", None)
    monkeypatch.setenv("AZURE_OPENAI_ENDPOINT", wire.url)
    assert "tierline[azure]" in str(await failure(keyless(wire, "azure-chat:m", refuses(401))))
    with pytest.raises(ValueError, match="azure without AZURE_OPENAI_API_KEY needs the `azure` extra"):
        Model("azure:m")


async def test_a_clouds_token_is_not_sent_to_another_machine_in_the_clear():
    with entra_application() as server:
        credential = await account("azure", "http://gateway.test/v1").credential()
    assert (credential.headers, server.issued) == ({}, [])


@pytest.mark.parametrize(
    ("provider", "remedy"),
    [("bedrock", "aws sso login"), ("vertex", "gcloud auth application-default login"), ("azure", "az login")],
)
async def test_with_no_credentials_the_cloud_itself_is_not_asked_and_the_error_says_how_to_sign_in(
    monkeypatch, provider, remedy
):
    monkeypatch.setenv("AWS_DEFAULT_REGION", "us-west-2")
    monkeypatch.setenv("AZURE_OPENAI_ENDPOINT", "https://127.0.0.1:1")
    with pytest.raises(ProviderFailure) as raised:
        await account(provider).credential()
    assert (raised.value.kind, remedy in raised.value.advice) == ("auth", True)


@pytest.mark.parametrize(
    ("cloud", "provider", "status", "kind"),
    [
        (google_service_account, "vertex", 401, "auth"),
        (entra_application, "azure", 401, "auth"),
        pytest.param(google_service_account, "vertex", 503, "transport", marks=pytest.mark.slow),
        pytest.param(entra_application, "azure", 503, "transport", marks=pytest.mark.slow),
        pytest.param(aws_role, "bedrock", 503, "transport", marks=pytest.mark.slow),
    ],
)
async def test_a_token_servers_failure_says_whether_it_may_pass_and_is_not_remembered(
    monkeypatch, cloud, provider, status, kind
):
    monkeypatch.setenv("AZURE_OPENAI_ENDPOINT", "https://127.0.0.1:1")
    with cloud() as server:
        server.status = status
        ours = account(provider)
        with pytest.raises(ProviderFailure) as raised:
            await ours.credential()
        server.status = 200
        assert (raised.value.kind, server.issued) == (kind, [])
        assert (await ours.credential()).secrets[-1] == server.issued[0]


async def test_a_token_server_that_stays_silent_is_not_waited_for():
    with google_service_account() as server:
        server.answering.clear()
        with pytest.raises(ProviderFailure) as raised:
            await ProviderAccount(
                "vertex", ProviderCatalogue().entries["vertex"], ModelSettings(timeout=0.2)
            ).credential()
        server.answering.set()
        assert (raised.value.kind, (await account("vertex").credential()).secrets[0][:5]) == ("transport", "ya29.")


@pytest.mark.parametrize(
    ("spec", "table", "scope"),
    [
        ("azure:m", {}, "https://cognitiveservices.azure.com/.default"),
        ("azure-anthropic:m", {}, "https://ai.azure.com/.default"),
        ("azure:m", {"scope": "api://gateway/.default"}, "api://gateway/.default"),
    ],
)
async def test_an_entra_token_has_the_providers_scope_and_takes_the_place_of_the_key(wire, spec, table, scope):
    with entra_application() as server:
        await failure(wire(refuses(404), spec=spec, api_key=None, providers={spec[:-2]: table}))
    assert (server.asked, tokens_sent(wire)) == ([scope], server.issued)
    assert ["api-key" in wire.headers[0], "x-api-key" in wire.headers[0]] == [False, False]


async def test_embeddings_have_the_same_credentials(wire, monkeypatch):
    monkeypatch.setenv("AZURE_OPENAI_ENDPOINT", wire.url)
    wire.responses += [web.json_response({"data": [{"embedding": [1.0]}]}) for _ in range(2)]
    with entra_application() as server:
        assert await Embedder("azure:e").embed(["a"]) == [[1.0]]
    await Embedder("openai:e", base_url=wire.url, api_key=lambda: KEY).embed(["a"])
    assert tokens_sent(wire) == [*server.issued, KEY]


@pytest.mark.parametrize(
    ("ending", "variables", "prefix"),
    [
        ("", {}, "/v1beta1/projects/acme/locations/global"),
        ("/", {"GOOGLE_CLOUD_PROJECT": "p", "GOOGLE_CLOUD_LOCATION": "eu"}, "/v1beta1/projects/p/locations/eu"),
        ("/v1", {"CLOUD_ML_REGION": "us-east5"}, "/v1/projects/acme/locations/us-east5"),
        ("/gateway/v1/projects/q", {}, "/gateway/v1/projects/q/locations/global"),
        ("/v1/projects/q/locations/l/", {"GOOGLE_CLOUD_PROJECT": "p"}, "/v1/projects/q/locations/l"),
    ],
)
async def test_vertex_gets_the_version_project_and_location_that_the_base_url_lacks(
    wire, monkeypatch, ending, variables, prefix
):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    wire.responses.append(GEMINI)
    path = "publishers/google/models/m@1:streamGenerateContent?alt=sse"
    monkeypatch.setenv("GOOGLE_CLOUD_QUOTA_PROJECT", "payer")
    with google_service_account() as server:
        await account("vertex", wire.url + ending).endpoint(path).post(b"{}", lambda data: True)
    assert (wire.paths, wire.headers[0]["x-goog-user-project"]) == ([f"{prefix}/{path}"], "payer")
    assert (tokens_sent(wire), server.asked) == (server.issued, ["https://www.googleapis.com/auth/cloud-platform"])


@pytest.mark.parametrize(
    ("location", "host"),
    [
        ("global", "aiplatform.googleapis.com"),
        ("eu", "aiplatform.eu.rep.googleapis.com"),
        ("us-east5", "us-east5-aiplatform.googleapis.com"),
    ],
)
def test_the_location_chooses_vertexs_host_and_claude_prefers_the_variables_of_its_own_sdk(monkeypatch, location, host):
    variables = {"CLOUD_ML_REGION": location, "ANTHROPIC_VERTEX_PROJECT_ID": "c", "GOOGLE_CLOUD_PROJECT": "g"}
    for name, value in {**variables, "GOOGLE_CLOUD_LOCATION": "asia-east1"}.items():
        monkeypatch.setenv(name, value)
    assert account("vertex-anthropic").base_url == f"https://{host}/v1/projects/c/locations/{location}"
    gemini = "https://asia-east1-aiplatform.googleapis.com/v1beta1/projects/g/locations/asia-east1"
    assert account("vertex").base_url == gemini


async def test_vertex_takes_an_api_key_without_a_project_and_an_access_token_only_with_one(monkeypatch):
    assert (await account("vertex", api_key="AIzaKey").credential()).headers == {"x-goog-api-key": "AIzaKey"}
    with pytest.raises(ProviderFailure, match="needs a project"):
        await account("vertex", api_key="ya29.a").credential()
    monkeypatch.setenv("GOOGLE_CLOUD_PROJECT", "p")
    assert (await account("vertex", api_key="ya29.a").credential()).headers == {"authorization": "Bearer ya29.a"}


@pytest.mark.parametrize(
    ("provider", "variables", "complaint"),
    [
        ("bedrock", {}, "needs a region. Set AWS_REGION"),
        ("bedrock", {"AWS_REGION": "other.test/"}, "not an AWS region"),
        ("bedrock", {"AWS_PROFILE": "gone"}, "Check AWS_PROFILE"),
        ("vertex", {"GOOGLE_CLOUD_LOCATION": "other.test/"}, "not a location"),
    ],
)
def test_a_region_that_is_missing_or_is_not_one_is_refused_at_once(monkeypatch, provider, variables, complaint):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(ValueError, match=complaint):
        account(provider)


@pytest.mark.slow
def test_a_key_loads_none_of_the_clouds_libraries():
    script = """if True:
        import json, sys, tierline
        for provider in ("bedrock", "azure", "vertex"):
            tierline.Model(f"{provider}:m", api_key="k")
        print(json.dumps([name for name in ("botocore", "azure.identity", "google.auth") if name in sys.modules]))"""
    environment = os.environ | {"AWS_REGION": "us-east-1", "AZURE_OPENAI_ENDPOINT": "https://127.0.0.1:1"}
    assert json.loads(subprocess.check_output([sys.executable, "-c", script], env=environment)) == []


async def test_an_empty_key_also_keeps_entras_token_from_the_environments_endpoint(wire, monkeypatch):
    monkeypatch.setenv("AZURE_OPENAI_ENDPOINT", wire.url)
    with entra_application():
        await wire(says("Hi"), spec="azure-chat:m", base_url=None, api_key="").complete("go")
    assert "Authorization" not in wire.headers[0]


async def test_aws_keys_from_a_file_with_windows_line_ends_sign_as_clean_ones_do(wire, monkeypatch):
    for name in ("ACCESS_KEY_ID", "SECRET_ACCESS_KEY", "SESSION_TOKEN"):
        monkeypatch.setenv(f"AWS_{name}", f"{name}_0123456789\r")
    monkeypatch.setenv("AWS_REGION", "us-east-1\r")
    await keyless(wire, "bedrock:m", says("Hi")).complete("go")
    assert "Credential=ACCESS_KEY_ID_0123456789/" in wire.headers[0]["Authorization"]
    assert tokens_sent(wire) == ["SESSION_TOKEN_0123456789"]
