import hashlib
import time

import pytest
from click.testing import CliRunner
from cryptography.hazmat.primitives.asymmetric import ec

from tests.support.oidc_issuer import local_issuer
from tierline import Agent, Caller, Hub, Policy
from tierline.channels.cli.commands.token import token
from tierline.channels.http.auth import oidc
from tierline.channels.http.auth.authenticator import TokenAuthenticator
from tierline.core.errors import TierlineError, UsageError
from tierline.orchestration.session_client import login_name
from tierline.testing import Scripted, call

HASH = hashlib.sha256(b"opensesame").hexdigest()
CLERK = f'[[token]]\nname = "clerk"\nsha256 = "{HASH}"\n'


@pytest.fixture
def file(tmp_path):
    return tmp_path / "access.toml"


async def test_with_nothing_configured_a_token_is_made_and_no_other_gets_in():
    access = TokenAuthenticator(None)
    assert "admin" in (await access.identify(access.generated_token)).roles
    assert [await access.identify(token) for token in ("", "None", TokenAuthenticator(None).generated_token)] == [
        None
    ] * 3


async def test_a_token_that_was_made_stays_out_of_the_journal():
    made, agent = TokenAuthenticator(None).generated_token, Agent(Scripted("No."), store=":memory:")
    await agent.run(f"Is it http://localhost:8000/#token={made}?", session="s")
    assert made not in str(await agent.session("s").events())


async def test_a_file_as_people_save_it_gives_its_callers_and_a_change_counts_at_once(file, caplog):
    text = f'# Ours\n\n[[token]]\nname = "clerk"\nroles = ["User", "Finance"]\nsha256 = "{HASH.upper()}"\n'
    file.write_bytes(b"\xef\xbb\xbf" + text.replace("\n", "\r\n").encode())
    access = TokenAuthenticator(file)
    assert (access.generated_token, await access.identify(HASH)) == (None, None)
    assert await access.identify("opensesame") == Caller("clerk", ["user", "finance"])

    for text, expected in [("", None), (CLERK, Caller("clerk")), (CLERK + "[[", None)]:
        file.write_text(text)
        assert await access.identify("opensesame") == expected
    assert "none of its tokens is accepted" in caplog.text


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (None, "cannot be read"),
        (CLERK + 'role = "admin"', "unknown field `role`"),
        (CLERK + 'roles = "admin"', "Expected `array`"),
        (CLERK.replace(HASH, "opensesame"), "sha256"),
        (CLERK + CLERK, "same sha256"),
        ('[oidc]\nissuer = "https://id.example"', "audience"),
        ('[oidc]\nissuer = "http://id.example"\naudience = "a"', "https"),
    ],
)
def test_a_wrong_file_is_an_error_that_names_the_cause(file, text, words):
    if text:
        file.write_text(text)
    with pytest.raises(UsageError, match=words):
        TokenAuthenticator(file)


@pytest.fixture
async def provider(file):
    async with local_issuer() as provider:
        file.write_text(f'[oidc]\nissuer = "{provider.url}"\naudience = "agents"\nroles_claim = "realm.roles"\n')
        yield provider


async def test_only_a_current_token_of_the_issuer_for_this_audience_gets_in(provider, file):
    access = TokenAuthenticator(file)
    wrong = [
        provider.token(aud="another"),
        provider.token(aud=None),
        provider.token(iss="https://elsewhere.example"),
        provider.token(exp=time.time() - 60),
        provider.token(exp=None),
        provider.token(nbf=time.time() + 600),
        provider.token(sub=None),
        provider.token(sub="runtime"),
        provider.token(realm={"roles": [7]}),
        provider.token(key=ec.generate_private_key(ec.SECP256R1())),
        provider.token(key="", algorithm="none"),
        provider.token(key=bytes(32), algorithm="HS256"),
        provider.token("shared", key=bytes(32), algorithm="HS256"),
        provider.token("invented"),
        "a.b.c",
    ]
    assert [await access.identify(token) for token in wrong] == [None] * len(wrong)
    assert await access.identify(provider.token(realm={"roles": ["Approver"]})) == Caller("clerk", ["user", "approver"])
    assert (provider.fetches, access.generated_token) == (1, None)


async def test_an_address_is_a_name_only_once_it_is_verified(provider, file):
    file.write_text(file.read_text() + 'name_claim = "email"')
    access, address = TokenAuthenticator(file), "clerk@shop.example"
    found = [await access.identify(provider.token(email=address, email_verified=sure)) for sure in (None, False, True)]
    assert found == [None, None, Caller(address)]


async def test_a_new_key_is_fetched_and_known_ones_outlast_an_outage_for_a_while(provider, file, monkeypatch):
    monkeypatch.setattr(oidc, "RETRY_SECONDS", 0)
    monkeypatch.setattr(oidc, "FRESH_SECONDS", 0)
    access = TokenAuthenticator(file)
    await access.identify(provider.token())
    provider.keys["two"] = ec.generate_private_key(ec.SECP256R1())
    assert await access.identify(provider.token("two")) == Caller("clerk")
    provider.down = True
    assert await access.identify(provider.token("two")) == Caller("clerk")

    monkeypatch.setattr(oidc, "STALE_SECONDS", 0)
    with pytest.raises(TierlineError, match="cannot be had"):
        await access.identify(provider.token())


@pytest.mark.parametrize(("text", "status"), [(CLERK, "completed"), ("", "failed")], ids=["kept", "deleted"])
async def test_the_run_of_a_user_whose_token_was_deleted_stops_also_after_a_restart(file, shop, text, status):
    model = Scripted(call("order", sku="A"), "Done.")
    agent = Agent(model, tools=[shop.order], policy=Policy(ask=["order"]), store=":memory:")
    file.write_text(CLERK)
    async with Hub(agent) as hub:
        await hub.send(await TokenAuthenticator(file, hub).identify("opensesame"), "s", "Order")
        _ = [event async for event in hub.follow(Caller("clerk"), "s")]
    file.write_text(text)

    async with Hub(agent) as hub:
        TokenAuthenticator(file, hub)
        await hub.answer(Caller("manager", ["approver"]), "s", "q1", True)
        _ = [event async for event in hub.follow(Caller("clerk"), "s")]

    assert ((await agent.session("s").result()).status, bool(shop.orders)) == (status, status == "completed")


async def test_tokens_of_one_name_in_two_tenants_are_two_people(file, monkeypatch):
    def make(*flags):
        return CliRunner().invoke(token, [login_name(), "--access", str(file), *flags]).stdout.strip()

    monkeypatch.setenv("TIERLINE_TOKEN", "of-the-operator")
    made = [make("--tenant", 'nörth "1"', "--role", "approver"), make("--tenant", "south")]
    assert make("--tenant", "") == ""
    access = TokenAuthenticator(file)

    callers = [Caller(login_name(), ["approver"], 'nörth "1"'), Caller(login_name(), tenant="south")]
    assert [await access.identify(one) for one in made] == callers
    assert [await access.roles_for(login_name(), tenant=tenant) for tenant in ('nörth "1"', "south", "west", None)] == [
        ["approver"],
        ["user"],
        None,
        ["admin", "user", "approver"],
    ]
