"""The documents of the FlowGram editor, as workflows."""

from tierline.orchestration.workflows.flowgram.workflow import FlowGram

__all__ = ["FlowGram"]
