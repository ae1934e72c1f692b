import json

import pytest

from tests.support.flowgram.documents import (
    code,
    condition,
    document,
    end,
    http,
    llm,
    loop,
    node,
    ref,
    start,
    text,
    variable,
)
from tierline import FlowGram, TierlineError

S, E = start(name="string", items=["string"]), end()
TEST = condition("if", yes=("start.name", "eq", "a"))
PLAIN = document([S, end(name=ref("start.name"))])


def between(one, **more):
    return document([S, one, E], **more)


def nested(depth):
    return loop(f"l{depth}", "start.items", [nested(depth - 1)] if depth else [])


@pytest.mark.parametrize(
    ("drawn", "problem"),
    [
        ([], 'The document must be an object with "nodes"'),
        (document([E]), "The document: It needs one start node, and has none."),
        (document([start(a=["String"]), E]), "Node start (start): Its outputs have the type 'String'."),
        (document([S, S, E]), "Two nodes have the id start."),
        (document([S, {"id": "x"}, E]), "Node x is not as the editor writes it: Object missing required field `type`"),
        (between(node("a.b", "llm")), "Node 'a.b' needs another id"),
        (document([S, E], "start end", "start gone"), "Node start (start): An edge joins it to 'gone', which is no"),
        (document([S, llm("a", "?"), E], "start a", "start end"), "Node a (llm): No edge leaves it."),
        (document([S, llm("a", "?"), E], "start end", "a end"), "Node a (llm): No run can reach it, and end waits"),
        (document([S, E, end("b")]), "Node end (end): No edge may leave it."),
        (document([S, TEST, llm("a", "?"), E], "start a if:yes a", "if:else end"), "): It is on a cycle"),
        (between(node("x", "email")), "Node x (email): No node of this type can run outside a loop."),
        (document([S, node("x", "break")]), "Node x (break): No node of this type can run outside a loop."),
        (document([S, TEST, E], "start if:no end"), "Node if (condition): An edge leaves it by 'no'"),
        (between(condition("if", a=("start.name", "like", "a"))), "Node if (condition): Its condition a has the oper"),
        (between(condition("if", a=("start.name", "eq"))), "Its condition a has nothing on the right."),
        (between(llm("a", " ")), "Node a (llm): Its prompt is empty."),
        (between(llm("a", "{{start.nome}}")), "Node a (llm): It refers to start.nome, but start has no output 'nome'"),
        (between(llm("a", "{{end.x}}")), "It refers to end.x, but end does not come before it."),
        (between(llm("a", "{{name}}")), "It refers to name, but name is no node."),
        (between(llm("a", "{{global.x}}")), "global has no output 'x'"),
        (between(llm("a", "?", apiKey=ref("start.name"))), "Node a (llm): Its apiKey and apiHost must be constants"),
        (between(llm("a", "?", n={"type": "expression", "as": "string"})), "Its inputsValues.n must have the type"),
        (between(http("h", "GET", "")), "Node h (http): Its url is empty."),
        (between(http("h", "GET", "file:///notes")), "Node h (http): That is not a web address."),
        (between(http("h", "GET", "http://127.0.0.1:1/{{start.name}}")), "Node h (http): The host 127.0.0.1:1 is not"),
        (between(http("h", "TRACE", "{{start.name}}")), "Node h (http): Its method is 'TRACE'."),
        (between(http("h", "GET", "{{start.name}}", retries=99)), "Its timeout is not as the editor writes it"),
        (between(http("h", "POST", "{{start.name}}", {"bodyType": "JSON"})), "Its JSON body is empty."),
        (between(node("c", "code", script={"language": "python"})), "Node c (code): Its script is in 'python'."),
        (between(node("t", "tool")), "Node t (tool): It has no tool."),
        (between(variable("v", {"gone.x": 1})), "Node v (variable): It refers to gone.x"),
        (between(node("l", "loop", loopFor=ref("start.items"))), "Node l (loop): It needs one block-start node"),
        (between(loop("l", "start.items", [], all="gone.x")), "Node l (loop): It refers to gone.x"),
        (between(nested(8)), "Node l0 (loop): Loops may be nested 8 deep at most."),
        (document([S, loop("l", "start.items", [code("c", "1")]), end(x=ref("c.result"))]), "c does not come before"),
        (document([S, *(llm(f"n{n}", "?") for n in range(999)), E]), "may have 1,000 nodes"),
    ],
    ids=lambda given: given if isinstance(given, str) else "",
)
def test_a_document_that_cannot_run_is_refused_with_the_node_and_the_cause(drawn, problem):
    with pytest.raises(TierlineError) as refusal:
        FlowGram(drawn)
    assert problem in str(refusal.value)


def test_all_the_nodes_that_are_wrong_are_named_at_once_up_to_twenty():
    with pytest.raises(TierlineError) as refusal:
        FlowGram(document([S, *(llm(f"n{n}", "") for n in range(22)), E]))
    named = [f"Node n{n} (llm): Its prompt is empty. Fill that in." for n in range(20)]
    assert str(refusal.value).splitlines() == [*named, "And 2 more."]


async def test_comments_groups_and_loose_nodes_are_ignored_and_a_groups_members_are_not(run):
    group = node("g", "group") | {"blocks": [llm("a", "hi")], "edges": [{"sourceNodeID": "a", "targetNodeID": "end"}]}
    others = [node("c", "comment", note="Why?"), node("h", "group", blockIDs=["start"]), llm("unfinished", "")]
    _, result = await run(document([S, group, *others, end(said=text("{{a.result}}"))], "start a"))
    assert result.output == {"said": "HI"}


@pytest.mark.parametrize(
    "saved",
    [
        b"\xef\xbb\xbf" + json.dumps(PLAIN, indent=2).replace("\n", "\r\n").encode(),
        b"// Exported.\n" + json.dumps(PLAIN)[:-1].encode() + b",}\n\n",
    ],
    ids=["windows", "edited"],
)
async def test_a_file_as_people_save_it_runs_the_same(run, tmp_path, saved):
    (path := tmp_path / "flow.json").write_bytes(saved)
    assert (await run(path, {"name": "a"}))[1].output == {"name": "a"}


@pytest.mark.parametrize(
    ("saved", "problem"),
    [(b'{"nodes": [', "is not JSON"), (b"[" * 100_000, "is not JSON"), (b" " * (5 << 20), "larger than 4,096 KiB")],
    ids=["cut", "deep", "large"],
)
def test_a_file_that_is_no_document_is_refused_by_its_name(tmp_path, saved, problem):
    (path := tmp_path / "flow.json").write_bytes(saved)
    with pytest.raises(TierlineError, match=f"flow.json.*{problem}"):
        FlowGram(path)


@pytest.mark.parametrize("hosts", ["example.com", ["https://example.com"], ["*.example.com"], ["a:99999"]])
def test_a_host_that_would_match_nothing_is_refused(hosts):
    with pytest.raises(TierlineError, match=r"must be a list|is not a host"):
        FlowGram(PLAIN, hosts=hosts)
