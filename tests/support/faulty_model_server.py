"""A Chat Completions server with a model that can do what the doctor asks, but for the faults that a test gives it."""

import json
import re

from tests.support.wire import DONE, Wire, delta, event, fragment, refuses

PARCEL = json.dumps({"tint": "teal", "fragile": True})


class FaultyModelServer(Wire):
    """A token is a word or a full stop. `window` is how many of them fit."""

    def __init__(self):
        super().__init__()
        self.faults, self.window, self.key = set(), 10**6, None

    async def _handle(self, request):
        self.responses.append(self._refusal(request, body := await request.json()))
        if self.responses[-1] is None:
            self.responses[-1] = self._response(body)
        return await super()._handle(request)

    def _refusal(self, request, body):
        if request.path != "/v1/chat/completions":
            return refuses(404, "Not Found")
        has, size = self.faults.__contains__, len(_tokens(body))
        if self.key and request.headers.get("authorization") != f"Bearer {self.key}":
            return refuses(401, "Invalid API Key")
        if ("tools" in body and has("hangs on tools")) or (size > 1000 and has("reads slowly")):
            return [None]
        if "tools" in body and has("no jinja"):
            return refuses(500, "tools param requires --jinja flag")
        if "tools" in body and has("no tools"):
            return refuses(400, "m does not support tools")
        if "tools" in body and has("busy"):
            return refuses(429, "Too many requests")
        if has("one call in history") and any(message.get("tool_calls", [])[1:] for message in body["messages"]):
            return refuses(400, "This model only supports single tool-calls at once!")
        if "response_format" in body and has("refuses schema"):
            return refuses(400, "response_format is not supported")
        if size > self.window and not self.faults & {"cuts start", "cuts middle"}:
            return refuses(400, f"request ({size} tokens) exceeds the available context size ({self.window} tokens)")
        return None

    def _response(self, body):
        has, sent = self.faults.__contains__, _tokens(body)
        read, half = sent[-self.window :], self.window // 2
        if has("cuts middle") and len(sent) > self.window:
            read = sent[:half] + sent[-half:]
        text, lockers = self._answer(body, " ".join(read))
        calls = [("lookup" if has("invents") else "locker_code", {"locker": int(locker)}) for locker in lockers]
        if has("calls as text"):
            text += "".join(f"<tool_call>{json.dumps({'name': n, 'arguments': a})}</tool_call>" for n, a in calls)
            calls = []
        if has("thinks in text"):
            text = f"<think>Easy.</think>{text}"
        pieces = [text] if has("one piece") else re.findall(r"\S+\s*", text)
        events = [delta(content=piece) for piece in pieces]
        encode = dict if has("arguments as objects") else json.dumps
        events += [fragment(encode(a), name, index=at, id=f"c{at}") for at, (name, a) in enumerate(calls)]
        events.append(delta("tool_calls" if calls else "stop"))
        if has("thinks for ever"):
            events = [delta("length", reasoning_content="Hmm.")]
        usage = {"prompt_tokens": len(sent if has("counts first") else read), "completion_tokens": 5}
        return [*events, *([] if has("no usage") else [event(choices=[], usage=usage)]), DONE]

    def _answer(self, body, read):
        """The text, and the lockers to look up."""
        has = self.faults.__contains__
        if has("mute"):
            return "", []
        if results := [message["content"] for message in body["messages"] if message["role"] == "tool"]:
            return "I cannot \x1b[2Jtell." if has("drops results") else " ".join(results), []
        if "tools" in body:
            lockers = re.findall(r"\d+", read)
            return ("It is 1234.", []) if has("ignores tools") else ("", lockers[:1] if has("one call") else lockers)
        if "parcel" in read:
            applied = "response_format" in body and not has("ignores schema")
            obeys = "tint" in read and not has("no JSON") and (not has("careless") or "Answer again" in read)
            return PARCEL if applied or obeys else "A brown box.", []
        if "locker code" in read:
            code = re.search(r"\d{6}", read)
            return code[0] if code and not has("forgetful") else "I do not know.", []
        return ", ".join(map(str, range(1, 31))) if "Count" in read else "ready", []


def _tokens(body):
    return re.findall(r"[^\s.]+|\.", " ".join(message["content"] or "" for message in body["messages"]))
