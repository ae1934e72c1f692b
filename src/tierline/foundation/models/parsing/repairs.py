"""The repairs that reading a reply may need. Each value is the sentence that `Reply.repairs` holds."""

from enum import StrEnum


class ReplyRepair(StrEnum):
    USAGE_ESTIMATED = "The server reported no usage, so it was estimated."
    THINKING_IN_TEXT = "Thinking was written in the text, and was moved to the reasoning."
    CONNECTION_LOST_AT_END = "The connection failed after the reply was whole."
    SERVER_BLOCK_DROPPED = "A block of the server's own was not whole, and was dropped."
    CALL_IN_TEXT = "A call was written as text, and was read as a call."
    CALL_ID_REPEATED = "Two calls had one id, so one was given another."
    CALL_INDEXES_MISSING = "Calls came without indexes of their own, and were told apart."
    CALL_FRAGMENTS_UNNAMED = "Fragments with no name were joined to the call before them."
    CALL_FRAGMENT_IDS_DIFFER = "The fragments of a call had different ids, and were joined."
    CALL_ARGUMENTS_AS_OBJECT = "Arguments came as an object, and not as a string."
    CALL_ARGUMENTS_ENCODED_TWICE = "Arguments that came as strings of JSON were decoded."


TOOL_CALL_REPAIRS = frozenset(repair for repair in ReplyRepair if repair.name.startswith("CALL_"))
