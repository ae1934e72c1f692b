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
    renderer = A2AUpdateRenderer(context.tasks[0])
    updates = [update for event in remaining for update in renderer.render(event, context.apply(event))]

    drafts, questions = [], []
    stood = 0  # How many drafts a status has followed. Those were whole, although a pause clears the artifact.
    for update in updates:
        if hasattr(update, "status"):
            stood = len(drafts)
            for part in update.status.message.parts[1:]:
                questions += [question["tool"] for question in part_data(part)["questions"]]
        elif not (text := update.artifact.parts[0].text):
            del drafts[stood:]
        elif update.append:
            drafts[-1] += text
        elif update.last_chunk:
            drafts[-1] = text
        else:
            drafts.append(text)
    (task,) = map(render_task, context.tasks)
    return Shown(
        user_messages=[parts_text(message.parts) for message in task.history],
        replies=drafts,
        questions=questions,
        text=" ".join(map(str, [*updates, task])),
    )
