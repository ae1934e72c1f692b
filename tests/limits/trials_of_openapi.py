"""Trials of the limits of OpenAPI documents and responses."""

import json

from tests.limits.trial import http_server, padded, trial, use, write
from tests.support.openapi_services import body, document
from tierline import OpenAPI


async def offered(spec):
    with http_server(lambda path, sent: (200, {}, ["Fine."])) as url:
        return await use(OpenAPI(spec, base_url=url), "op")


def with_body(schema, **schemas):
    """The second operation keeps the document usable when the first is left out."""
    spec = document("POST /items", requestBody=body(schema, required=False), top={"components": {"schemas": schemas}})
    spec["paths"]["/other"] = {"get": {"operationId": "other"}}
    return spec


def references_in_a_row(count):
    bodies = {f"b{at}": {"$ref": f"#/components/requestBodies/b{at + 1}"} for at in range(1, count)}
    bodies[f"b{count}"] = body({"type": "object"}, required=False)
    spec = with_body({})
    spec["components"]["requestBodies"] = bodies
    spec["paths"]["/items"]["post"]["requestBody"] = {"$ref": "#/components/requestBodies/b1"}
    return offered(spec)


def large_schema(size):
    return offered(with_body({"type": "object", "properties": {"kind": {"enum": ["x" * size]}}}))


async def response(size):
    with http_server(lambda path, sent: (200, {"Content-Type": "text/plain"}, padded("Fine.", size))) as url:
        return await use(OpenAPI(document(), base_url=url), "op")


trial(
    "openapi document",
    "OpenAPI: A document",
    0,
    "larger than",
    lambda n: offered(write("api.json", json.dumps(document()), n)),
)
trial("openapi references", "OpenAPI: References", 0, "no tool named", references_in_a_row)
trial("openapi schema", "OpenAPI: One tool's", 0, "no tool named", large_schema, slack=500)
trial("openapi response", "OpenAPI: A response", 0, "error: ", response)
