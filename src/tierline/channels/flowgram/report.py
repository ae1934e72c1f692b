"""A FlowGram task's report, as the editor draws it. It is a fold of the journal, the same in any process."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any

from tierline.channels.flowgram.tasks import read_goal
from tierline.core import events as e
from tierline.core.results import Result
from tierline.orchestration.workflows.flowgram.executor import INPUTS_STEP_KEY, LOOP_END_SUFFIX

Json = dict[str, Any]
_FINAL_STATUSES = {"completed": "succeeded", "cancelled": "canceled", "failed": "failed", "limit": "failed"}
_MESSAGE_LEVELS = ("log", "info", "debug", "error", "warning")
_NON_DATA_KEYS = ("title", "inputs", "inputsValues", "outputs")  # What the editor does not expect in a snapshot's data.


@dataclass
class _FlowGramNodeRun:
    """One run of a node."""

    node: str
    began: datetime
    ended: datetime | None = None
    record: Json = field(default_factory=dict)


class _FlowGramReportFold:
    def __init__(self, events: Iterable[e.Event]) -> None:
        self.goal = ""
        self.turn = ""
        self.began = self.last = datetime.now(UTC)
        self.visits: dict[str, _FlowGramNodeRun] = {}  # By path.
        for event in events:
            self._apply(event)
            self.last = event.at

    def _apply(self, event: e.Event) -> None:
        parent, _, key = event.path.rpartition("/")
        match event:
            case e.InputReceived() if not parent:
                self.goal = event.text
                self.began = event.at
            case e.StrategyStarted() if "/" not in parent:
                self.turn = event.path
                self.visits = {}
            case e.NodeStarted() if parent == self.turn and not key.endswith(f".{LOOP_END_SUFFIX}"):
                self.visits[event.path] = _FlowGramNodeRun(event.name, event.at)
            case e.ValueRecorded(name=None, value=dict()) if visit := self.visits.get(
                event.path.removesuffix(f".{LOOP_END_SUFFIX}")
            ):
                visit.record |= event.value
                visit.ended = None if event.value.get("open") else event.at
            case e.ValueRecorded(failed=False) if key == INPUTS_STEP_KEY and parent in self.visits:
                self.visits[parent].record["inputs"] = event.value


def task_outputs(result: Result) -> Json:
    return result.output if isinstance(result.output, dict) else {}


def build_report(result: Result, events: Iterable[e.Event]) -> Json:
    fold = _FlowGramReportFold(events)
    status = _FINAL_STATUSES.get(result.status, "processing")
    goal = read_goal(fold.goal)
    ended = None if status == "processing" else fold.last
    data = dict(_node_data(goal.schema.get("nodes") if goal else None))
    by_node = dict[str, dict[str, _FlowGramNodeRun]]()
    for path, visit in fold.visits.items():
        by_node.setdefault(visit.node, {})[path] = visit
    reports = {}
    for id, visits in by_node.items():
        *_, last = visits.values()
        if "error" in last.record or "outputs" in last.record:
            state = "failed" if "error" in last.record else "succeeded"
        else:
            state = "canceled" if last.ended or status == "canceled" else status
        # The node's data is given once, as a loop could otherwise multiply a long script.
        snapshots = [_node_snapshot(path, visit, data.pop(id, {})) for path, visit in visits.items()]
        reports[id] = {"id": id, **_status_fields(state, last.began, last.ended or ended), "snapshots": snapshots}
    return {
        "id": result.session,
        "inputs": goal.inputs if goal else {},
        "outputs": task_outputs(result),
        "workflowStatus": _status_fields(status, fold.began, ended),
        "reports": reports,
        "messages": _report_messages(result, fold),
    }


def _node_data(nodes: Any) -> Iterator[tuple[str, Json]]:
    """A goal that came as a plain message may hold anything."""
    for node in nodes if isinstance(nodes, list) else ():
        if isinstance(node, dict):
            if isinstance(data := node.get("data"), dict):
                yield str(node.get("id")), {name: part for name, part in data.items() if name not in _NON_DATA_KEYS}
            yield from _node_data(node.get("blocks"))


def _node_snapshot(path: str, visit: _FlowGramNodeRun, data: Json) -> Json:
    told: Json = {name: visit.record[name] for name in ("inputs", "outputs", "branch", "error") if name in visit.record}
    return {"id": path, "nodeID": visit.node, "data": data, "inputs": {}, **told}


def _status_fields(status: str, began: datetime, ended: datetime | None) -> Json:
    start = _epoch_milliseconds(began)
    end = _epoch_milliseconds(ended or datetime.now(UTC))
    times = {"startTime": start, **({"endTime": end} if ended else {}), "timeCost": end - start}
    return {"status": status, "terminated": status != "processing", **times}


def _report_messages(result: Result, fold: _FlowGramReportFold) -> dict[str, list[Json]]:
    messages: dict[str, list[Json]] = {level: [] for level in _MESSAGE_LEVELS}

    def say(level: str, text: str, path: str) -> None:
        visit = fold.visits.get("/".join(path.split("/")[:3]))
        at = _epoch_milliseconds((visit and visit.ended) or fold.last)
        message = {"id": f"{level}-{len(messages[level])}", "type": level, "message": text, "timestamp": at}
        messages[level].append(message | ({"nodeID": visit.node} if visit else {}))

    for path, visit in fold.visits.items():
        if "error" in visit.record:
            say("error", visit.record["error"], path)
    if result.error and result.status != "cancelled" and not messages["error"]:
        say("error", result.error, "")
    for question in result.questions:
        say("warning", f"{question.tool} waits for the answer to {question.id}. {question.prompt}", question.path)
    return messages


def _epoch_milliseconds(moment: datetime) -> int:
    return int(moment.timestamp() * 1000)
