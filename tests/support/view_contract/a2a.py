"""A2A, as a client that streams the task and then fetches it. The replies are the drafts of the answer's artifact."""

from tests.support.view_contract.scenario import SESSION, Shown
from tierline.capabilities.a2a.sdk import load_sdk

SHOWS = {"user_messages", "replies", "questions"}


async def show(scenario, events, folder):
    load_sdk()
    from tierline.capabilities.a2a.parts import part_data, parts_text
    from tierline.channels.a2a.renderer import A2AUpdateRenderer, render_task
    from tierline.channels.a2a.tasks import A2AContext

    context = A2AContext(SESSION, lambda task: True)
    remaining = iter(events)
    while not context.tasks:
        context.apply(next(remaining))
    renderers, updates = {}, []
    for event in remaining:
        for task in context.tasks:
            if not task.is_final:
                renderers.setdefault(task, A2AUpdateRenderer(task))
        changes = context.apply(event)
        for task, renderer in list(renderers.items()):
            updates += renderer.render(event, changes)
            if task.is_final:
                del renderers[task]

    drafts, questions = [], {}
    cleared = None
    stood = 0  # How many drafts a status has followed. Those were whole, although a pause clears the artifact.
    for update in updates:
        if hasattr(update, "status"):
            said = update.status.message.parts[0].text.partition("\n")[0] if update.status.message.parts else None
            if cleared and said == cleared:  # A reply so far moves from the draft to the status.
                drafts.append(said)
            cleared = None
            stood = len(drafts)
            for part in update.status.message.parts:
                if part.HasField("data"):
                    questions |= {question["id"]: question["tool"] for question in part_data(part)["questions"]}
        elif update.artifact.parts[0].HasField("data"):  # An undo has no answer.
            continue
        elif not (text := update.artifact.parts[0].text):
            cleared = drafts[-1] if drafts[stood:] else None
            del drafts[stood:]
        elif update.append:
            drafts[-1] += text
        elif update.last_chunk:
            drafts[-1] = text
        else:
            drafts.append(text)
    tasks = list(map(render_task, context.tasks))
    return Shown(
        user_messages=[parts_text(message.parts) for task in tasks for message in task.history],
        replies=drafts,
        questions=list(questions.values()),
        text=" ".join(map(str, [*updates, *tasks])),
    )
