"""The five wire protocols. Each writes a request and reads the response; everything else is shared."""

from tierline.foundation.models.protocols.anthropic import AnthropicMessagesAdapter
from tierline.foundation.models.protocols.base import ProtocolAdapter
from tierline.foundation.models.protocols.bedrock_converse import BedrockConverseAdapter
from tierline.foundation.models.protocols.gemini import GeminiAdapter
from tierline.foundation.models.protocols.openai_chat import OpenAIChatAdapter
from tierline.foundation.models.protocols.openai_responses import OpenAIResponsesAdapter

PROTOCOL_ADAPTERS: dict[str, type[ProtocolAdapter]] = {
    "chat": OpenAIChatAdapter,
    "responses": OpenAIResponsesAdapter,
    "anthropic": AnthropicMessagesAdapter,
    "gemini": GeminiAdapter,
    "converse": BedrockConverseAdapter,
}
