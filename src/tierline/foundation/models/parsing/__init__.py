"""Response parsing: builds one `Reply` from what servers really send.

Wrong encoding is repaired. Truncated output is never completed.
"""
