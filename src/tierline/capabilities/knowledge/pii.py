"""Masks e-mail addresses and phone numbers.

Dates, amounts and codes stay, so a bare run of digits is masked only after a label such as "phone".
"""

import re

EMAIL_PLACEHOLDER = "[email]"
PHONE_PLACEHOLDER = "[phone]"

# A match starts only where a word does, so a long word is not scanned again from each of its letters.
_EMAIL = re.compile(
    r"(?<![\w.+%\\-])[\w.+%\\-]+(?:['\u2019][\w.+-]+)?(?:@|%40|\uff20)[\w-]+(?:\.[\w-]+)*\.[^\W\d_]{2,}"
)
_DASHES = r"\-\u2010-\u2015"
_GAP = rf"(?:[ ./{_DASHES}()]{{1,3}})"
_LABEL = (
    r"(?:phone|\btel|\bmobile|\bcell|\bfax|\bcall|whatsapp)(?:[ _]?(?:number|no|us|me|at|on|is)){0,2}[\s.:=#*|]{1,5}"
)
_NOT_DATE = r"(?!\d\d?[./-]\d\d?[./-](?:19|20)?\d\d(?![./-]?\d)|(?:19|20)\d\d-[01]\d-[0-3]\d(?!\d))"
# A match takes all the digits that follow it. Cut at a number's greatest length, it would leave half of the next one.
_PHONE = re.compile(
    rf"""
    (?P<label>{_LABEL}) {_NOT_DATE} \(?\+?\d (?:{_GAP}?\d){{6,}}
    | (?<![\w+]) (?<!\d[.:-]) (?<![A-Z]-) (?:
        \(?\+ (?!\d+\.\d+(?![ .-]?\d)) [1-9] (?:{_GAP}?\d){{7,}}                           # +44 20 7946 0958
        | (?:1[ .-])? (?:\(\d{{3}}\)[ -]?|\d{{3}}[ .{_DASHES}]) \d{{3}}[ .{_DASHES}]\d{{4}}  # (202) 555-0143
        | (?<!\d/) {_NOT_DATE} \(?0\d{{1,4}} {_GAP} \d (?:{_GAP}?\d){{5,}}                 # 020 7946 0958
        | 0[1-9]\d{{8,9}}                                                                  # 07700900123
    ) (?!\d)
    """,
    re.VERBOSE | re.IGNORECASE,
)


def mask_contact_details(text: str) -> str:
    return _PHONE.sub(lambda found: (found["label"] or "") + PHONE_PLACEHOLDER, _EMAIL.sub(EMAIL_PLACEHOLDER, text))
