"""The Temporal client, which wakes sessions. A command is journalled first, so a failed wake-up loses nothing."""

import asyncio
import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import cache

from temporalio.api.enums.v1 import TaskQueueType
from temporalio.api.taskqueue.v1 import TaskQueue
from temporalio.api.workflowservice.v1 import DescribeTaskQueueRequest
from temporalio.client import Client
from temporalio.common import Priority
from temporalio.envconfig import ClientConfig
from temporalio.runtime import LogForwardingConfig, LoggingConfig, Runtime, TelemetryConfig, TelemetryFilter
from temporalio.service import RPCError

from tierline.channels.temporal.workflows import TASK_TIMEOUT, SessionWorkflow, workflow_id
from tierline.core.errors import TierlineError, UsageError
from tierline.core.json_values import digest

WAKE_SECONDS = 3.0
CONNECT_SECONDS = 10.0
log = logging.getLogger("tierline.warnings")


class TemporalUnavailableError(TierlineError):
    """Temporal cannot be reached, or refuses."""


class NotHereError(TierlineError):
    """A worker was given a session that its store does not have."""


class TemporalEngine:
    """The namespace, TLS and API key come from Temporal's own variables and profile file."""

    def __init__(self, address: str, queue: str) -> None:
        if not re.fullmatch(r"[\w.:\[\]-]+:\d{1,5}", address):
            raise UsageError(f"Give Temporal's address as HOST:PORT, such as 127.0.0.1:7233, and not {address!r:.60}.")
        if not re.fullmatch(r"[\w.-]{1,100}", queue):
            raise UsageError(f"A queue's name is up to 100 letters, digits, _, . and -, and not {queue!r:.60}.")
        self.address = address
        self.queue = queue
        self._client: Client | None = None
        self._logged_error: str | None = None

    def queue_of(self, agent: str) -> str:
        """Each agent has its own, so no worker is given a session that it cannot run."""
        return f"{self.queue}/{agent}"

    async def client(self) -> Client:
        if not self._client:
            with self.errors():
                settings = ClientConfig.load_client_connect_config() | {"target_host": self.address}
                async with asyncio.timeout(CONNECT_SECONDS):
                    self._client = await Client.connect(**settings, runtime=_sdk_runtime())
        return self._client

    async def has_workers(self, agent: str) -> bool:
        """Whether any has asked for this agent's work in the last few minutes."""
        with self.errors():
            client = await self.client()
            queue = TaskQueue(name=self.queue_of(agent))
            kind = TaskQueueType.TASK_QUEUE_TYPE_WORKFLOW
            request = DescribeTaskQueueRequest(namespace=client.namespace, task_queue=queue, task_queue_type=kind)
            return bool((await client.workflow_service.describe_task_queue(request)).pollers)

    async def wake(self, session: str, agent: str, tenant: str | None = None) -> None:
        try:
            await self.signal(session, agent, tenant)
            self._logged_error = None
        except TemporalUnavailableError as error:
            if self._logged_error != str(error):
                log.warning("%s Sessions wait in the store until then.", error)
            self._logged_error = str(error)

    async def signal(self, session: str, agent: str, tenant: str | None = None) -> None:
        with self.errors():
            async with asyncio.timeout(WAKE_SECONDS):
                await (await self.client()).start_workflow(
                    SessionWorkflow.run,
                    session,
                    id=workflow_id(self.queue_of(agent), session),
                    task_queue=self.queue_of(agent),
                    task_timeout=TASK_TIMEOUT,
                    priority=tenant_priority(tenant),
                    start_signal="wake",
                    rpc_timeout=timedelta(seconds=WAKE_SECONDS),
                )

    async def run(self) -> None:
        """The workers do the sweeping."""
        await asyncio.Event().wait()

    async def drain(self, seconds: float) -> None:
        """Nothing runs here."""

    @contextmanager
    def errors(self) -> Iterator[None]:
        try:
            yield
        except TierlineError:
            raise
        except (RPCError, RuntimeError, TimeoutError, ValueError, OSError) as error:
            messages = re.findall(r'message: "([^"]+)"', str(error))  # The SDK's core prints its errors as structs.
            message = messages[-1] if messages else str(error)
            why = " ".join(message.split())[:300].rstrip(".") or "no answer"
            raise TemporalUnavailableError(
                f"Temporal at {self.address} cannot be used ({why}). Check the address and the TEMPORAL_ variables."
            ) from None


def tenant_priority(tenant: str | None) -> Priority:
    """Lets Temporal serve the tenants in turn. A digest fits its 64 bytes, and does not spell the name."""
    return Priority.default if tenant is None else Priority(fairness_key=digest(tenant))


@cache
def _sdk_runtime() -> Runtime:
    """Left alone, the SDK's core prints each of its retries on standard output."""
    forwarding = LogForwardingConfig(logging.getLogger("temporalio.core"))
    return Runtime(telemetry=TelemetryConfig(logging=LoggingConfig(TelemetryFilter("ERROR", "ERROR"), forwarding)))
