"""Short ways to write what the editor exports."""

from itertools import pairwise

TYPES = {str: "string", int: "integer", float: "number", bool: "boolean", list: "array", dict: "object"}


def ref(path, type="string"):
    return {"type": "ref", "content": path.split("."), "as": type}


def text(content):
    return {"type": "template", "content": content, "as": "string"}


def value(given):
    made = isinstance(given, dict) and "as" in given
    return given if made else {"type": "constant", "content": given, "as": TYPES[type(given)]}


def shape(**types):
    def one(type):
        if isinstance(type, list):
            return {"type": "array", "items": one(type[0])}
        return {"type": type} if isinstance(type, str) else type

    return {"type": "object", "properties": {name: one(type) for name, type in types.items()}}


def given(values, group="inputs"):
    values = {name: value(it) for name, it in values.items()}
    return {f"{group}Values": values, group: shape(**{name: it["as"] for name, it in values.items()})}


def node(id, type, **data):
    return {"id": id, "type": type, "meta": {"position": {"x": 0, "y": 0}}, "data": data}


def start(**types):
    return node("start", "start", outputs=shape(**types))


def end(id="end", **values):
    return node(id, "end", **given(values))


def llm(id, prompt, **values):
    return node(id, "llm", **given({"prompt": text(prompt), **values}), outputs=shape(result="string"))


def script(id, source, outputs=None, **values):
    content = {"language": "javascript", "content": source}
    return node(id, "code", script=content, **given(values), outputs=shape(**outputs or {}))


def code(id, expression, type="string", **values):
    source = (
        f"async function main({{params}}) {{ const {{{', '.join(values)}}} = params; return {{result: {expression}}} }}"
    )
    return script(id, source, {"result": type}, **values)


def use(id, tool, **values):
    return node(id, "tool", tool=tool, **given(values))


def http(id, method, url, body=None, headers=None, params=None, timeout=10_000, retries=0):
    return node(
        id,
        "http",
        api={"method": method, "url": text(url)},
        body=body or {"bodyType": "none"},
        timeout={"timeout": timeout, "retryTimes": retries},
        outputs=shape(body="string", headers="object", statusCode="integer"),
        **given(headers or {}, "headers"),
        **given(params or {}, "params"),
    )


def condition(id, **tests):
    def test(left, operator, *right):
        return {"left": ref(left), "operator": operator} | ({"right": value(*right)} if right else {})

    return node(id, "condition", conditions=[{"key": port, "value": test(*it)} for port, it in tests.items()])


def variable(id, rows):
    def row(left, right):
        operator, left = ("assign", ref(left)) if "." in left else ("declare", left)
        return {"operator": operator, "left": left, "right": value(right)}

    return node(id, "variable", assign=[row(*it) for it in rows.items()])


def wires(nodes, ways):
    """Each way is ids with spaces between them, and `id:port` leaves by a port. By default the nodes are in a row."""
    edges = []
    for way in ways or [" ".join(one["id"] for one in nodes)]:
        for (source, _, port), (target, *_) in pairwise(stop.partition(":") for stop in way.split()):
            edges.append({"sourceNodeID": source, "targetNodeID": target} | ({"sourcePortID": port} if port else {}))
    return edges


def loop(id, over, nodes, *ways, **outputs):
    """Its body begins at `ID_in` and ends at `ID_out`."""
    blocks = [node(f"{id}_in", "block-start"), *nodes, node(f"{id}_out", "block-end")]
    collected = {name: ref(path) for name, path in outputs.items()}
    return node(id, "loop", loopFor=ref(over), loopOutputs=collected) | {"blocks": blocks, "edges": wires(blocks, ways)}


def document(nodes, *ways, **more):
    return {"nodes": nodes, "edges": wires(nodes, ways), **more}
