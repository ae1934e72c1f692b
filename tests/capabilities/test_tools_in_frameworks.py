"""Django and gevent change a whole process, so each program here has its own."""

import subprocess
import sys

import pytest

from tierline.testing import StrictProvider, call

pytestmark = pytest.mark.slow

DJANGO = """
import django
from django.conf import settings

settings.configure(DATABASES={"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": "shop.db"}})
django.setup()
from django.db import connection, models
from django.utils.translation import gettext_lazy

class Item(models.Model):
    name = models.TextField()

    class Meta:
        app_label = "shop"

    def __str__(self):
        return self.name

with connection.schema_editor() as editor:
    editor.create_model(Item)
Item.objects.create(name="hinge")
"""

QUERIES = """
import logging
from tierline import Agent
from tierline.testing import Scripted, call

logging.disable()

def nested():
    return {"items": Item.objects.values("name"), "title": gettext_lazy("Stock")}

async def awaited():
    return [Item.objects.values_list("name", flat=True), Item.objects.values_list("id", "name", named=True)]

def instances():
    return Item.objects.all()

for function in (nested, awaited, instances):
    model = Scripted(call(function.__name__), lambda history: history[-1].text)
    print(Agent(model, tools=[function], store=":memory:").run_sync("Go").output)
"""

GEVENT = """
import sys
import threading
import gevent
from tierline import Agent, Context, Model

meeting = threading.Barrier(3)

def names(ctx: Context):
    meeting.wait(60)
    ctx.set("met", True)
    return Item.objects.values_list("name", flat=True)

agent = Agent(Model("openai-chat:strict", base_url=sys.argv[1], api_key="none"), tools=[names], store="sessions.db")

def request():
    result = agent.run_sync("Go")
    return result.error or result.output, Item.objects.count()

for _ in range(2):
    print([job.get() for job in [gevent.spawn(request) for _ in range(3)]])
"""


def run(folder, program, *arguments):
    command = [sys.executable, "-c", program, *arguments]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=120, check=False)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout.splitlines()


def test_django_queries_are_read_off_the_event_loop_and_instances_are_refused(tmp_path):
    nested, awaited, instances = run(tmp_path, DJANGO + QUERIES)
    assert nested == '{"items":[{"name":"hinge"}],"title":"Stock"}'
    assert awaited == '[["hinge"],[{"id":1,"name":"hinge"}]]'
    assert instances.endswith(
        'Item, which has no JSON form. Choose the fields that may be shown, as with .values("id", "name").'
    )


def test_runs_overlap_under_gevent_and_no_greenlet_sees_the_loop_of_another(tmp_path):
    def reply(history):
        return call("names") if len(history) == 1 else history[-1].text

    program = "from gevent import monkey\nmonkey.patch_all()\n" + DJANGO + GEVENT
    with StrictProvider(*[reply] * 12) as server:
        printed = run(tmp_path, program, server.base_url)
    assert (printed, server.rejections) == ([str([('["hinge"]', 1)] * 3)] * 2, [])
