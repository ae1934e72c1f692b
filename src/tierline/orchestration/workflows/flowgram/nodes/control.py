"""The start, condition, variable and loop nodes. What each decides follows from its inputs."""

from typing import Any

from tierline.core.errors import UsageError
from tierline.core.limits import MAX_NESTING
from tierline.orchestration.workflows.flowgram.conditions import (
    ELSE_PORT,
    OPERATORS,
    UNARY_OPERATORS,
    evaluate_condition,
)
from tierline.orchestration.workflows.flowgram.nodes.base import FlowGramNode, FlowGramNodeData, convert_or_raise
from tierline.orchestration.workflows.flowgram.schemas import SCHEMA_TYPES, FlowGramSchema, Json
from tierline.orchestration.workflows.flowgram.values import NULL_CONSTANT, FlowGramReference, FlowGramValue, read_value


class FlowGramStartNode(FlowGramNode):
    def __init__(self, data: FlowGramNodeData) -> None:
        super().__init__(data)
        if (unknown := next(self.outputs.unknown_types(), None)) is not None:
            raise UsageError(f"Its outputs have the type {unknown!r:.40}. Choose from: {', '.join(SCHEMA_TYPES)}.")


class FlowGramConditionNode(FlowGramNode):
    def __init__(self, data: FlowGramNodeData) -> None:
        super().__init__(data)
        self.operators: dict[str, str] = {}  # By port, in the order in which they are tried.
        self.values = {}
        for row in data.get("conditions", list[Json]):
            port = convert_or_raise(row.get("key"), str, "The key of a condition")
            where = f"condition {port:.60}"
            test = convert_or_raise(row.get("value") or {}, Json, f"Its {where}")
            if port == ELSE_PORT or port in self.operators:
                raise UsageError(f"The key of its {where} is taken. Give each its own.")
            if (operator := test.get("operator")) not in OPERATORS:
                raise UsageError(f"Its {where} has the operator {operator!r:.40}. Choose from: {', '.join(OPERATORS)}.")
            self.operators[port] = operator
            self.values[port] = _read_operands(test, where)

    def decide(self, inputs: Json) -> Json:
        for port, operator in self.operators.items():
            if evaluate_condition(inputs[port].get("left"), operator, inputs[port].get("right")):
                return {"outputs": {}, "branch": port}
        return {"outputs": {}, "branch": ELSE_PORT}


def _read_operands(test: Json, where: str) -> dict[str, FlowGramValue]:
    sides = {"left": read_value(test.get("left"), where)}
    if test["operator"] not in UNARY_OPERATORS:
        wanted = FlowGramSchema("array" if test["operator"] in ("in", "nin") else None)
        sides["right"] = read_value(test.get("right"), where, wanted)
    if missing := [side for side, value in sides.items() if value == NULL_CONSTANT]:
        raise UsageError(f"Its {where} has nothing on the {missing[0]}. Fill that in.")
    return sides


class FlowGramVariableNode(FlowGramNode):
    """Each row declares an output of its own, or assigns to one that is there. All read what was there before."""

    def __init__(self, data: FlowGramNodeData) -> None:
        super().__init__(data)
        self.declared: set[str] = set()
        self.targets: dict[str, FlowGramReference] = {}
        self.values = {}
        for number, row in enumerate(data.get("assign", list[Json]), 1):
            where = f"row {number}"
            left = row.get("left")
            if row.get("operator") == "declare" and isinstance(left, str) and left:
                name = left
                self.declared.add(name)
            elif row.get("operator") == "assign" and isinstance(target := read_value(left, where), FlowGramReference):
                if len(target.path) > MAX_NESTING:
                    raise UsageError(f"Its {where} assigns more than {MAX_NESTING} levels deep, which is the limit.")
                name = ".".join(target.path)
                self.targets[name] = target
            else:
                raise UsageError(f'Its {where} must "declare" a name, or "assign" to a reference.')
            self.values[name] = read_value(row.get("right"), where)

    def has_output(self, output: str) -> bool:
        return output in self.declared

    def decide(self, inputs: Json) -> Json:
        assignments: list[Any] = [[target.path, inputs.get(name)] for name, target in self.targets.items()]
        return {"outputs": {name: inputs.get(name) for name in sorted(self.declared)}, "assignments": assignments}


class FlowGramLoopNode(FlowGramNode):
    """Its body is a block of the document."""

    def __init__(self, data: FlowGramNodeData) -> None:
        super().__init__(data)
        self.values = {"loopFor": read_value(data.raw("loopFor"), "loopFor", FlowGramSchema("array"))}
        self.loop_outputs = data.fields("loopOutputs", "inputs")  # Read after each complete iteration.
        self.require("loopFor")

    def has_output(self, output: str) -> bool:
        return output in self.loop_outputs
