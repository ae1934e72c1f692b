"""A FlowGram task's report, as the editor draws it. It is a fold of the journal, the same in any process."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any

from tierline.channels.common.format import format_signals
from tierline.channels.flowgram.tasks import read_goal
from tierline.core import events as e
from tierline.core.event_path import EventPath
from tierline.core.results import Result
from tierline.orchestration.workflows.flowgram.executor import INPUTS_STEP_KEY, LOOP_END_SUFFIX

Json = dict[str, Any]
_FINAL_STATUSES = {"completed": "succeeded", "cancelled": "canceled", "failed": "failed", "limit": "failed"}
_MESSAGE_LEVELS = ("log", "info", "debug", "error", "warning")
_NON_DATA_KEYS = ("title", "inputs", "inputsValues", "outputs")  # What the editor does not expect in a snapshot's data.


@dataclass
class _FlowGramNodeRun:
    node: str
    began: datetime
    ended: datetime | None = None
    record: Json = field(default_factory=dict)


class _FlowGramReportFold:
    def __init__(self, events: Iterable[e.Event]) -> None:
        self.goal = ""
        self.turn = ""
        self.began = datetime.now(UTC)
        self.updated = self.began
        self.node_runs: dict[str, _FlowGramNodeRun] = {}  # By path.
        for event in events:
            self._apply(event)
            self.updated = event.at

    def node_run_around(self, path: str) -> _FlowGramNodeRun | None:
        places = (path, *EventPath(path).ancestors())
        return next((self.node_runs[place] for place in places if place in self.node_runs), None)

    def _apply(self, event: e.Event) -> None:
        path = EventPath(event.path)
        loop_end = f".{LOOP_END_SUFFIX}"  # A loop's last step has the loop's key, and then this.
        match event:
            case e.InputReceived(nudge=False) if path.is_root:
                self.goal = event.text
                self.began = event.at
            case e.StrategyStarted() if path.is_root_turn:
                self.turn = event.path
                self.node_runs = {}
            case e.NodeStarted() if path.parent == self.turn and not path.key.endswith(loop_end):
                self.node_runs[event.path] = _FlowGramNodeRun(event.name, event.at)
            case e.ValueRecorded(name=None, value=dict()) if run := self.node_runs.get(path.removesuffix(loop_end)):
                run.record |= event.value
                run.ended = None if event.value.get("open") else event.at
            case e.ValueRecorded(failed=False) if path.key == INPUTS_STEP_KEY and path.parent in self.node_runs:
                self.node_runs[path.parent].record["inputs"] = event.value


def task_outputs(result: Result) -> Json:
    return result.output if isinstance(result.output, dict) else {}


def build_report(result: Result, events: Iterable[e.Event]) -> Json:
    fold = _FlowGramReportFold(events)
    status = _FINAL_STATUSES.get(result.status, "processing")
    goal = read_goal(fold.goal)
    ended = None if status == "processing" else fold.updated
    data = dict(_node_data(goal.schema.get("nodes") if goal else None))
    by_node = dict[str, dict[str, _FlowGramNodeRun]]()
    for path, run in fold.node_runs.items():
        by_node.setdefault(run.node, {})[path] = run
    reports = {}
    for id, node_runs in by_node.items():
        *_, last = node_runs.values()
        # The node's data is given once, as a loop could otherwise multiply a long script.
        snapshots = [_node_snapshot(path, run, data.pop(id, {})) for path, run in node_runs.items()]
        node_status = _status_fields(_node_status(last, status), last.began, last.ended or ended)
        reports[id] = {"id": id, **node_status, "snapshots": snapshots}
    return {
        "id": result.session,
        "inputs": goal.inputs if goal else {},
        "outputs": task_outputs(result),
        "workflowStatus": _status_fields(status, fold.began, ended),
        "reports": reports,
        "messages": _report_messages(result, fold),
    }


def _node_status(run: _FlowGramNodeRun, task_status: str) -> str:
    if "error" in run.record:
        return "failed"
    if "outputs" in run.record:
        return "succeeded"
    return "canceled" if run.ended else task_status


def _node_data(nodes: Any) -> Iterator[tuple[str, Json]]:
    """A goal that came as a plain message may hold anything."""
    for node in nodes if isinstance(nodes, list) else ():
        if isinstance(node, dict):
            if isinstance(data := node.get("data"), dict):
                yield str(node.get("id")), {name: part for name, part in data.items() if name not in _NON_DATA_KEYS}
            yield from _node_data(node.get("blocks"))


def _node_snapshot(path: str, run: _FlowGramNodeRun, data: Json) -> Json:
    fields: Json = {name: run.record[name] for name in ("inputs", "outputs", "branch", "error") if name in run.record}
    return {"id": path, "nodeID": run.node, "data": data, "inputs": {}, **fields}


def _status_fields(status: str, began: datetime, ended: datetime | None) -> Json:
    start = _epoch_milliseconds(began)
    end = _epoch_milliseconds(ended or datetime.now(UTC))
    times = {"startTime": start, **({"endTime": end} if ended else {}), "timeCost": end - start}
    return {"status": status, "terminated": status != "processing", **times}


def _report_messages(result: Result, fold: _FlowGramReportFold) -> dict[str, list[Json]]:
    messages: dict[str, list[Json]] = {level: [] for level in _MESSAGE_LEVELS}

    def add(level: str, text: str, path: str) -> None:
        run = fold.node_run_around(path)
        at = _epoch_milliseconds((run and run.ended) or fold.updated)
        message = {"id": f"{level}-{len(messages[level])}", "type": level, "message": text, "timestamp": at}
        messages[level].append(message | ({"nodeID": run.node} if run else {}))

    for path, run in fold.node_runs.items():
        if "error" in run.record:
            add("error", run.record["error"], path)
    if result.error and result.status != "cancelled" and not messages["error"]:
        add("error", result.error, "")
    for question in result.questions:
        add("warning", f"{question.tool} waits for the answer to {question.id}. {question.prompt}", question.path)
    if result.waiting_for:
        add("warning", f"The task waits for {format_signals(result.waiting_for)}.", "")
    return messages


def _epoch_milliseconds(moment: datetime) -> int:
    return int(moment.timestamp() * 1000)
