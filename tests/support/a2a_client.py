"""The SDK's own client, with short ways to say things."""

import uuid
from contextlib import asynccontextmanager

import httpx
from a2a import types
from a2a.client import ClientConfig, create_client
from a2a.helpers import new_data_part

from tests.support.http_service import bearer


def phase(holder):
    return types.TaskState.Name(holder.status.state).removeprefix("TASK_STATE_").lower()


def said(task):
    return task.status.message.parts[0].text


def output(task):
    return task.artifacts[0].parts[0].text


class A2ATestClient:
    def __init__(self, client):
        self.client = client

    def stream(self, *parts, to=None, context=None, id=None, **configuration):
        message = types.Message(
            message_id=id or uuid.uuid4().hex,
            role=types.Role.ROLE_USER,
            task_id=to and to.id,
            context_id=context,
            parts=[_part(part) for part in parts],
        )
        return self.client.send_message(types.SendMessageRequest(message=message, configuration=configuration))

    async def say(self, *parts, **options):
        (only,) = [event async for event in self.stream(*parts, **options)]
        return only.task

    async def get(self, task):
        return await self.client.get_task(types.GetTaskRequest(id=task.id))

    async def cancel(self, task):
        return await self.client.cancel_task(types.CancelTaskRequest(id=task.id))

    async def list(self, **filters):
        return await self.client.list_tasks(types.ListTasksRequest(**filters))

    def subscribe(self, task):
        return self.client.subscribe(types.SubscribeToTaskRequest(id=task.id))


@asynccontextmanager
async def peer(url, by="root", *, streaming=False):
    async with httpx.AsyncClient(headers=bearer(by), timeout=60, trust_env=False, verify=False) as http:
        yield A2ATestClient(await create_client(url, ClientConfig(httpx_client=http, streaming=streaming)))


def _part(part):
    return types.Part(text=part) if isinstance(part, str) else new_data_part(part) if isinstance(part, dict) else part
