import hashlib

from hypothesis import given
from hypothesis import strategies as st
from msgspec.json import encode

from tierline.foundation.text.redaction import MIN_LENGTH, SecretRedactor, register_secrets
from tierline.foundation.text.secret_registry import PERMANENT_SECRETS, RECENT_SECRETS, SecretRegistry


def token(number):
    return hashlib.sha256(str(number).encode()).hexdigest()


def keeping(count):
    kept = SecretRegistry()
    for number in range(count):
        kept.add(token(number))
    return kept


def test_a_secret_reaches_a_redactor_that_is_already_in_use():
    redactor = SecretRedactor()
    register_secrets([' kept-"later"-0123\n', "short"])
    assert redactor.may_contain_secret(encode('a kept-"later"-0123'))
    assert redactor.redact('short kept-"later"-0123 \ud800') == "short [redacted] \ud800"


@given(st.text(min_size=MIN_LENGTH), st.text(), st.text())
def test_among_many_a_secret_is_found_wherever_it_stands(secret, before, after):
    kept = keeping(40)
    kept.add(secret)
    assert kept.found_in(encode(before + secret + after)) == [secret]


def test_rotation_drops_the_oldest_but_neither_the_first_nor_one_that_is_still_in_use():
    kept = keeping(PERMANENT_SECRETS + RECENT_SECRETS)
    kept.add(token(PERMANENT_SECRETS))
    kept.add(token("new"))
    tokens = [token(name) for name in (0, PERMANENT_SECRETS, PERMANENT_SECRETS + 1, PERMANENT_SECRETS + 2, "new")]
    assert [kept.found_in(encode(one)) == [one] for one in tokens] == [True, True, False, True, True]
