"""Builds the embedded model's prompt, and escapes special tokens in it.

History is written as the model wrote it, so each prompt extends the last and only the new part is read. Nothing that
a user, a tool or a file says can open or close a turn, a call or a result.
"""

import json
import re
from collections.abc import Iterable

from msgspec.structs import replace

from tierline.core.messages import Message, Reply, Request, ToolMessage, UserMessage
from tierline.foundation.models.adaptation.attachments import fit_attachments
from tierline.foundation.models.adaptation.profiles import AttachmentLimits
from tierline.foundation.models.local.call_format import (
    CALL_CLOSE_TAG,
    CALL_OPEN_TAG,
    TOOL_CHOICE_PHRASE,
    answer_prefix,
    answer_tool_name,
    call_prefix,
    to_grammar_json,
)
from tierline.foundation.models.local.signatures import signature

ZERO_WIDTH_SPACE = "\u200b"  # Inside a marker, it hides that from the tokenizer, and the model still reads the word.
CONTROL_TAGS = ("<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>", "<think>", "</think>")


class SpecialTokenEscaper:
    def __init__(self, markers: Iterable[str]) -> None:
        parts = [(re.escape(marker[0]), re.escape(marker[1:])) for marker in markers if len(marker) > 1]
        # Only the first character is consumed, so markers that overlap are all found.
        self._unescaped = re.compile("|".join(f"{first}(?={rest})" for first, rest in parts))
        self._escaped = re.compile("|".join(f"{first}{ZERO_WIDTH_SPACE}(?={rest})" for first, rest in parts))

    def escape(self, text: str) -> str:
        return self._unescaped.sub(rf"\g<0>{ZERO_WIDTH_SPACE}", text)

    def unescape(self, text: str) -> str:
        """Undo `escape` in what the model copied, so that an edit matches its file."""
        return self._escaped.sub(lambda found: found[0][0], text)


_SYSTEM_OVERRIDE = "/system_override"
_TEMPLATE_SWITCHES = (_SYSTEM_OVERRIDE, "/think", "/no_think")  # SmolLM3's template obeys these in a system message.

# Without the example, the model names its tool twice in a thought, and goes on calling when the work is done.
TOOL_USE_PROMPT = """\
You have these tools, and no others:
{tools}
{answer}(answer): Reply to the user. Call it when all the work is done, or when no tool can do it.

In each turn, say your next step in one short sentence, then make one call:
<tool_call>
{{"name": <tool>, "arguments": <object>}}
</tool_call>

Never guess a value that a tool can give you. Use the results that you already have. \
Do nothing that the user did not ask for.

An example of the sentences, with other tools, for "Raise the heating in the study by 2 degrees":
First, I need to find the id of the study. I will use the find_room tool.
Now I have the id R4, but not its temperature. I will use the get_heating tool.
Now I can set R4 to 18 + 2 = 20. I will use the set_heating tool.
Now the heating is raised, so the request is done. I will use the {answer} tool."""


class LocalPromptBuilder:
    """Turns requests into plain turns for one model's template. Few templates render calls, and none alike."""

    def __init__(self, template: str, markers: tuple[str, ...]) -> None:
        self.escaper = SpecialTokenEscaper([*markers, *CONTROL_TAGS])
        self._switch_escaper = SpecialTokenEscaper(_TEMPLATE_SWITCHES) if _SYSTEM_OVERRIDE in template else None

    def build_messages(self, request: Request) -> list[dict[str, str]]:
        turns: list[dict[str, str]] = []
        for message in request.messages:
            role = "assistant" if isinstance(message, Reply) else "user"
            content = self._content(message, request)
            # Many templates insist that the roles alternate, and that the user begins.
            if turns and turns[-1]["role"] == role:
                turns[-1]["content"] += f"\n\n{content}"
                continue
            if not turns and role == "assistant":
                turns.append({"role": "user", "content": "..."})
            turns.append({"role": role, "content": content})
        system = self._system_prompt(request)
        return [{"role": "system", "content": system}, *turns] if system else turns

    def _system_prompt(self, request: Request) -> str:
        parts = [self.escaper.escape(request.instructions)] if request.instructions else []
        if request.tools:
            tools = self.escaper.escape("\n".join(map(signature, request.tools)))
            parts.append(TOOL_USE_PROMPT.format(tools=tools, answer=answer_tool_name(request.tools)))
        system = "\n\n".join(parts)
        if self._switch_escaper:
            # The template's own header holds the date, which would spoil the cached prefix at midnight,
            # and it leaves the turn unclosed.
            return self._switch_escaper.escape(system or "You are a helpful assistant.") + _SYSTEM_OVERRIDE
        return system

    def _content(self, message: Message, request: Request) -> str:
        escape = self.escaper.escape
        match message:
            case UserMessage():
                return escape(message.text)
            case ToolMessage():
                return f"<tool_response>\n{escape(message.text)}\n</tool_response>"
            case Reply():
                calls = [f"{call_prefix(call.name)}{to_grammar_json(call.arguments)}}}" for call in message.tool_calls]
                # Another provider's reasoning may run to pages, and is not in the form that this model must write.
                is_own_thought = TOOL_CHOICE_PHRASE in message.reasoning and "\n" not in message.reasoning
                thought = f"{escape(message.reasoning)}\n" if request.tools and is_own_thought else ""
                if request.tools and not calls:
                    typed = request.output is not None and _is_json(message.text)
                    answer = message.text if typed else to_grammar_json(message.text)
                    call = escape(answer_prefix(answer_tool_name(request.tools)) + answer)
                    return f"{thought}{CALL_OPEN_TAG}{call}}}}}{CALL_CLOSE_TAG}"
                lines = [escape(message.text)] if message.text else []
                lines += [f"{CALL_OPEN_TAG}{escape(call)}{CALL_CLOSE_TAG}" for call in calls]
                return thought + "\n".join(lines)


async def with_text_files(request: Request, window: int | None) -> Request:
    """The request with its text files in its messages' text. The model cannot be shown any other file."""
    messages = [
        replace(message, files=tuple(file for file in message.files if file.is_text)) if message.files else message
        for message in request.messages
    ]
    return request.replace(messages=(await fit_attachments(messages, AttachmentLimits(), (), window)).messages)


def _is_json(text: str) -> bool:
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return False
    return True
