"""The kernel's bounds, in one place. docs/limits.md says what happens past each."""

MAX_TEXT = 10_000_000  # Characters in a goal, a message, a call's arguments or a result.
MAX_RESULT_CHARS = 32_000  # Characters of one of those that the model is shown at a time.
MAX_LONG_INPUT_CHARS = 400_000  # The same for a user's message to the coding agent.
ASSUMED_WINDOW = 128_000  # Tokens, to size such a message where the model's context window is unknown.
MAX_FILES = 20  # Files in one message.
MAX_FILE_BYTES = 32_000_000  # Of those together.
MAX_SESSION_BYTES = 500_000_000  # Of a session's events, all of which its holder has in memory.
MAX_NESTING = 100  # Levels of a JSON value.
MAX_NAME = 200  # Characters in a session id, a step key or a person's name.
MAX_HISTORY = 10_000  # Messages that seed a session.
MAX_INBOX = 1000
"""The most commands that may wait in one session's inbox."""
MAX_CALLS = 256  # Tool calls in one reply.
MAX_DEPTH = 32  # Composites and subagents inside one another.
MAX_ATTEMPTS = 3  # Starts of one interrupted call that is safe to repeat.
MAX_CORRECTIONS = 2  # Times that an unusable answer is sent back, unless the agent names its `retries`.
MAX_PAUSES = 20  # Times that one reply is continued, where no budget counts them as steps.
MAX_ELICITATIONS = 50  # Questions that one call may stop to ask.
IN_PROCESS_SLEEP_SECONDS = 5.0  # Of a workflow's sleep. A longer one pauses the run.
TOOL_SEARCH_THRESHOLD = 40  # Tools that a model sees before it has to search for them.
REPEATS_WARNED = 3  # Identical calls with identical results, and nothing new between them.
REPEATS_STOPPED = 5
TOOL_TIMEOUT = 600.0  # Seconds, unless the tool names its own.
CANCEL_GRACE = 8.0  # Seconds that a tool or workflow has to end once it is cancelled.
REPLAY_TIMEOUT = 120.0  # Seconds that a resumed workflow may wait, outside its steps, before the next recorded one.
MAX_BUSY_ITERATIONS = 10_000  # Of the event loop, in a row, in which a workflow's own code holds back a step's result.
MAX_CRASHES = 4  # Starts of a hosted run in a row that get nothing done and record no end.
MAX_SIGNAL_CHARS = 1_000_000  # Of one signal's value, as JSON.
MAX_QUEUED_SIGNALS = 1000  # That one session keeps for later waits.
SIGNAL_RETENTION_DAYS = 30  # For which a signal that nothing waits for is kept.
MAX_BACKGROUND_CALLS = 100  # That are pending in one conversation.
MAX_RETRIES = 20  # That a tool may name.
RETRY_DELAY = 0.5  # Seconds before a tool's first retry, at most. It doubles with each.
RETRY_DELAY_CAP = 30.0
MAX_STEP_CHANGES = 5  # Times that one step is made again because it differs from its record.
