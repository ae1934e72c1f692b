"""An OIDC issuer and an HTTP proxy, both on loopback."""

import asyncio
import time
from contextlib import asynccontextmanager, suppress

import jwt
from aiohttp import web
from aiohttp.test_utils import TestServer
from cryptography.hazmat.primitives.asymmetric import ec


class LocalIssuer:
    def __init__(self):
        self.keys = {"one": ec.generate_private_key(ec.SECP256R1())}
        self.fetches = 0
        self.down = False

    async def describe(self, request):
        if self.down:
            raise web.HTTPServiceUnavailable
        return web.json_response({"issuer": self.url, "jwks_uri": f"{self.url}/keys"})

    async def publish(self, request):
        self.fetches += 1
        public = jwt.algorithms.ECAlgorithm.to_jwk
        keys = [public(key.public_key(), as_dict=True) | {"kid": id} for id, key in self.keys.items()]
        return web.json_response({"keys": [*keys, {"kty": "oct", "kid": "shared", "k": "A" * 43}]})

    def token(self, kid="one", key=None, algorithm="ES256", **claims):
        claims = {"iss": self.url, "aud": "agents", "sub": "clerk", "exp": time.time() + 60} | claims
        key = self.keys["one" if kid not in self.keys else kid] if key is None else key
        return jwt.encode({k: v for k, v in claims.items() if v is not None}, key, algorithm, {"kid": kid})


@asynccontextmanager
async def local_issuer(url=None, tls=None):
    """`url` is what it calls itself, when a proxy stands in front."""
    issuer = LocalIssuer()
    app = web.Application()
    app.router.add_get("/.well-known/openid-configuration", issuer.describe)
    app.router.add_get("/keys", issuer.publish)
    server = TestServer(app)
    await server.start_server(ssl=tls)
    issuer.url = url or str(server.make_url(""))
    issuer.port = server.port
    try:
        yield issuer
    finally:
        await server.close()


@asynccontextmanager
async def tunnelling_proxy(port):
    """Answers each CONNECT with a tunnel to one port on loopback. Gives its own address, and the requests' lines."""
    requests = []
    tunnels = set()

    async def copy(reader, writer):
        try:
            with suppress(ConnectionError):
                while data := await reader.read(1 << 16):
                    writer.write(data)
        finally:
            writer.close()

    async def tunnel(reader, writer):
        tunnels.add(asyncio.current_task())
        requests.append((await reader.readuntil(b"\r\n\r\n")).decode().splitlines()[0])
        far_reader, far_writer = await asyncio.open_connection("127.0.0.1", port)
        writer.write(b"HTTP/1.1 200 Connection established\r\n\r\n")
        with suppress(asyncio.CancelledError):
            await asyncio.gather(copy(reader, far_writer), copy(far_reader, writer))

    async with await asyncio.start_server(tunnel, "127.0.0.1", 0) as server:
        try:
            yield f"127.0.0.1:{server.sockets[0].getsockname()[1]}", requests
        finally:
            for task in tunnels:
                task.cancel()
            await asyncio.gather(*tunnels, return_exceptions=True)
