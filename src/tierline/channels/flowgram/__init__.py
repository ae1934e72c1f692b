"""FlowGram's task API on a hub. The routes are in `channels.http.routes.flowgram`."""

from tierline.channels.flowgram.tasks import add_flowgram

__all__ = ["add_flowgram"]
