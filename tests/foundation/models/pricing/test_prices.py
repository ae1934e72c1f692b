import pytest

from tierline.core.messages import Usage
from tierline.foundation.models.pricing.prices import list_priced_models
from tierline.foundation.models.providers.account import ProviderAccount
from tierline.foundation.models.providers.catalogue import ProviderCatalogue
from tierline.foundation.models.settings import validate_model_settings

ENTRIES = ProviderCatalogue().entries


def prices(spec, **options):
    provider, entry, model = ProviderCatalogue().find(spec)
    return ProviderAccount(provider, entry, validate_model_settings(options), "https://gateway.test", "k").prices(model)


@pytest.mark.parametrize("provider", [name for name, entry in ENTRIES.items() if entry.default_model])
def test_every_default_model_has_a_price_and_a_window(provider):
    assert (prices(provider).usd(Usage(1, 1)) > 0, prices(provider).window > 0) == (True, True)


@pytest.mark.parametrize(
    ("spec", "input", "output", "window"),
    [
        ("anthropic:claude-sonnet-5-6", 2, 10, 1_000_000),
        ("mistral:mistral-large-latest", 0.7, 2.1, 1_048_576),
        ("openai:gpt-5.4-mini", 0.75, 4.5, 272_000),
        ("openai:gpt-6.2-sol", 2, 10, 922_000),
        ("openrouter:openai/gpt-5.4-mini", 0.75, 4.5, 272_000),
        ("gemini:models/gemini-3.1-pro-preview", 2, 12, 1_048_576),
        ("vertex:gemini-3.1-pro-preview", 2, 12, 1_048_576),
        ("vertex-anthropic:claude-haiku-4-5@20251001", 1, 5, 200_000),
        ("vertex-anthropic:claude-sonnet-5-6@default", 2, 10, 1_000_000),
        ("azure:gpt-5.4-mini", 0.75, 4.5, 272_000),
        ("azure-anthropic:claude-opus-5-6", 4, 20, 1_000_000),
        ("bedrock:openai.gpt-oss-120b", 0.15, 0.6, 128_000),
        ("bedrock-openai:openai.gpt-5.5", 5.5, 33, 922_000),
        ("bedrock-runtime-openai:us.openai.gpt-5.5", 5.5, 33, 922_000),
        ("bedrock-anthropic:anthropic.claude-haiku-4-5", 1.1, 5.5, 200_000),
        ("bedrock-converse:claude-haiku-4-5", 1.1, 5.5, 200_000),
        ("bedrock-converse:global.anthropic.claude-sonnet-5-6", 2, 10, 1_000_000),
        ("bedrock-converse:eu.anthropic.claude-sonnet-5-6", 2.2, 11, 1_000_000),
        ("bedrock-converse:arn:aws:bedrock:us-east-1:1:inference-profile/us.anthropic.claude-opus-5-5", 4.4, 22, 10**6),
        ("bedrock-converse:us.amazon.nova-pro-v1:0", 0.8, 3.2, 300_000),
        ("bedrock-converse:us.deepseek.v3.2", 0.62, 1.85, 156_000),
        ("bedrock-converse:moonshotai.kimi-k3.1", 4.4, 22, 868_928),
    ],
)
def test_a_model_has_its_price_and_its_limit_of_input_under_each_of_its_names(spec, input, output, window):
    found = prices(spec)
    rates = [found.usd(usage) * 1000 for usage in (Usage(1000, 0), Usage(0, 1000))]
    assert (rates, found.window) == (pytest.approx([input, output]), window)


@pytest.mark.parametrize(
    "spec", ["azure:my-deployment", "bedrock-converse:arn:aws:bedrock:us-east-1:1:application-inference-profile/a1"]
)
def test_a_name_that_says_nothing_of_its_model_has_no_price(spec):
    assert (prices(spec).usd(Usage(1, 1, web_searches=1)), prices(spec).window) == (None, None)


@pytest.mark.parametrize(
    ("spec", "price", "search", "container"),
    [
        ("anthropic:claude-sonnet-5-6", None, 0.01, 0.0042),
        ("openai:gpt-6.2-sol", None, 0.01, 0.03),
        ("gemini:gemini-2.5-flash", None, 0.035, 0),
        ("xai:grok-4.7", None, 0.005, 0.005),
        ("openai:own-name", {"input": 1}, 0.01, 0.03),
        ("gemini:gemini-2.5-flash", {"input": 1}, 0.035, 0),
        ("openai:gpt-6.2-sol", {"input": 1, "web_search": 0, "container": 2}, 0, 2),
        ("ollama:m", {"input": 1}, 0, 0),
    ],
)
def test_searches_and_containers_add_their_fees(spec, price, search, container):
    usd = prices(spec, price=price).usd
    fees = [usd(Usage(9, 9, **counts)) - usd(Usage(9, 9)) for counts in ({"web_searches": 3}, {"containers": 2})]
    assert fees == pytest.approx([3 * search, 2 * container])


def test_the_list_of_a_providers_models_has_the_corrections_too():
    assert {"name": "gpt-5.4-mini", "window": 272_000, "input": 0.75, "output": 4.5} in list_priced_models("openai")
    assert "claude-sonnet-5-6" in [row["name"] for row in list_priced_models("anthropic", also="claude-sonnet-5-6")]


@pytest.mark.parametrize("name", ["claude-haiku-4-5", "claude-sonnet-5-6", "claude-opus-5-5"])
def test_a_write_to_the_cache_for_an_hour_costs_twice_as_much_as_input(name):
    hourly = prices(f"anthropic:{name}", extra_body={"cache_control": {"ttl": "1h"}})
    assert hourly.usd(Usage(1000, cache_write_tokens=1000)) == pytest.approx(2 * hourly.usd(Usage(1000)))
