import pytest
from hypothesis import given
from hypothesis import strategies as st

from tierline.capabilities.knowledge.chunking import CHUNK_SIZE, split_into_chunks
from tierline.capabilities.knowledge.pii import mask_contact_details


@pytest.mark.parametrize(
    "address", ["a@example.com", "A.b+c@mail.example.co.uk", "o'neil@example.ie", "zoë@bücher.example", r"a\_b%40x.org"]
)
def test_an_address_is_masked(address):
    assert mask_contact_details(f"Write to '{address}' or {address}.") == "Write to '[email]' or [email]."


@pytest.mark.parametrize(
    "number",
    [
        *["+44 20 7946 0958", "+44 (0)20 7946 0958", "+12025550143", "+1.202.555.0143", "0044 20 7946 0958"],
        *["(202) 555-0143", "202-555-0143", "202.555.0143", "1-202-555-0143", "202\u2011555\u20110143"],
        *["020 7946 0958", "(020) 7946 0958", "07700900123", "030/1234567", "01 99 00 12 34", "01.99.00.12.34"],
    ],
)
def test_a_phone_number_is_masked(number):
    assert mask_contact_details(f"Try {number}, or {number}.") == "Try [phone], or [phone]."


@pytest.mark.parametrize("gap", [" ", ",", "/", "\n"])
@pytest.mark.parametrize("number", ["020 7946 0958", "202-555-0143", "+442079460958", "07700900123"])
def test_numbers_side_by_side_leave_no_digit(number, gap):
    assert not any(map(str.isdigit, mask_contact_details(f"{number}{gap}{number} or phone: {number}{gap}{number}")))


@pytest.mark.parametrize("label", ["Phone: ", "work_phone: ", "Tel. ", "call us on ", "**Mobile:** ", "phoneNumber: "])
def test_bare_digits_are_masked_after_a_label(label):
    assert mask_contact_details(f"{label}2025550143") == f"{label}[phone]"


@pytest.mark.parametrize(
    "text",
    [
        *["2024-01-15 10:30", "01.02.2024 10:30", "01/02/2024", "call on 2024-01-15", "09:00-17:00", "1990-2024"],
        "15/01/2024 - 16/01/2024",
        *["$1,234,567.89", "1 234 567 890", "0.123456789", "+0.12345678", "+51.5074123", "192.168.100.200"],
        *["SKU-200", "PO-0012345678", "order 2025550143", "ISBN 978-0-306-40615-7", "react@18.2.0", "@team"],
    ],
)
def test_other_figures_stay(text):
    assert mask_contact_details(text) == text


@pytest.mark.parametrize("unit", ["a", "a.", "1", "0 ", "a@", "a'", "phone ", "+1"])
def test_masking_a_long_run_comes_to_an_end(unit):
    assert mask_contact_details(unit * (100_000 // len(unit)))


@given(st.lists(st.tuples(st.integers(1, 300), st.sampled_from([" ", ". ", "\n", "\n\n"])), max_size=40))
@pytest.mark.slow
def test_pieces_are_short_and_hold_every_word_whole(parts):
    words = [f"{number}{'x' * length}" for number, (length, _) in enumerate(parts)]
    cut = list(split_into_chunks("".join(word + gap for word, (_, gap) in zip(words, parts, strict=True))))
    assert all(0 < len(piece) <= CHUNK_SIZE for piece in cut)
    assert list(dict.fromkeys(word.rstrip(".") for piece in cut for word in piece.split())) == words


def test_a_cut_inside_a_paragraph_repeats_a_sentence():
    first, second = split_into_chunks(" ".join(f"Sentence number {n} is here." for n in range(40)))
    assert first.endswith(second.partition(".")[0] + ".")


def test_text_with_no_break_is_cut_all_the_same():
    assert [len(piece) for piece in split_into_chunks("x" * (CHUNK_SIZE + 1))] == [CHUNK_SIZE, 1]
