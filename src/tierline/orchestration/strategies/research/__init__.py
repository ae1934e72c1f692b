"""Deep research: split a question, look into its parts, fill the gaps, and write a report that code has checked."""

from tierline.orchestration.strategies.research.workflow import Research

__all__ = ["Research"]
