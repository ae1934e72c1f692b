"""The strict provider stands for any entry of the catalogue, and checks a cloud's paths and credentials."""

import json

import pytest

from tests.support.strict_requests import KEYS, USER, assert_refusal, send, send_to_claude
from tierline import Agent
from tierline.foundation.models.providers.catalogue import ProviderCatalogue
from tierline.testing import StrictProvider

SONNET = "claude-sonnet-5-5"
VERTEX = "/projects/p/locations/global/publishers"


def test_every_entry_of_the_catalogue_can_be_stood_for():
    for name in ProviderCatalogue().entries:
        StrictProvider(provider=name)


async def test_the_model_is_the_providers_and_each_path_is_kept():
    with StrictProvider("Hello.", provider="mistral") as server:
        model = server.model(name="mistral-large-4")
        result = await Agent(model, store=":memory:").run("Hi")
    assert (model.name, result.output, server.paths) == ("mistral:mistral-large-4", "Hello.", ["/v1/chat/completions"])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"provider": "mistrall"}, "is not a provider"),
        ({"provider": "mistral", "protocol": "gemini"}, "speaks chat, not gemini"),
        ({"provider": "azure", "aws_secret_key": "s"}, "takes no AWS signature"),
    ],
)
def test_options_that_cannot_hold_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        StrictProvider(**options)


@pytest.mark.parametrize(
    ("token", "headers", "status"),
    [
        (None, {"api-key": "k"}, 200),
        (None, {}, 401),
        ("t", {"Authorization": "Bearer t"}, 200),
        ("t", {"Authorization": "Bearer old"}, 401),
        ("t", {"api-key": "t"}, 401),
        ("t", {"Authorization": "Bearer t", "api-key": "k"}, 401),
    ],
)
def test_azure_takes_a_key_or_a_bearer_token(token, headers, status):
    with StrictProvider("ok", provider="azure-chat", token=token) as server:
        assert send(server, "/chat/completions", {"model": "m", "messages": [USER]}, headers).status == status
    assert server.paths == ["/openai/v1/chat/completions"]


def test_a_function_gives_the_token_that_is_valid_at_each_request():
    tokens = iter(["k", "renewed"])
    with StrictProvider("ok", provider="azure-anthropic", token=lambda: next(tokens)) as server:
        assert [send_to_claude(server, SONNET).status for _ in range(2)] == [200, 401]


@pytest.mark.parametrize(
    ("fields", "refusal"),
    [
        ({"anthropic_version": "vertex-2023-10-16"}, None),
        ({}, "anthropic_version: Field required"),
        ({"anthropic_version": "2023-06-01"}, "anthropic_version must be"),
        ({"anthropic_version": "vertex-2023-10-16", "model": SONNET}, "model: Extra inputs"),
        ({"anthropic_version": "vertex-2023-10-16", "temperature": 0.5}, "is deprecated"),
    ],
)
def test_vertex_has_claudes_name_in_the_path_and_the_version_in_the_body(fields, refusal):
    with StrictProvider("ok", provider="vertex-anthropic") as server:
        path = f"/v1{VERTEX}/anthropic/models/{SONNET}%4020260928:rawPredict"
        send(server, path, {"max_tokens": 9, "messages": [USER]} | fields)
    assert_refusal(server, refusal)


def test_vertex_does_not_serve_the_path_of_the_gemini_api():
    with StrictProvider("ok", provider="vertex") as server:
        assert send(server, "/v1beta/models/m:generateContent", {}).status == 404


def signed(server, path, body, secret="secret", service="bedrock"):
    """The headers as botocore signs them."""
    from botocore.auth import SigV4Auth
    from botocore.awsrequest import AWSRequest
    from botocore.credentials import Credentials

    request = AWSRequest("POST", server.base_url + path, {"X-Note": "two  spaces"}, json.dumps(body))
    SigV4Auth(Credentials("AKIDEXAMPLE", secret, "session"), service, "us-east-1").add_auth(request)
    return dict(request.headers)


PATH = "/model/us.amazon.nova-micro-v1%3A0/converse?b=2&a=x%20y"
BODY = {"messages": [{"role": "user", "content": [{"text": "go"}]}]}


@pytest.mark.parametrize(
    ("changes", "refusal"),
    [
        ({}, None),
        ({"secret": "other"}, "does not match"),
        ({"body": BODY | {"system": []}}, "does not match"),
        ({"path": PATH.replace("%3A", ":")}, "does not match"),
        ({"service": "bedrock-mantle"}, "scoped to correct service: 'bedrock'"),
    ],
)
def test_a_signature_must_cover_the_service_the_path_and_the_bytes_received(changes, refusal):
    with StrictProvider("ok", provider="bedrock-converse", aws_secret_key="secret") as server:
        answer = send(server, PATH, BODY, signed(server, **{"path": PATH, "body": BODY} | changes))
    assert_refusal(server, refusal)
    code = answer.headers.get("x-amzn-errortype", "").partition(":")[0]
    assert (answer.status, code) == ((403, "InvalidSignatureException") if refusal else (200, ""))


@pytest.mark.parametrize(("token", "status"), [(None, 403), ("k", 200)])
def test_a_server_that_verifies_signatures_takes_a_bearer_key_only_if_it_is_given_one(token, status):
    with StrictProvider("ok", provider="bedrock-converse", aws_secret_key="secret", token=token) as server:
        assert send(server, PATH, BODY, KEYS).status == status


def cloud_client(provider, url, secret):
    import anthropic

    match provider:
        case "vertex-anthropic":
            return anthropic.AnthropicVertex(base_url=f"{url}/v1", region="global", project_id="p", access_token=secret)
        case "bedrock-anthropic":
            return anthropic.AnthropicBedrockMantle(base_url=url, api_key=secret, aws_region="us-east-1")
        case "azure-anthropic":
            return anthropic.AnthropicFoundry(base_url=url, azure_ad_token_provider=lambda: secret)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("provider", "path"),
    [
        ("vertex-anthropic", f"/v1{VERTEX}/anthropic/models/{SONNET}:streamRawPredict"),
        ("bedrock-anthropic", "/anthropic/v1/messages"),
        ("azure-anthropic", "/anthropic/v1/messages"),
    ],
)
def test_anthropics_cloud_clients_are_let_in_with_the_right_secret_only(provider, path):
    import anthropic

    def greet(secret):
        client = cloud_client(provider, server.base_url, secret)
        with client, client.messages.stream(model=SONNET, max_tokens=99, messages=[USER]) as stream:
            return stream.get_final_text()

    with StrictProvider("Hello.", provider=provider, token="right") as server:
        assert greet("right") == "Hello."
        with pytest.raises(anthropic.AuthenticationError):
            greet("wrong")
    assert server.paths == [path, path]


@pytest.mark.slow
def test_googles_sdk_reaches_gemini_on_vertex():
    from google import genai
    from google.oauth2.credentials import Credentials

    def greet(token):
        place = {"project": "p", "location": "global", "http_options": {"base_url": server.base_url}}
        with genai.Client(vertexai=True, credentials=Credentials(token), **place) as client:
            return "".join(chunk.text for chunk in client.models.generate_content_stream(model="m", contents="Hi"))

    with StrictProvider("Hello.", provider="vertex", token="right") as server:
        assert greet("right") == "Hello."
        with pytest.raises(genai.errors.ClientError, match="UNAUTHENTICATED"):
            greet("wrong")
    assert server.paths[0] == f"/v1beta1{VERTEX}/google/models/m:streamGenerateContent?alt=sse"


@pytest.mark.slow
def test_openais_sdk_signs_for_bedrock():
    import openai
    from openai.providers import bedrock

    with StrictProvider("Hello.", provider="bedrock-openai", aws_secret_key="secret") as server:
        keys = {"access_key_id": "AKIDEXAMPLE", "secret_access_key": "secret"}
        with openai.OpenAI(provider=bedrock(base_url=server.base_url, region="us-east-1", **keys)) as client:
            assert client.responses.create(model="openai.gpt-5.5", input="Hi").output_text == "Hello."
