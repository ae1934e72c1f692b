import ssl
import sys

import pytest
import truststore
from yarl import URL

from tierline.foundation.models.transport import network


@pytest.mark.parametrize(
    ("exemptions", "direct", "proxied"),
    [
        ("10.0.0.0/8", "10.1.2.3:8000", "11.1.2.3"),
        ("192.168.1.7/24", "192.168.1.200", "192.168.2.7"),
        ("fd00::/8", "[fd12::1]", "[fe00::1]"),
        ("[fd00::]/8,10.0.0.0/8", "[fd12::1]:8443", "models.test"),
        ("fd00:0::1", "[fd00::1]", "[fd00::2]"),
        ("[fd00::1]:8443", "[fd00::1]:8443", "[fd00::1]"),
        ("*.corp.test", "a.b.corp.test", "corp.test"),
        (".corp.test", "corp.test", "othercorp.test"),
        ("Corp.Test", "A.corp.test.", "corp.test.other"),
        ("corp.test:443", "a.corp.test", "a.corp.test:8443"),
        (" a.test ,, b.test c.test", "c.test", "d.test"),
        ("10.0.0.0/99,:,[,.,b.test", "b.test", "10.0.0.1"),
        ("a.test,*:443", "b.test", "b.test:1"),
    ],
)
@pytest.mark.parametrize("variable", ["NO_PROXY", "no_proxy"])
def test_no_proxy_takes_ranges_wildcards_and_ports(monkeypatch, variable, exemptions, direct, proxied):
    monkeypatch.delenv("no_proxy", raising=False)
    monkeypatch.setenv("https_proxy", "proxy.test:3128")
    monkeypatch.setenv(variable, exemptions)
    assert [network.proxy_for(URL(f"https://{host}")) for host in (direct, proxied)] == [None, "http://proxy.test:3128"]


def test_on_a_mac_the_systems_store_is_used_unless_certificates_are_named(monkeypatch, tmp_path):
    for name in ("SSL_CERT_FILE", "SSL_CERT_DIR", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(network, "_create_ssl_context", network._create_ssl_context.__wrapped__)
    monkeypatch.setattr(sys, "platform", "darwin")
    system = network.default_ssl_context()
    monkeypatch.setenv("SSL_CERT_DIR", str(tmp_path))
    assert (type(system), system.verify_mode, system.check_hostname) == (truststore.SSLContext, ssl.CERT_REQUIRED, True)
    assert type(network.default_ssl_context()) is ssl.SSLContext


@pytest.mark.parametrize(("url", "is_direct"), [("http://10.1.2.3/mcp", True), ("http://11.1.2.3/mcp", False)])
async def test_an_mcp_server_in_a_range_of_no_proxy_is_reached_directly(monkeypatch, tmp_path, url, is_direct):
    """Only the choice of transport is looked at. Nothing connects."""
    import httpx2

    from tierline.capabilities.mcp.settings import MCPAddress
    from tierline.capabilities.mcp.transports.transport import MCPTransport

    monkeypatch.setenv("HTTP_PROXY", "http://proxy.invalid:3128")
    monkeypatch.setenv("NO_PROXY", "10.0.0.0/8")
    address = MCPAddress(url, (), {}, tmp_path, {}, None, False, 30)
    async with MCPTransport(address, "http", sys.stderr, lambda: None)._client() as client:
        assert (client._transport_for_url(httpx2.URL(url)) is client._transport) == is_direct
