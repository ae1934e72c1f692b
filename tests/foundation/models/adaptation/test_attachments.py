"""Images are fitted to a provider's limits, and no file fails a session's later requests."""

import io
import random
import warnings

import pytest
from PIL import Image, ImageOps

from tests.support.strict_requests import PDF, PNG
from tests.support.wire import DONE, fragment, refuses, says
from tierline import Agent, ModelError, WithFiles, tool
from tierline.core.messages import Attachment
from tierline.foundation.models.adaptation.images import fit_image
from tierline.foundation.models.adaptation.profiles import AttachmentLimits
from tierline.testing import StrictProvider, call

BROKEN = PNG[:20] + b"not an image"
CLAUDE = {"name": "claude-sonnet-5-5"}


def picture(width, height, format="PNG", mode="RGB", color="red", **options):
    Image.new(mode, (width, height), color).save(data := io.BytesIO(), format, **options)
    return data.getvalue()


def opened(file):
    return Image.open(io.BytesIO(file.data))


def camera(*shots):
    @tool(effect="read")
    def shoot(number: int) -> WithFiles:
        """Take pictures."""
        return WithFiles(f"Shot {number}", shots[number])

    return shoot


def watched(*turns, **options):
    """A server, and the files of each request as it read them."""
    seen, turns = [], list(turns)

    def brain(history):
        seen.append([file for message in history for file in message.files])
        return turns.pop(0) if turns else "Seen."

    return StrictProvider(brain, **options), seen


@pytest.mark.parametrize(
    ("provider", "name"), [("anthropic", "claude-sonnet-5-5"), ("bedrock-converse", "us.anthropic.claude-sonnet-5-5")]
)
@pytest.mark.slow
async def test_a_full_page_screenshot_is_scaled_and_the_journal_keeps_the_original(provider, name):
    page = picture(900, 9000)
    server, seen = watched(call("shoot", number=0), provider=provider)
    with server:
        session = Agent(server.model(name=name), tools=[camera([page])]).session()
        result = await session.run("Look")
    assert (result.status, server.rejections, opened(seen[-1][0]).size) == ("completed", [], (200, 2000))
    assert [event.files[0].data for event in await session.events() if event.type == "tool.finished"] == [page]


def test_an_image_of_too_many_bytes_gets_smaller_until_it_fits():
    Image.frombytes("RGB", (400, 400), random.Random(1).randbytes(480_000)).save(noise := io.BytesIO(), "PNG")
    fitted = fit_image(Attachment(noise.getvalue(), "image/png", "noise.png"), AttachmentLimits(image_bytes=30_000))
    assert (len(fitted.data) <= 30_000, fitted.media_type, opened(fitted).format) == (True, "image/jpeg", "JPEG")


def test_a_photograph_is_turned_upright_as_it_is_scaled():
    (exif := Image.Exif())[0x0112] = 6  # Taken with the camera on its side.
    photo = Attachment(picture(400, 200, "JPEG", exif=exif), "image/jpeg", "photo.jpg")
    assert opened(fit_image(photo, AttachmentLimits(image_side=100))).size == (50, 100)


@pytest.mark.parametrize(("mode", "color"), [("RGBA", (0, 0, 0, 0)), ("P", 3), ("1", 1), ("LA", (9, 9)), ("I;16", 900)])
def test_every_kind_of_png_can_be_scaled(mode, color):
    image = Attachment(picture(300, 30, mode=mode, color=color), "image/png", "a.png")
    assert opened(fit_image(image, AttachmentLimits(image_side=100))).size == (100, 10)


async def test_a_type_that_the_provider_lacks_is_converted():
    server, seen = watched(provider="gemini")
    with server:
        await server.model(name="gemini-4-hydrogen").complete("Look", files=[picture(8, 8, "GIF"), PNG])
    assert [(file.media_type, opened(file).size) for file in seen[0]] == [("image/png", (8, 8)), ("image/png", (1, 1))]


@pytest.mark.slow
async def test_the_oldest_images_give_way_when_a_conversation_has_too_many():
    shots = [[picture(2100, 10 + shot, color=(shot, n, 0)) for n in range(18)] for shot in range(7)]
    server, seen = watched(*(call("shoot", number=n) for n in range(7)), provider="anthropic")
    with server:
        result = await Agent(server.model(**CLAUDE), tools=[camera(*shots)]).run("Look")
    assert (result.status, server.rejections) == ("completed", [])
    assert [len(files) for files in seen] == [0, 18, 36, 54, 72, 90, 88, 86]
    assert opened(seen[-1][-1]).getpixel((0, 0)) == (6, 17, 0)


async def test_a_refused_image_is_left_out_from_then_on_also_in_another_process():
    server, seen = watched(call("shoot", number=0), provider="anthropic")
    with server:
        tools = [camera([PNG, BROKEN])]
        events = [event async for event in Agent(server.model(**CLAUDE), tools=tools).stream("Look", session="s")]
        later = await Agent(server.model(**CLAUDE), tools=tools).run("Again", session="s")
    assert (events[-1].status, later.status, len(server.rejections)) == ("completed", "completed", 1)
    assert [[file.data for file in files] for files in seen] == [[], [PNG], [PNG]]
    (warning,) = [event.text for event in events if event.type == "warning"]
    assert warning.endswith("was not shown file2.png: the provider refused it.")
    assert "file2.png is left out" in str(server.requests[-1])


async def test_a_users_refused_file_fails_its_own_run_and_no_later_one():
    server, seen = watched(provider="anthropic")
    with server:
        session = Agent(server.model(**CLAUDE)).session()
        results = [await session.run("Look", files=files) for files in ([BROKEN], [PNG], [])]
    assert [result.status for result in results] == ["failed", "completed", "completed"]
    assert [[file.data for file in files] for files in seen] == [[PNG], [PNG]]


@pytest.mark.parametrize("refusal", [(400, "Request contains an invalid argument."), (400, "prompt is too long")])
async def test_a_pdf_that_is_refused_without_being_named_is_left_out(wire, refusal):
    model = wire([fragment({"number": 0}, "shoot", id="a"), DONE], refuses(*refusal), says("No."), says("No."))
    session = Agent(model, tools=[camera([PDF])]).session()
    assert [(await session.run("Read")).status for _ in range(2)] == ["completed"] * 2
    assert ["file_data" in str(body) for body in wire.bodies] == [False, True, False, False]


async def test_a_model_without_vision_is_refused_only_once(wire):
    shots = [[fragment({"number": n}, "shoot", id=f"c{n}"), DONE] for n in (0, 1)]
    model = wire(shots[0], refuses(500, "image input is not supported - hint"), shots[1], says("Blind."))
    result = await Agent(model, tools=[camera([PNG], [picture(2, 2)])]).run("Look")
    assert (result.output, ["image_url" in str(body) for body in wire.bodies]) == (
        "Blind.",
        [False, True, False, False],
    )


async def test_a_fallback_gets_the_image_that_the_first_model_cannot_take(wire):
    server, seen = watched(provider="anthropic")
    with server:
        model = wire(spec="groq:openai/gpt-oss-120b", fallback=server.model(**CLAUDE))
        assert (await Agent(model).run("Look", files=[PNG])).output == "Seen."
    assert (wire.bodies, seen[0][0].data) == ([], PNG)


async def test_mistral_gets_a_pdf_in_its_own_field():
    server, seen = watched(provider="mistral")
    with server:
        await server.model(name="mistral-large-4").complete("Read", files=[PDF])
    assert (server.rejections, seen[0][0].data) == ([], PDF)


async def test_a_pdf_for_a_provider_that_takes_none_is_refused_by_name_before_any_request():
    with (
        StrictProvider("Read.", provider="azure-chat") as server,
        pytest.raises(ModelError, match=r"file1\.pdf.*no PDFs"),
    ):
        await server.model(name="gpt-4.1").complete("Read", files=[PDF])
    assert server.requests == []


async def test_bedrock_gets_the_same_oddly_named_document_twice(tmp_path):
    (path := tmp_path / "Q3_report  v1.2 (ü).pdf").write_bytes(PDF)
    server, seen = watched(provider="bedrock-converse")
    with server:
        session = Agent(server.model(name="us.anthropic.claude-sonnet-5-5")).session()
        for _ in range(2):
            await session.run("Read", files=[path])
    assert (server.rejections, [len(files) for files in seen]) == ([], [1, 2])


async def test_a_refusal_of_one_images_format_does_not_blind_other_sessions(wire):
    shoot = [fragment({"number": 0}, "shoot", id="a"), DONE]
    model = wire(shoot, refuses(400, "The image format is not supported"), says("No."), shoot, says("Seen."))
    for shot in (PNG, picture(2, 2)):
        assert (await Agent(model, tools=[camera([shot])]).run("Look")).status == "completed"
    assert ["image_url" in str(body) for body in wire.bodies] == [False, True, False, False, True]


async def test_the_fallback_keeps_the_users_image_for_the_whole_run(wire):
    server, seen = watched(call("shoot", number=0), provider="anthropic")
    with server:
        model = wire(spec="groq:openai/gpt-oss-120b", fallback=server.model(**CLAUDE))
        assert (await Agent(model, tools=[camera([])]).run("Look", files=[PNG])).output == "Seen."
    assert (wire.bodies, [len(files) for files in seen]) == ([], [1, 1])


async def test_a_small_pdf_is_not_blamed_for_a_long_conversation(wire):
    model = wire(says("Long. " * 3000), [fragment({"number": 0}, "shoot", id="a"), DONE])
    wire.responses += [refuses(400, "prompt is too long"), says("A summary."), says("Read.")]
    session = Agent(model, tools=[camera([PDF])]).session()
    await session.run("Talk")
    assert ((await session.run("Read")).output, "file_data" in str(wire.bodies[-1])) == ("Read.", True)


@pytest.mark.parametrize("seed", range(40))
def test_a_photograph_with_damaged_metadata_is_still_scaled(seed):
    (exif := Image.Exif()).update({0x0112: 6, 0x010F: "Maker", 0x011A: 72.0, 0x0128: 2})
    data, chance = bytearray(exif.tobytes()), random.Random(seed)
    for _ in range(3):
        data[chance.randrange(14, len(data))] = chance.randrange(13)
    photo = Attachment(picture(400, 200, "JPEG", exif=bytes(data)), "image/jpeg", "photo.jpg")
    with warnings.catch_warnings(action="ignore"):
        assert max(opened(fit_image(photo, AttachmentLimits(image_side=100))).size) == 100


@pytest.mark.parametrize("orientation", range(1, 9))
def test_every_orientation_is_turned_as_pillow_turns_it(orientation):
    (exif := Image.Exif())[0x0112] = orientation
    Image.frombytes("RGB", (3, 2), bytes(range(18))).save(data := io.BytesIO(), "WEBP", exif=exif, lossless=True)
    fitted = fit_image(
        Attachment(data.getvalue(), "image/webp", "a.webp"), AttachmentLimits(image_types=("image/png",))
    )
    assert opened(fitted).tobytes() == ImageOps.exif_transpose(Image.open(data)).tobytes()


def test_a_scan_in_16_bit_grey_keeps_its_shade():
    scan = Attachment(picture(300, 30, mode="I;16", color=0x4000), "image/png", "scan.png")
    assert opened(fit_image(scan, AttachmentLimits(image_side=100))).getpixel((5, 5)) == (64, 64, 64)
