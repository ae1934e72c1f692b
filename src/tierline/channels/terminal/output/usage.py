"""Words a session's cost and the size of its context, in few enough characters for the status line."""

from tierline.core.messages import Usage


def format_context(tokens: int | None, window: int | None) -> str:
    if tokens is None:
        return "context compacted"
    return f"{tokens / window:.0%} of context" if window else f"{format_rounded_tokens(tokens)} in context"


def format_cost(usage: Usage) -> str:
    usd = usage.usd
    if usd is None:
        return f"{format_rounded_tokens(usage.input_tokens + usage.output_tokens)} tokens"
    return f"${usd:.3f}" if 0 < usd < 0.1 else f"${usd:.2f}"


def format_rounded_tokens(tokens: int) -> str:
    if tokens < 1000:
        return str(tokens)
    return f"{tokens / 1000:.1f}k" if tokens < 999_950 else f"{tokens / 1e6:.1f}M"
