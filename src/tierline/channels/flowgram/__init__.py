"""FlowGram's tasks on a hub. The routes are in `channels.http.flowgram`."""

from tierline.channels.flowgram.tasks import add_flowgram

__all__ = ["add_flowgram"]
