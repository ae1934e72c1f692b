"""A session's tokens, cost and context size: a fold of its events, the same live as when it is opened again."""

from tierline.core import events as e
from tierline.core.messages import Usage


class SessionUsageMeter:
    def __init__(self) -> None:
        self.usage = Usage()
        self.steps = 0
        self.context: int | None = 0  # Tokens in the conversation. After a compaction, unknown until the next reply.
        self.workflow = False  # Whether one has the turn. Each step is then a conversation, and the latest counts.

    def count(self, event: e.Event) -> None:
        match event:
            case e.StrategyStarted() | e.ModelStarted() if event.path.count("/") == 1:
                self.workflow = isinstance(event, e.StrategyStarted)
            case e.ModelFinished(reply=reply):
                self.usage += reply.usage
                self.steps += 1
                if event.error is None and (self.workflow or event.path.count("/") == 1):
                    self.context = reply.usage.input_tokens + reply.usage.output_tokens
            case e.ContextCompacted() if "/" not in event.path:
                self.context = None

    def fullness(self, window: int | None) -> str:
        if self.context is None:
            return "context compacted"
        return (
            f"{self.context / window:.0%} of context" if window else f"{format_rounded_tokens(self.context)} in context"
        )

    @property
    def cost(self) -> str:
        usd = self.usage.usd
        if usd is None:
            return f"{format_rounded_tokens(self.usage.input_tokens + self.usage.output_tokens)} tokens"
        return f"${usd:.2f}" if usd >= 0.1 or not usd else f"${usd:.3f}"


def format_rounded_tokens(tokens: int) -> str:
    return str(tokens) if tokens < 1000 else f"{tokens / 1000:.1f}k" if tokens < 999_950 else f"{tokens / 1e6:.1f}M"
