"""What an agent that is handed a conversation takes over from the one that began it."""

from dataclasses import replace

from tierline.core.context import AgentSpec, Context
from tierline.core.errors import AgentStoppedError
from tierline.core.plugin import overrides
from tierline.orchestration.kernel.scope import RunScope


def holder_scope(first: RunScope, agent: str | None) -> RunScope:
    """The scope of a conversation while that agent holds it. The first one's policy, plugins and output still bind."""
    spec = first.spec.team.get(agent, first.spec) if agent else first.spec
    if spec is first.spec:
        return first
    inherits = first.state.conversation(first.path).agent_inherits
    return first.for_agent(_successor_spec(first.spec, spec, first.new_context(), inherits=inherits))


def _successor_spec(first: AgentSpec, successor: AgentSpec, ctx: Context, *, inherits: bool) -> AgentSpec:
    """The run's answer keeps the first agent's type. The successor may narrow it to some members of a union."""
    if any(overrides(plugin, "around_run") and plugin not in first.plugins for plugin in successor.plugins):
        raise AgentStoppedError(
            f"{successor.name} has an around_run plugin. Give that to {first.name}, which hands over, or give "
            f"{successor.name} a validator."
        )
    output = first.output
    if successor.output and output and output.includes(successor.output):
        output = successor.output if inherits or successor.validators else output
    elif successor.output:
        advice = f"Add its type to the output of {first.name}, as in output=A | B."
        if successor.validators:
            raise AgentStoppedError(f"The validators of {successor.name} expect an answer of another type. {advice}")
        ctx.warn(f"{successor.name} answers in the type of {first.name}, which began the run, not its own. {advice}")
    return replace(
        successor,
        output=output,
        validators=(*successor.validators, *first.validators),
        retries=first.retries if successor.retries is None else successor.retries,
        inherited_plugins=tuple(plugin for plugin in first.plugins if inherits and plugin not in successor.plugins),
    )
