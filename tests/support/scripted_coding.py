"""The folder's agent on a strict provider whose model does what each message lists."""

import json

from tierline.coding.project import CodingProject
from tierline.coding.session import CodingSession
from tierline.core.messages import UserMessage
from tierline.foundation.stores import archive, open_store
from tierline.testing import StrictProvider, call
from tierline.testing.replay.agent_factory import factory_from_project
from tierline.testing.replay.recording import SessionRecording
from tierline.testing.replay.runner import first_divergence


def _obey(messages):
    last = messages[-1]
    if not (isinstance(last, UserMessage) and last.text.startswith("[[")):
        return f"Done: {last.text}"
    calls, _ = json.JSONDecoder().raw_decode(last.text)
    return [call(name, **arguments) for name, arguments in calls]


def task(agent, *calls):
    """The call that has a subagent make these calls."""
    return "task", {"agent": agent, "task": json.dumps(calls)}


class ScriptedCoding:
    def __init__(self):
        self.server = StrictProvider(_obey)
        self.store = open_store(":memory:")
        self.warnings = []

    async def open(self, session=None, *, trusted=True, mode="full"):
        url = self.server.base_url
        project = CodingProject(lambda *_: trusted, "openai-chat:strict", url, mode=mode, warn=self.warnings.append)
        self.coding = await CodingSession.open(project, self.store, session)
        return self.coding

    async def say(self, goal):
        """Returns the result of each of the main agent's calls, and keeps that of the run."""
        return await self._follow(self.coding.stream(goal))

    async def call(self, *calls):
        return await self.say(json.dumps(calls))

    async def approve(self, arguments=None):
        for question in await self.coding.questions():
            await self.coding.session.answer(question.id, approve=True, arguments=arguments)
        return await self._follow(self.coding.resume_stream())

    async def replay(self, file):
        """Returns where a replay of the session differs, if it does."""
        session = self.coding.session.id
        with file.open("wb") as opened:
            archive.write_archive(session, await self.store.read(session), opened)
        recording = SessionRecording(file)
        return await first_divergence(recording, factory_from_project(CodingProject(lambda *_: True), recording))

    @property
    def system_prompt(self):
        return self.server.requests[-1]["messages"][0]["content"]

    async def _follow(self, stream):
        events = [event async for event in stream]
        self.result = events[-1].result
        self.warnings += [event.text for event in events if event.type == "warning"]
        finished = [event for event in events if event.type == "tool.finished" and event.path.count("/") == 2]
        return [event.value for event in sorted(finished, key=lambda event: event.path)]
