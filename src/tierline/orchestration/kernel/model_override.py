"""A model that takes the place of an agent's, and so of the same one wherever else its team has it.

Otherwise a subagent would go on with the shared key in a tenant's run, or with a paid model in a test.
"""

from typing import NamedTuple

from tierline.core.context import AgentSpec
from tierline.core.messages import ModelBackend
from tierline.foundation.models.model import Model


class ModelOverride(NamedTuple):
    original: ModelBackend
    model: ModelBackend

    @classmethod
    def of_run(cls, agent: AgentSpec, model: ModelBackend | None) -> "ModelOverride | None":
        return cls(agent.model, model) if model else None

    @classmethod
    def of_copy(cls, agent: AgentSpec) -> "ModelOverride | None":
        return cls(agent.replaced_model, agent.model) if agent.replaced_model else None

    def applies_to(self, model: ModelBackend) -> bool:
        """Each agent that is given a spec makes a `Model` of its own. One on another server is another model."""
        if isinstance(model, Model) and isinstance(self.original, Model):
            return (model.name, model.base_url) == (self.original.name, self.original.base_url)
        return model is self.original
