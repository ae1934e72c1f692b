"""The filter on Tierline's loggers. Text in a record can neither drive a terminal nor pass for another record.

It is on the loggers and not on a handler, so it also applies to an application's own handlers.
"""

import logging
import re

from tierline.foundation.text.escaping import escape_controls

# A logger's filter does not see the records of its children, so each one is named.
LOGGERS = ("tierline", "tierline.runs", "tierline.warnings")
MARGIN = "  | "

# A line that has its margin is left alone, since a record may pass the filter twice.
_NEW_LINE = re.compile(f"\n(?!{re.escape(MARGIN)})")
_UNICODE_LINE_BREAKS = {0x2028: r"\u2028", 0x2029: r"\u2029"}


def install_log_filter() -> None:
    for name in LOGGERS:
        logging.getLogger(name).addFilter(escape_record)


def escape_record(record: logging.LogRecord) -> bool:
    """Keep a message on one line, unless its own template has several. Those, and a traceback, get a margin."""
    try:
        message = record.getMessage()
    except Exception:
        return True  # The handler reports a wrong format, and the code that logged it goes on.
    is_block = bool(record.args) and "\n" in str(record.msg)
    escaped = _escape(message, new_line=f"\n{MARGIN}" if is_block else r"\n")
    if escaped != message:  # Otherwise the template stays, as error trackers group records by it.
        record.msg = escaped
        record.args = ()
    if record.exc_info and not record.exc_text:
        record.exc_text = logging.Formatter().formatException(record.exc_info)
    if record.exc_text:  # A formatter prints this in place of formatting the exception itself.
        record.exc_text = _escape(record.exc_text, new_line=f"\n{MARGIN}")
    return True


def _escape(text: str, *, new_line: str) -> str:
    return _NEW_LINE.sub(lambda _: new_line, escape_controls(text).translate(_UNICODE_LINE_BREAKS))
