"""The five wire protocols. Each writes a request and says what came back; the rest is shared."""

from tierline.foundation.models.protocols.anthropic import Messages
from tierline.foundation.models.protocols.chat import ChatCompletions
from tierline.foundation.models.protocols.converse import Converse
from tierline.foundation.models.protocols.dialect import Dialect
from tierline.foundation.models.protocols.gemini import Gemini
from tierline.foundation.models.protocols.responses import Responses

DIALECTS: dict[str, type[Dialect]] = {
    "chat": ChatCompletions,
    "responses": Responses,
    "anthropic": Messages,
    "gemini": Gemini,
    "converse": Converse,
}
