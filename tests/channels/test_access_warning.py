from tierline.channels.chat.api import ChatLimits
from tierline.channels.chat.questions import question_card
from tierline.channels.http.view_changes import encode_question
from tierline.core.events import QuestionAsked
from tierline.orchestration.state.session_state import to_question
from tierline.orchestration.views.question_view import QuestionView


def test_the_lab_and_a_chat_say_what_a_command_gets_whatever_the_reason_for_the_question():
    arguments = {"command": "npm install", "access": ["network"]}
    asked = QuestionAsked(id="q1", kind="approval", cause="policy", tool="shell", arguments=arguments, prompt="Again?")
    view = QuestionView(to_question(asked))
    warning = "Beyond the sandbox, this one command gets the network."

    assert encode_question(view)["access_warning"] == warning
    assert warning in question_card(view, ChatLimits(4000, 40, 5), 1).pages[0].text
