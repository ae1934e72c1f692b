import re
import subprocess

import pytest
from PIL import Image

from tierline import Workspace
from tierline.capabilities.workspace.coding_toolset import CodingWorkspace
from tierline.channels.common import mention_text, mentions
from tierline.channels.common.image_paths import dropped_images
from tierline.channels.common.mentions import expand_mentions, strip_attached_files

LINES_2_TO_3 = '<file path="src/a.py" lines="2-3">\n2\ttwo\n3\tthree\n</file>'


@pytest.fixture
def project(tmp_path):
    root = tmp_path / "project"
    (root / "src/deep").mkdir(parents=True)
    (root / "src/a.py").write_bytes(b"\xef\xbb\xbfone\r\ntwo\r\nthree\r\nfour\r\n")
    (root / "src/deep/my notes.txt").write_text("first\nsecond\n")
    (root / "src/.env").write_text("PIN=1234")
    (root / ".gitignore").write_text("build/\n")
    (root / "build").mkdir()
    (root / "build/out.txt").write_text("built")
    subprocess.run(["git", "init", "-q"], cwd=root, check=True)
    return root


def expand(root, text, max_chars=32_000, **options):
    """What is added to the text, the files that are attached, and the warnings."""
    warnings = []
    message = expand_mentions(text, Workspace(root, **options), warnings.append, max_chars)
    assert strip_attached_files(message.text) == text
    assert len(message.text) <= max(max_chars, len(text))
    return message.text.partition("as they are now:]\n")[2], message.files, warnings


def image_at(path):
    Image.new("RGB", (2, 2)).save(path)
    return path


@pytest.mark.parametrize("lines", [":2-3", "#2-3", "#L2-L3", "#L2-3", ":3-2", ":2-3,", ":2-3)."])
def test_a_range_sends_those_lines_with_their_numbers(project, lines):
    assert expand(project, f"See (@src/a.py{lines}") == (LINES_2_TO_3, [], [])


@pytest.mark.parametrize(
    "mention", ['@"src/deep/my notes.txt":2', '@"src/deep/my notes.txt:2"', r"@./src/deep/my\ notes.txt:2:7"]
)
def test_a_line_of_a_file_with_spaces_in_its_name_is_sent(project, mention):
    assert expand(project, mention) == ('<file path="src/deep/my notes.txt" lines="2-2">\n2\tsecond\n</file>', [], [])


def test_a_file_is_sent_once_by_whatever_path_it_is_named(project):
    sent = '<file path="src/a.py">\none\ntwo\nthree\nfour\n</file>'

    assert expand(project, f"@src/a.py's end, @{project}/src/a.py and @../project/src/a.py?") == (sent, [], [])


def test_a_folder_sends_its_listing_and_a_large_one_only_its_own_entries(project, monkeypatch):
    assert expand(project, "@src/") == ('<folder path="src/">\na.py\ndeep/my notes.txt\n</folder>', [], [])
    (project / "src/deep/b.py").touch()
    monkeypatch.setattr(mention_text, "MAX_LISTED", 2)
    assert expand(project, "@src")[0] == '<folder path="src/">\na.py\ndeep/\n</folder>'


def test_a_long_file_is_sent_whole_if_it_fits_and_else_its_start_without_crowding_out_a_short_one(project):
    rows = [f"row {number:040}" for number in range(1, 3001)]
    (project / "long.py").write_text("\n".join(rows))

    assert expand(project, "@long.py", 200_000) == ("\n".join(['<file path="long.py">', *rows, "</file>"]), [], [])
    sent, _, (warning,) = expand(project, "@long.py @src/a.py:2-3", 10_000)
    last = int(re.search(r"lines 1 to (\d+) are sent", warning)[1])
    assert sent.endswith(
        f"{last}\t{rows[last - 1]}\n</file>\n"
        f"[The rest is left out. To go on, call read_file with offset={last + 1}.]\n{LINES_2_TO_3}"
    )


@pytest.mark.parametrize(
    ("mention", "reason"),
    [
        ("@src/b", "There is no such file"),
        ("@a.py:2", "There is no such file"),
        ("@lib/", "There is no such file"),
        ("@src/a.py:9", "It has only 4 lines"),
        ("@src/.env:1", "guarded"),
        ("@build/out.txt", "ignored"),
        ("@build/", "ignored"),
        ("@.git/", "ignored"),
        ("@../outside.pdf", "outside"),
        ("@../", "outside"),
        ("@link.txt", "outside"),
        ("@data.bin", "not UTF-8"),
        ("@one_line.js", "too long"),
        ("@photo.HEIC", "Convert it"),
    ],
)
def test_what_looks_like_a_file_and_is_not_sent_gets_a_warning(project, mention, reason):
    (project.parent / "outside.pdf").write_text("%PDF-1.7")
    (project / "link.txt").symlink_to(project.parent / "outside.pdf")
    (project / "data.bin").write_bytes(b"\xff\xfe\x00")
    (project / "one_line.js").write_text("x" * 40_000)
    (project / "photo.HEIC").touch()

    sent, files, (warning,) = expand(project, mention)

    assert (sent, files, reason in warning) == ("", [], True)


def test_an_added_folder_and_its_files_are_sent_but_not_its_secrets_or_what_is_protected(project):
    (other := project.parent / "other").mkdir()
    (other / "b.py").write_text("x\ny\n")
    (other / ".env").write_text("PIN=1234")
    scan = image_at(other / "scan.png")
    workspace, warnings = CodingWorkspace(project, add_dirs=[other], protect=[scan]), []

    message = expand_mentions(f"@../other/b.py:2 @{other}/ @../other/.env {scan}", workspace, warnings.append)

    assert message.text.endswith(f'lines="2-2">\n2\ty\n</file>\n<folder path="{other}/">\nb.py\n</folder>')
    assert (message.files, len(warnings)) == ([], 2)


def test_an_address_a_handle_a_decorator_and_a_package_get_no_warning(project):
    text = f'a@b.py @alice, @pytest.mark.slow @app.route("/a.py") @types/node @@ -1 +1 @@ @... @/ @\0 @{"x" * 5000}'

    assert expand(project, text) == ("", [], [])


def test_a_message_that_will_be_cut_for_the_model_gets_a_warning(project):
    (warning,) = expand(project, "x" * 63_000)[2]

    assert "has 63,000 characters, and the model is shown 32,000" in warning
    assert expand(project, "x" * 63_000, 128_000) == ("", [], [])


@pytest.mark.parametrize(
    "form",
    [
        "'{}/My Shot\u202fPM.png'",
        '"{}/My Shot\u202fPM.png"',
        "{}/My\\ Shot\u202fPM.png",
        "file://{}/My%20Shot%E2%80%AFPM.png",
        "~/My\\ Shot\u202fPM.png",
    ],
)
def test_a_dragged_image_is_attached_from_outside_the_workspace(project, form, monkeypatch):
    monkeypatch.setenv("HOME", str(project.parent))
    image = image_at(project.parent / "My Shot\u202fPM.png")
    dragged = form.format(project.parent)

    assert expand(project, f"What is wrong in {dragged}?") == ("", [image], [])
    assert expand_mentions(dragged, None, print, only_workspace_files=True).files == []
    assert (dropped_images(f"{dragged} "), dropped_images(f"see {dragged}")) == ([image], [])


def test_an_ignored_image_is_attached_but_not_a_protected_one_a_false_one_or_one_in_a_log(project):
    ignored, outside = image_at(project / "build/shot.png"), image_at(project.parent / "shot.png")
    image_at(project / "src/scan.png")
    (project.parent / "keys.png").write_text("PIN=1234")
    (project / "logo.png").symlink_to(outside)
    text = f"@build/shot.png @src/scan.png @logo.png {project.parent}/keys.png"

    sent, files, warnings = expand(project, text, protect=["src"])

    assert (sent, files, len(warnings)) == ("", [ignored], 3)
    assert expand(project, f"wrote {outside}\n" * 100) == ("", [], [])


def test_an_image_that_is_too_large_is_refused_by_name(project, monkeypatch):
    image = image_at(project / "a.png")
    image_at(project / "b.png")
    monkeypatch.setattr(mentions, "MAX_FILE_BYTES", image.stat().st_size)

    _, files, (warning,) = expand(project, "@a.png @b.png")

    assert (files, warning.startswith("Only the name of b.png is sent. It has")) == ([image], True)
