"""Who gets in with a JWT, how the issuer is reached, and what the log says of a refusal."""

import os
import re
import ssl
import time
from pathlib import Path

import pytest
import trustme
from cryptography.hazmat.primitives.asymmetric import ec

from tests.support.installed_command import tierline
from tests.support.oidc_issuer import local_issuer, tunnelling_proxy
from tierline import Caller
from tierline.channels.http.auth import oidc
from tierline.channels.http.auth.access_file import read_access_file
from tierline.channels.http.auth.authenticator import TokenAuthenticator
from tierline.core.errors import TierlineError, UsageError

GOOGLE = "https://accounts.google.com"
DOMAIN = 'allowed_domains = ["Shop.example"]'


@pytest.fixture
def access(tmp_path):
    def opened(issuer, *settings):
        lines = ["[oidc]", f'issuer = "{issuer}"', 'audience = "agents"', *settings]
        (tmp_path / "access.toml").write_text("\n".join(lines))
        return TokenAuthenticator(tmp_path / "access.toml")

    return opened


@pytest.fixture
async def issuer():
    async with local_issuer() as issuer:
        yield issuer


@pytest.fixture
async def google(tmp_path, monkeypatch):
    """A local issuer under Google's name, which only a local proxy leads to."""
    authority = trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("accounts.google.com").configure_cert(tls)
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    async with local_issuer(GOOGLE, tls) as issuer, tunnelling_proxy(issuer.port) as (address, requests):
        monkeypatch.setenv("HTTPS_PROXY", f"http://{address}")
        monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.pem"))
        issuer.proxied = requests
        yield issuer


def verified(email):
    return {"email": email, "email_verified": True}


@pytest.mark.parametrize(
    ("setting", "admitted", "refused"),
    [
        (
            DOMAIN,
            [verified("clerk@shop.example"), verified("clerk@SHOP.example")],
            [
                {},
                {"email": "clerk@shop.example"},
                {"hd": "shop.example"},
                *map(verified, ["a@myshop.example", "a@x.shop.example", "a@shop.example@x.example", "shop.example", 7]),
            ],
        ),
        ('allowed_names = ["clerk", "buyer"]', [{}, {"sub": "buyer"}], [{"sub": "Clerk"}, {"sub": "cler"}]),
        (
            'required_claims = { groups = ["support", "finance"] }',
            [{"groups": ["all", "finance"]}, {"groups": "support"}],
            [{}, {"groups": []}, {"groups": "not finance"}, {"groups": {"finance": False}}, {"groups": [["finance"]]}],
        ),
        (
            'required_claims = { "realm.level" = 1, "https://shop.example/staff" = true }',
            [{"realm": {"level": 1}, "https://shop.example/staff": True}],
            [{"realm": {"level": 1}}, {"realm": {"level": True}, "https://shop.example/staff": 1}],
        ),
        (
            'required_claims = { email = "clerk@shop.example" }',
            [verified("clerk@shop.example")],
            [{"email": "clerk@shop.example"}],
        ),
        (
            f'{DOMAIN}\nallowed_names = ["clerk"]',
            [verified("clerk@shop.example")],
            [verified("clerk@other.example"), verified("clerk@shop.example") | {"sub": "buyer", "roles": ["admin"]}],
        ),
    ],
)
async def test_a_token_has_to_meet_every_requirement(issuer, access, setting, admitted, refused):
    gate = access(issuer.url, setting)

    assert [claims for claims in admitted + refused if await gate.identify(issuer.token(**claims))] == admitted


@pytest.mark.parametrize(
    "setting",
    [
        "allowed_domains = []",
        'allowed_domains = ["@shop.example"]',
        'allowed_domains = ["*.shop.example"]',
        'allowed_names = "clerk"',
        "allowed_names = []",
        "required_claims = { groups = [] }",
        'required_claims = { hd = "" }',
        'required_claims = { realm.roles = "staff" }',
    ],
)
def test_a_requirement_that_could_be_misread_is_an_error(access, setting):
    with pytest.raises(UsageError, match=setting.split()[0]):
        access("https://id.example", setting)


@pytest.mark.parametrize(
    "url",
    [
        GOOGLE,
        "accounts.google.com",
        "https://Accounts.Google.com.:443/",
        "https://login.microsoftonline.com/9188040d-6c67-4c5b-b112-36a304b66dad/v2.0",
        "https://token.actions.githubusercontent.com",
        "https://gitlab.com",
        "https://appleid.apple.com",
        "https://www.facebook.com",
        "https://slack.com",
    ],
)
@pytest.mark.parametrize("idle", ["", "roles = []", "required_claims = { email_verified = true }"])
def test_an_open_issuer_is_refused_until_the_line_in_the_error_is_added(access, url, idle):
    with pytest.raises(UsageError, match="Anyone can get a token") as refused:
        access(url, idle)

    assert access(url, re.search(r"add: (.*[\]}])", str(refused.value))[1]).generated_token is None


@pytest.mark.parametrize("tenant", ["common", "organizations", "consumers"])
def test_an_entra_address_for_many_tenants_is_refused(access, tenant):
    with pytest.raises(UsageError, match="Name your own tenant"):
        access(f"https://login.microsoftonline.com/{tenant}/v2.0", DOMAIN)


@pytest.mark.parametrize(
    "url",
    [
        "https://login.microsoftonline.com/11111111-2222-3333-4444-555555555555/v2.0",
        "https://token.actions.githubusercontent.com/shop",
        "https://gitlab.shop.example",
    ],
)
def test_one_organizations_issuer_needs_no_requirement(access, url):
    assert access(url).generated_token is None


@pytest.mark.slow
def test_the_server_does_not_start_with_an_open_issuer(folder, tmp_path):
    (tmp_path / "open.toml").write_text(f'[oidc]\nissuer = "{GOOGLE}"\naudience = "agents"\n')
    model = "--model", "openai-chat:none", "--base-url", "http://127.0.0.1:9/v1"

    done = tierline("serve", "--port", 0, "--access", tmp_path / "open.toml", *model, timeout=60)

    assert (done.returncode, 'add: allowed_domains = ["example.com"]' in done.stderr) == (2, True), done.stderr


@pytest.mark.parametrize("configured", [GOOGLE, "accounts.google.com"])
async def test_google_is_reached_through_the_proxy_and_has_two_spellings(google, access, configured):
    gate = access(configured, DOMAIN)
    spellings = [GOOGLE, "accounts.google.com", "google.com", "http://accounts.google.com"]

    found = [await gate.identify(google.token(iss=spelling, hd="shop.example")) for spelling in spellings]

    assert found == [Caller("clerk"), Caller("clerk"), None, None]
    assert set(google.proxied) == {"CONNECT accounts.google.com:443 HTTP/1.1"}


async def test_no_other_issuer_has_a_second_spelling(issuer, access):
    gate = access(issuer.url)

    for spelling in ("accounts.google.com", issuer.url.removeprefix("http://")):
        assert await gate.identify(issuer.token(iss=spelling)) is None


@pytest.mark.parametrize("email", ["job@elsewhere.iam.gserviceaccount.com", "left@shop.example"])
async def test_at_google_only_an_account_of_the_workspace_is_in_the_domain(google, access, email):
    assert await access(GOOGLE, DOMAIN).identify(google.token(**verified(email))) is None


async def test_keys_are_not_taken_from_a_server_whose_certificate_is_not_trusted(google, access, monkeypatch, caplog):
    monkeypatch.delenv("SSL_CERT_FILE")

    with pytest.raises(TierlineError, match="cannot be had"):
        await access(GOOGLE, DOMAIN).identify(google.token(hd="shop.example"))

    assert "CERTIFICATE_VERIFY_FAILED" in caplog.text


@pytest.mark.parametrize(
    ("setting", "claims", "reason"),
    [
        ("", {"aud": "account"}, "Its aud is 'account', and audience is set to 'agents'."),
        ("", {"aud": None}, "It has no aud claim."),
        ("", {"iss": "https://sts.example/"}, "Its iss is 'https://sts.example/', and issuer is set to 'http://127"),
        ("", {"exp": 1}, "It has expired."),
        ("", {"nbf": time.time() + 1e6}, "It is not valid yet."),
        ("", {"exp": "soon"}, "It is malformed: "),
        ("", {"key": ec.generate_private_key(ec.SECP256R1())}, "Its signature is not the issuer's."),
        ("", {"kid": "\x1b[2J\nforged"}, r"The issuer publishes no signing key with the id '\x1b[2J\nforged'."),
        ("", {"kid": "k" * 5000}, "The issuer publishes no signing key"),
        ("", {"padding": "x" * 20_000}, "It has more than 16,384 characters."),
        ("", {"sub": None}, "It has no sub claim."),
        ("", {"sub": "a\nb"}, "A caller's name must be"),
        ("", {"roles": {"admin": True}}, "Its roles claim is no list."),
        ('name_claim = "email"', {"email": "a@b"}, "Its email 'a@b' does not count, since email_verified is None."),
        ('allowed_names = ["buyer"]', {}, "'clerk' is not in allowed_names."),
        (DOMAIN, verified("a@b"), "The token of 'clerk' has the email domain 'b', which is not in allowed_domains."),
        ('required_claims.team = "a"', {"team": "\u202e\n"}, r"The token of 'clerk' has team = '\u202e\n', and "),
    ],
)
async def test_the_log_says_why_a_token_was_refused_and_has_no_part_of_it(
    issuer, access, caplog, setting, claims, reason
):
    token = issuer.token(**claims)

    assert await access(issuer.url, setting).identify(token) is None

    (line,) = caplog.messages
    assert line.startswith(f"A token was refused. {reason}")
    assert (line.isprintable(), len(line) < 400) == (True, True)
    assert not any(part in line for part in token.split("."))


async def test_junk_tokens_neither_flood_the_log_nor_hide_another_reason(issuer, access, caplog, monkeypatch):
    gate = access(issuer.url)
    monkeypatch.setattr(oidc, "LOG_SECONDS", 1e9)
    for number in range(100):
        await gate.identify(f"tl_secret{number}")
    await gate.identify(issuer.token(exp=1))
    monkeypatch.setattr(oidc, "LOG_SECONDS", 0)
    await gate.identify("tl_secret")

    junk = "A token was refused. It is neither a token of the access file nor a JWT."
    assert caplog.messages == [
        junk,
        "A token was refused. It has expired.",
        f"{junk} Refusals like it that were not logged: 99.",
    ]


def test_the_example_in_the_docs_loads(tmp_path):
    page = (Path(__file__).parents[4] / "docs/service.md").read_text()
    (tmp_path / "access.toml").write_text(re.search(r"```toml access.toml\n(\[oidc\].*?)```", page, re.DOTALL)[1])

    assert read_access_file(tmp_path / "access.toml").oidc.required_claims == {"groups": ("support", "finance")}


def test_an_access_file_is_measured_before_it_is_parsed(tmp_path):
    (file := tmp_path / "access.toml").write_text("a." * 200 + "a = 1")

    with pytest.raises(UsageError, match=r"access\.toml: a key has more than 100 parts"):
        read_access_file(file)


async def test_a_tenant_comes_from_its_claim_and_a_token_without_a_usable_one_is_refused(issuer, access, caplog):
    authenticator = access(issuer.url, 'tenant_claim = "org.id"')
    admin = await authenticator.identify(issuer.token(org={"id": "north"}, roles=["admin"]))
    assert admin == Caller("clerk", ["user", "admin"], "north")

    unusable = [None, "", " ", "a\nb", "x" * 1000, 0, 7, True, [], ["north"], {"north": {}}]
    for org in [None, "north", {}, *({"id": id} for id in unusable)]:
        assert await authenticator.identify(issuer.token(org=org, roles=["admin"])) is None
    assert "Its org.id claim is None, and has to be the name of one tenant." in caplog.text


async def test_an_issuer_can_stand_for_one_tenant_whatever_its_tokens_say(issuer, access):
    token = issuer.token(tenant="south")
    assert await access(issuer.url, 'tenant = "north"').identify(token) == Caller("clerk", tenant="north")
    assert await access(issuer.url).identify(token) == Caller("clerk")


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        (['tenant = ""'], "A tenant"),
        (['tenant_claim = ""'], "length"),
        (['tenant = "a"', 'tenant_claim = "b"'], "both"),
    ],
)
def test_a_setting_that_leaves_the_tenant_in_doubt_is_an_error(access, settings, words):
    with pytest.raises(UsageError, match=words):
        access("https://id.example", *settings)
