import pytest
from prompt_toolkit.completion import CompleteEvent
from prompt_toolkit.document import Document

from tierline import Workspace
from tierline.channels.common.mentions import mentionable_paths
from tierline.channels.terminal.input.completion import PromptCompleter
from tierline.channels.terminal.input.keyboard import KeyCodeTranslator
from tierline.channels.terminal.ui.notification import notification_codes

PASTE = "\x1b[200~a\x1b[13;2u\x1b[31m\x1b[201~"


@pytest.mark.parametrize(
    ("code", "traditional"),
    [
        ("\x1b[13;2u", "\n"),
        ("\x1b[27;2;13~", "\n"),
        ("\x1b[13;3u", "\n"),
        ("\x1b[13u", "\r"),
        ("\x1b[13;129u", "\r"),  # With Num Lock.
        ("\x1b[13;2:3u", ""),  # The key is let go.
        ("\x1b[99;5u", "\x03"),
        ("\x1b[27;5;106~", "\n"),
        ("\x1b[968::99;5u", "\x03"),  # In the Greek layout.
        ("\x1b[1;129A", "\x1b[A"),
        ("\x1b[3;65~", "\x1b[3~"),
        ("\x1b[57400;129u\x1b[57414u", "1\r"),
        ("\x1b[57417u", "\x1b[D"),
        ("\x1b[98;3u", "\x1bb"),
        ("\x1b[97:65;2u", "A"),
        ("\x1b[32;2u", " "),
        ("\x1b[127;2u", "\x7f"),
        ("\x1b[9;2u", "\x1b[Z"),
        ("\x1b[27u", "\x1b"),
        ("\x1b[49;5u", ""),
        ("\x1b[99;9u", ""),
        ("\x1b[57358u", ""),
        ("\x1b[99999999999u", ""),
        ("\x1b[?1u", ""),
        ("\x1b[I", ""),
        ("\x1b[1;5C", "\x1b[1;5C"),
        ("\x1b[[A", "\x1b[[A"),
        (PASTE, PASTE),
    ],
)
def test_a_key_code_becomes_its_traditional_form_or_nothing_however_it_is_split(code, traditional):
    for pieces in ([f"x{code}y"], f"x{code}y"):
        translator = KeyCodeTranslator()

        assert "".join(map(translator.feed, pieces)) + translator.flush() == f"x{traditional}y"


def offered(completer, typed):
    return [one.text for one in completer.get_completions(Document(typed), CompleteEvent())]


def test_files_are_completed_by_their_letters_in_order_and_the_closest_come_first():
    paths = ["src/click/_termui_impl.py", "tests/ui/simple.py", "src/core.py", "docs/hardcore.md", "color/e.py"]
    completer = PromptCompleter(dict, lambda: paths)

    assert offered(completer, "see @TuImpl") == ["@src/click/_termui_impl.py ", "@tests/ui/simple.py "]
    assert offered(completer, "@core") == ["@src/core.py ", "@docs/hardcore.md ", "@color/e.py "]
    assert offered(completer, "@src/cl")[0] == "@src/click/"
    assert offered(completer, "@]^\\") == offered(completer, "!ls @core") == []


def test_commands_are_completed_from_a_list_that_changes():
    commands = {"fork": "Copy it"}
    completer = PromptCompleter(lambda: commands, list)
    assert offered(completer, "/f") == ["/fork"]

    commands |= {"fix-issue": "Fix it", "git:fix": "Fix that"}

    assert [offered(completer, typed) for typed in ("/fix-", "/git:", "/iss")] == [
        ["/fix-issue"],
        ["/git:fix"],
        ["/fix-issue"],
    ]


@pytest.mark.parametrize(
    ("environment", "codes"),
    [
        ({"TERM": "xterm-256color"}, "\a"),
        ({"TERM_PROGRAM": "iTerm.app"}, "\x1b]9;Tierline: Allow \\x07?\x1b\\\a"),
        ({"TERM": "foot"}, "\x1b]777;notify;Tierline;Allow \\x07?\x1b\\\a"),
        ({"TERM_PROGRAM": "iTerm.app", "TMUX": "socket"}, "\a"),
    ],
)
def test_only_a_terminal_that_is_known_to_take_it_gets_a_desktop_notification(environment, codes):
    assert notification_codes("Allow\n\a?", environment) == codes


def test_the_files_of_an_added_folder_are_completed_but_for_the_guarded(tmp_path, monkeypatch):
    for name in ("app/main.py", "library/api.py", "library/.env"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    monkeypatch.chdir(tmp_path / "app")
    workspace = Workspace(".", add_dirs=["../library"])
    completer = PromptCompleter(dict, lambda: mentionable_paths(workspace))

    assert offered(completer, "@api") == offered(completer, f"@{tmp_path}/library/ap") == ["@../library/api.py "]
    assert offered(completer, "@.env") == []
