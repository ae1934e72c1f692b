"""Who is measured. The order is that of the first round, so the peer that is likely to be fastest comes first."""

from typing import Literal, NamedTuple

from bench.environments import OURS, pinned


class Runtime(NamedTuple):
    kind: Literal["ours", "floor", "peer"]
    title: str
    environment: str
    module: str
    variant: str = ""
    packages: tuple[str, ...] = ()  # Those whose versions fill the title.

    @property
    def label(self) -> str:
        return self.title.format(*(pinned(self.environment, package) for package in self.packages))


def peer(title: str, environment: str, module: str, *packages: str, variant: str = "") -> Runtime:
    return Runtime("peer", title, environment, module, variant, packages)


RUNTIMES = {
    "tierline": Runtime("ours", "Tierline", OURS, "tierline"),
    "floor": Runtime("floor", "Bare loop", OURS, "floor"),
    "floor-journal": Runtime("floor", "Bare loop, journalled", OURS, "floor", "NORMAL"),
    "floor-synced": Runtime("floor", "Bare loop, journalled and synced", OURS, "floor", "FULL"),
    "agno": peer("Agno {}", "agno", "agno", "agno"),
    "langchain": peer("LangChain {}", "langchain", "langchain", "langchain"),
    "strands": peer("Strands {}", "strands", "strands", "strands-agents"),
    "openai-agents": peer("OpenAI Agents {}", "openai-agents", "openai_agents", "openai-agents"),
    "pydantic-ai": peer("Pydantic AI {}", "pydantic-ai", "pydantic_ai", "pydantic-ai-slim"),
    "smolagents": peer("smolagents {}", "smolagents", "smolagents", "smolagents"),
    # These differ from the above only in how they persist.
    "langchain-delta": peer("LangChain {}, delta channel", "langchain", "langchain", "langchain", variant="delta"),
    "pydantic-ai-steps": peer(
        "Pydantic AI {}, step persistence", "pydantic-ai-durable", "pydantic_ai", "pydantic-ai-slim"
    ),
    "pydantic-ai-dbos": peer(
        "Pydantic AI {} on DBOS {}", "pydantic-ai-durable", "pydantic_ai_dbos", "pydantic-ai-slim", "dbos"
    ),
}
FLOORS = ("floor", "floor-journal", "floor-synced")
TIMED = ("tierline", *FLOORS, "agno", "langchain", "strands", "openai-agents", "pydantic-ai", "smolagents")
PERSISTING = ("tierline", "agno", "langchain", "strands", "openai-agents", "pydantic-ai-steps")
