import asyncio
import os
import subprocess
import sys

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

pytestmark = pytest.mark.slow

SERVED, DESCRIBED = "a" * 40, "b" * 40
SCRIPT = "from tierline.foundation.huggingface import list_repository as listing; print(*listing('some/model'))"


@pytest.mark.parametrize(
    ("sizes", "printed"), [({"config.json": 2}, f"{SERVED} {{'config.json': 2}}\n"), ({}, "None {}\n")]
)
async def test_a_mirror_that_describes_a_commit_which_it_lacks_is_listed_at_the_one_it_serves(sizes, printed):
    async def described(_):
        return web.json_response({"id": "some/model", "sha": DESCRIBED})

    async def tree(_):
        files = [{"type": "file", "oid": "0", "path": path, "size": size} for path, size in sizes.items()]
        return web.json_response([{"type": "directory", "oid": "0", "path": "a"}, *files])

    async def file(_):
        return web.Response(text="{}", headers={"X-Repo-Commit": SERVED, "ETag": '"0"'})

    mirror = web.Application()
    mirror.router.add_get("/api/models/some/model", described)
    mirror.router.add_get("/api/models/some/model/tree/main", tree)
    mirror.router.add_get("/some/model/resolve/main/config.json", file)
    async with TestServer(mirror) as server:
        env = os.environ | {"HF_ENDPOINT": str(server.make_url("")), "HF_HUB_OFFLINE": "0"}
        said = await asyncio.to_thread(subprocess.check_output, [sys.executable, "-c", SCRIPT], env=env, text=True)

    assert said == printed
