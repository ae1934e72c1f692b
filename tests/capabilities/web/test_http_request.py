import pytest
from yarl import URL

from tests.support.faulty_servers import faulty_url
from tierline import ToolError
from tierline.capabilities.web.host_allowlist import HostAllowlist
from tierline.capabilities.web.http_request import OutgoingHTTPRequest, send_request
from tierline.governance.ambiguous_errors import ambiguous_cause


@pytest.mark.parametrize("fault", ["refused", "tls untrusted", "tls reset", "tls absent"])
async def test_a_write_that_got_no_connection_is_a_plain_failure(fault, monkeypatch):
    monkeypatch.setenv("no_proxy", "*")

    with faulty_url(fault) as url, pytest.raises(ToolError) as raised:
        await send_request(
            OutgoingHTTPRequest("POST", URL(url), {}, "pay", None, 60), HostAllowlist(["127.0.0.1"]), retries=0
        )

    assert ambiguous_cause(raised.value) is None
