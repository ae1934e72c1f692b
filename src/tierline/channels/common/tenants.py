"""The check of a channel whose settings name its tenant. It fails at the start, and not at each later run."""

from tierline.core.context import AgentSpec
from tierline.core.errors import UsageError


def check_serves_tenant(agent: AgentSpec, tenant: str | None) -> None:
    if not agent.serves(tenant):
        raise UsageError(f"{agent.tenant_refusal(tenant)} Name a tenant that it serves.")
