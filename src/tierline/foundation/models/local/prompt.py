"""History is written as the model wrote it, so each prompt extends the last and only the new part is read."""

import json

from tierline.core.messages import Message, Reply, Request, ToolMessage, UserMessage
from tierline.foundation.models.local.answers import CLOSE, INTENT, OPEN, answer_head, answer_name, as_json, call_head
from tierline.foundation.models.local.markers import TAGS, Markers
from tierline.foundation.models.local.signatures import signature

_OVERRIDE = "/system_override"
_SWITCHES = (_OVERRIDE, "/think", "/no_think")  # SmolLM3's template obeys these in a system message.

# Without the example, the model names its tool twice in a thought, and goes on calling when the work is done.
GUIDE = """\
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


class Prompter:
    """Turns requests into plain turns for one model's template. Few templates render calls, and none alike."""

    def __init__(self, template: str, markers: tuple[str, ...]) -> None:
        self.markers = Markers([*markers, *TAGS])
        self._switches = Markers(_SWITCHES) if _OVERRIDE in template else None

    def turns(self, request: Request) -> list[dict[str, str]]:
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
        system = self._system(request)
        return [{"role": "system", "content": system}, *turns] if system else turns

    def _system(self, request: Request) -> str:
        parts = [self.markers.defuse(request.instructions)] if request.instructions else []
        if request.tools:
            tools = self.markers.defuse("\n".join(map(signature, request.tools)))
            parts.append(GUIDE.format(tools=tools, answer=answer_name(request.tools)))
        system = "\n\n".join(parts)
        if self._switches:
            # The template's own header holds the date, which would spoil the cached prefix at midnight,
            # and it leaves the turn unclosed.
            return self._switches.defuse(system or "You are a helpful assistant.") + _OVERRIDE
        return system

    def _content(self, message: Message, request: Request) -> str:
        defuse = self.markers.defuse
        match message:
            case UserMessage():
                return defuse(message.text)
            case ToolMessage():
                return f"<tool_response>\n{defuse(message.text)}\n</tool_response>"
            case Reply():
                calls = [f"{call_head(call.name)}{as_json(call.arguments)}}}" for call in message.tool_calls]
                # Another provider's reasoning may run to pages, and is not in the form that this model must write.
                ours = request.tools and INTENT in message.reasoning and "\n" not in message.reasoning
                thought = f"{defuse(message.reasoning)}\n" if ours else ""
                if request.tools and not calls:
                    typed = request.output is not None and _is_json(message.text)
                    answer = message.text if typed else as_json(message.text)
                    return f"{thought}{OPEN}{defuse(answer_head(answer_name(request.tools)) + answer)}}}}}{CLOSE}"
                said = [defuse(message.text)] if message.text else []
                return thought + "\n".join([*said, *(f"{OPEN}{defuse(call)}{CLOSE}" for call in calls)])


def _is_json(text: str) -> bool:
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return False
    return True
