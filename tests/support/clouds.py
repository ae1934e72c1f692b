"""Stand-ins for the clouds' token servers, on loopback, and the environments that lead the real libraries to them.

Each of `aws_role`, `google_service_account` and `entra_application` is a context manager. It sets its variables in
this process, so that children inherit them, and gives a `TokenServer`.
"""

import json
import os
import re
import secrets
import ssl
import struct
import sys
import tempfile
import threading
import zlib
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from functools import cache
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from unittest.mock import patch
from urllib.parse import parse_qsl

from tierline.foundation.system.hosts import is_loopback

_NOWHERE = "127.0.0.1:1"  # Nothing listens there.
# With these, no cloud's library asks a metadata address or a real host, reads the user's files or runs the user's CLI.
OFFLINE = {
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_EC2_METADATA_SERVICE_ENDPOINT": f"http://{_NOWHERE}",
    "AWS_ENDPOINT_URL_STS": f"http://{_NOWHERE}",
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    "BOTO_CONFIG": os.devnull,
    # google-auth reads these three when it is imported.
    "NO_GCE_CHECK": "true",
    "GCE_METADATA_HOST": _NOWHERE,
    "GCE_METADATA_IP": _NOWHERE,
    "CLOUDSDK_CONFIG": os.devnull,
    # This leaves out managed identity, the token cache, the editor and the CLIs.
    "AZURE_TOKEN_CREDENTIALS": "EnvironmentCredential",
    "AZURE_AUTHORITY_HOST": f"https://{_NOWHERE}",
    "AZURE_POD_IDENTITY_AUTHORITY_HOST": f"http://{_NOWHERE}",
    "AZURE_CONFIG_DIR": os.devnull,
}
_CLOUDS_OWN = (
    *("AWS_", "BOTO_", "GOOGLE_", "GCLOUD_", "GCE_", "CLOUDSDK_", "CLOUD_ML_", "APPENGINE_", "ANTHROPIC_"),
    *("AZURE_", "MSAL_", "MSI_", "IDENTITY_", "IMDS_"),
)


def go_offline():
    """Take the user's clouds out of this process's environment, and so out of its children's."""
    for name in list(os.environ):
        if name.startswith(_CLOUDS_OWN):
            del os.environ[name]
    os.environ.update(OFFLINE)


_strays = []  # A list for each `loopback_only` that is open.


@contextmanager
def loopback_only():
    """Refuse to look up or connect to any other machine, and fail if that was tried."""
    _watch_sockets()
    _strays.append(strays := [])
    try:
        yield
    finally:
        _strays.pop()
    assert strays == []


@cache
def _watch_sockets():
    def watch(event, arguments):
        if _strays and event in ("socket.connect", "socket.getaddrinfo"):
            address = arguments[1] if event == "socket.connect" else arguments
            if isinstance(address, tuple) and address[0] and not is_loopback(str(address[0])):
                _strays[-1].append(address[0])
                raise PermissionError(f"A test may not reach {address[0]}.")

    sys.addaudithook(watch)


class TokenServer:
    """Issues a new token for each request. `issued` has the tokens, and `asked` what each request asked for.

    A `lifetime` of a minute is within every library's margin, so each model request then renews the token.
    While `status` is not 200 it refuses, and while `answering` is clear it waits.
    """

    def __init__(self, lifetime):
        self.lifetime = lifetime
        self.status = 200
        self.issued = []
        self.asked = []
        self.environment = {}
        self.answering = threading.Event()
        self.answering.set()

    def issue(self, prefix, asked):
        self.asked.append(asked)
        self.issued.append(token := f"{prefix}{secrets.token_urlsafe(32)}")
        return token

    @contextmanager
    def serving(self, answer, tls=None):
        """`answer` takes a request's path and form, and returns a status and a JSON value."""
        tokens = self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                form = dict(parse_qsl(self.rfile.read(int(self.headers.get("Content-Length", 0))).decode()))
                tokens.answering.wait()
                if tokens.status == 200 or "well-known" in self.path:
                    status, document = answer(self.path, form)
                else:
                    error = "invalid_client" if tokens.status < 500 else "temporarily_unavailable"
                    status, document = tokens.status, {"error": error, "error_description": f"Refused: {error}"}
                body = json.dumps(document).encode()
                self.send_response(status)
                self.send_header("Content-Type", "application/json")
                self.send_header("Content-Length", str(len(body)))
                self.end_headers()
                self.wfile.write(body)

            do_GET = do_POST

            def log_message(self, *_):
                pass

        with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
            if tls:
                server.socket = tls.wrap_socket(server.socket, server_side=True)
            self.url = f"http{'s' if tls else ''}://127.0.0.1:{server.server_port}"
            threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
            try:
                yield
            finally:
                self.answering.set()
                server.shutdown()

    @contextmanager
    def setting(self, **variables):
        self.environment = {**OFFLINE, "NO_PROXY": "127.0.0.1", "no_proxy": "127.0.0.1", **variables}
        with patch.dict(os.environ, self.environment):
            yield self


@contextmanager
def aws_role(lifetime=3600):
    """A role's temporary keys, as a container gets them. `issued` has the session tokens, and `keys` the secrets."""
    server = TokenServer(lifetime)
    server.keys = {}

    def answer(path, form):
        access_key = f"ASIA{secrets.token_hex(8).upper()}"
        server.keys[access_key] = secrets.token_urlsafe(30)
        return 200, {
            "AccessKeyId": access_key,
            "SecretAccessKey": server.keys[access_key],
            "Token": server.issue("IQoJ", path),
            "Expiration": (datetime.now(UTC) + timedelta(seconds=server.lifetime)).isoformat(),
        }

    with server.serving(answer), server.setting(AWS_CONTAINER_CREDENTIALS_FULL_URI=server.url, AWS_REGION="us-east-1"):
        yield server


@contextmanager
def google_service_account(lifetime=3600, **fields):
    """A key file for the project `acme`, with any other `fields`. `asked` has the scopes."""
    import jwt

    server = TokenServer(lifetime)
    key, pem = _rsa_key()

    def answer(path, form):
        claims = jwt.decode(form["assertion"], key.public_key(), ["RS256"], options={"verify_aud": False})
        return 200, {"access_token": server.issue("ya29.", claims["scope"]), "expires_in": server.lifetime}

    with server.serving(answer), tempfile.TemporaryDirectory() as folder:
        account = {"type": "service_account", "project_id": "acme", "client_email": "agent@acme.example"}
        file = Path(folder, "key.json")
        file.write_text(json.dumps(account | {"private_key": pem, "token_uri": server.url} | fields))
        with server.setting(GOOGLE_APPLICATION_CREDENTIALS=str(file)):
            yield server


@contextmanager
def entra_application(lifetime=3600):
    """An application with a client secret, at an authority that SSL_CERT_FILE vouches for. `asked` has the scopes."""
    import trustme

    server = TokenServer(lifetime)
    secret = secrets.token_urlsafe(24)
    authority = trustme.CA()
    tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(tls)

    def answer(path, form):
        tenant = f"{server.url}/acme"
        if "well-known" in path:
            endpoints = {f"{name}_endpoint": f"{tenant}/oauth2/v2.0/{name}" for name in ("authorization", "token")}
            return 200, {"issuer": f"{tenant}/v2.0", **endpoints}
        if form.get("client_secret") != secret:
            return 401, {"error": "invalid_client", "error_description": "AADSTS7000215: Invalid client secret."}
        token = server.issue("eyJhbGciOiJSUzI1NiJ9.e30.", form["scope"])
        return 200, {"access_token": token, "token_type": "Bearer", "expires_in": server.lifetime}

    with server.serving(answer, tls), authority.cert_pem.tempfile() as certificate:
        application = {"AZURE_TENANT_ID": "acme", "AZURE_CLIENT_ID": "agent", "AZURE_CLIENT_SECRET": secret}
        with server.setting(AZURE_AUTHORITY_HOST=server.url, SSL_CERT_FILE=certificate, **application):
            yield server


@cache
def _rsa_key():
    from cryptography.hazmat.primitives.asymmetric import rsa
    from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

    key = rsa.generate_private_key(65537, 2048)
    return key, key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()).decode()


def signed_for(keys, raw_path, headers, body):
    """Check a request as it was received, with botocore. Return its region and service, or None if it is not right.

    `keys` has the secret key for each access key.
    """
    from botocore.auth import SigV4Auth
    from botocore.awsrequest import AWSRequest
    from botocore.credentials import Credentials

    pattern = r"AWS4-HMAC-SHA256 Credential=(\w+)/\d+/(.+)/(.+)/aws4_request, SignedHeaders=(.+), Signature=(\w+)"
    if not (found := re.fullmatch(pattern, headers.get("Authorization", ""))):
        return None
    access_key, region, service, names, signature = found.groups()
    path, _, query = raw_path.partition("?")
    signed = {name: headers[name] for name in names.split(";")}
    request = AWSRequest("POST", f"http://{headers['Host']}{path}", signed, body, params=parse_qsl(query))
    request.context["timestamp"] = headers["X-Amz-Date"]
    signer = SigV4Auth(Credentials(access_key, keys[access_key]), service, region)
    expected = signer.signature(signer.string_to_sign(request, signer.canonical_request(request)), request)
    return (region, service) if signature == expected else None


def frame(name, payload, message_type="event"):
    """One frame of AWS's event stream."""
    named = {":message-type": message_type, f":{message_type}-type": name, ":content-type": "application/json"}
    headers = b"".join(
        struct.pack(f"!B{len(key)}sBH{len(value)}s", len(key), key.encode(), 7, len(value), value.encode())
        for key, value in named.items()
    )
    data = json.dumps(payload).encode()
    lengths = struct.pack("!II", 16 + len(headers) + len(data), len(headers))
    message = lengths + struct.pack("!I", zlib.crc32(lengths)) + headers + data
    return message + struct.pack("!I", zlib.crc32(message))
