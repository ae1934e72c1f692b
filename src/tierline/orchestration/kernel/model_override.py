"""A model that takes the place of an agent's, and so of the same one wherever else its team has it.

Otherwise a subagent would go on with the shared key in a tenant's run, or with a paid model in a test.
"""

from typing import NamedTuple

from tierline.core.context import AgentSpec
from tierline.core.messages import ModelBackend
from tierline.foundation.models.model import Model


class ModelOverride(NamedTuple):
    originals: tuple[ModelBackend, ...]
    model: ModelBackend
    covers_handoffs: bool  # Whether it serves the root conversation whichever agent holds that.

    @classmethod
    def of(cls, agent: AgentSpec, run_model: ModelBackend | None) -> "ModelOverride | None":
        replaced = (agent.replaced_model,) if agent.replaced_model else ()
        if run_model:
            return cls((agent.model, *replaced), run_model, covers_handoffs=True)
        return cls(replaced, agent.model, covers_handoffs=False) if replaced else None

    def applies_to(self, model: ModelBackend) -> bool:
        return any(_is_same(model, original) for original in self.originals)


def _is_same(one: ModelBackend, other: ModelBackend) -> bool:
    """Each agent that is given a spec makes a `Model` of its own."""
    return one is other or (isinstance(one, Model) and isinstance(other, Model) and one.name == other.name)
