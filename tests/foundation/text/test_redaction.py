import logging

import pytest

from tierline import Agent, Model, Policy, WithFiles, tool
from tierline.foundation.text.redaction import SecretRedactor, is_secret_name, validate_redaction_pattern
from tierline.testing import Scripted, StrictProvider, call

KEY, TOKEN = "sk-model-0123456789", 'tok"en\\0123456789'


async def test_known_keys_reach_neither_the_store_nor_the_model_nor_a_log(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("SHOP_TOKEN", TOKEN)
    monkeypatch.setenv("DB_PASSWORD", "postgres")
    caplog.set_level(logging.INFO, "tierline")

    @tool(effect="read")
    def settings(fail: bool):
        if fail:
            raise RuntimeError(f"refused {TOKEN}")
        return {"env": [KEY, TOKEN, "postgres"]}

    with StrictProvider([call("settings", fail=False), call("settings", fail=True)], "ok") as server:
        agent = Agent(
            Model("openai-chat:m", base_url=server.base_url, api_key=KEY), tools=[settings], store=tmp_path / "s.db"
        )
        await agent.run(f"My key is {KEY}", session="s")
        await agent.session("s").send(f"{KEY} and {TOKEN}")

    assert [message["content"] for message in server.requests[-1]["messages"]] == [
        "My key is [redacted]",
        None,
        '{"env":["[redacted]","[redacted]","postgres"]}',
        "Error: RuntimeError: refused [redacted]",
    ]
    assert b"0123456789" not in b"".join(path.read_bytes() for path in tmp_path.iterdir())
    assert ("Traceback" in caplog.text, "0123456789" in caplog.text) == (True, False)


@pytest.mark.parametrize(
    "name", ["Authorization", "x-api-key", "Cookie", "sig", "code", "--db-passwd", "client_secret", "TOKEN_FOR_SHOP"]
)
def test_a_setting_given_for_a_server_is_secret_by_any_part_of_its_name(name):
    assert (is_secret_name(name), is_secret_name("design"), is_secret_name("Accept-Encoding")) == (True, False, False)


def test_the_environment_gives_up_its_keys_but_not_the_settings_that_only_sound_like_them(monkeypatch, tmp_path):
    secret = ["SHOP_APIKEY", "AWS_SECRET_ACCESS_KEY", "SHOP_SECRET", "PGPASSWORD", "SHOP_KEY", "npm_config__auth"]
    secret += ["SECRET_KEY_BASE", "DB_PASS", "GPG_PASSPHRASE", "AWS_CREDENTIALS"]
    monkeypatch.setenv("PROXY_BYPASS", "/value-of-GIT_AUTHOR_NAME")
    values = {name: f"/value-of-{name}" for name in (*secret, "GIT_AUTHOR_NAME", "KEY_VAULT_URL", "SSH_AUTH_SOCK")}
    for name, value in (values := values | {"DEPLOY_KEY": str(tmp_path)}).items():
        monkeypatch.setenv(name, value)

    assert [name for name, value in values.items() if SecretRedactor().redact(value) != value] == secret


async def test_what_a_pattern_matches_reaches_neither_the_journal_nor_the_model(tmp_path):
    def card() -> object:
        return WithFiles({"number": "4111 1111 1111 1111", "note": 'pin="ab\\cd"'}, [b"%PDF-1.4 4111 1111 1111 1111"])

    model = Scripted(call("card"), "Done.")
    policy = Policy(redact=[r"\b(\d{4} ){3}\d{4}\b", r'pin="[^"]*"'])
    session = Agent(model, tools=[card], policy=policy).session()
    await session.run("My card is 5500 0000 0000 0004")

    goal, _, result = model.requests[-1].messages
    assert (goal.text, result.text) == ("My card is [redacted]", '{"number":"[redacted]","note":"[redacted]"}')
    assert result.files[0].data.endswith(b"1111")  # Files are not searched.
    assert "5500" not in str([getattr(event, "text", "") for event in await session.events()])


@pytest.mark.parametrize("pattern", ["(", "x*", r"\w+", "[0-9a-f]{32}", 7])
def test_a_pattern_that_is_broken_or_would_take_the_journals_own_words_is_refused(pattern):
    with pytest.raises(ValueError, match=r"regular expression|prefix"):
        validate_redaction_pattern(pattern)


async def test_a_pattern_takes_whole_numbers_too_and_none_of_the_runtimes_own_words(shop):
    policy = Policy(ask=["order"], redact=["(?i)approval", r"\b[a-z]+_[a-z]+\b", r"\b4\d{15}\b"])
    card = tool(lambda: {"card": 4111111111111111, "note": "approval"}, name="card")
    model = Scripted(call("card"), call("order", sku="A"))
    result = await Agent(model, tools=[card, shop.order], policy=policy).run("go")
    assert (result.questions[0].kind, model.requests[-1].messages[-1].text) == (
        "approval",
        '{"card":"[redacted]","note":"[redacted]"}',
    )
