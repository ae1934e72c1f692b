"""Where each number in docs/limits.md comes from.

To add a row there, add one here, with the sources of the numbers in its column "Limit", in their order.
A source is "module: CONSTANT, CONSTANT", where any expression may stand for a constant, or one of the classes below.
A row also needs a trial in a file trials_of_AREA.py, or a place in NOT_TRIED in sweep.py.
"""

from typing import NamedTuple


class Written(NamedTuple):
    """A number that no Python constant holds. It is the first group of the pattern, in a file of the package."""

    file: str
    pattern: str
    plus: int = 0


class Same(NamedTuple):
    """Two constants that the document gives as one number."""

    first: str
    second: str


class Given(NamedTuple):
    """A number that is not in this project's source."""

    why: str


TOOL_NAME = Written("core/tools.py", r"LEGAL_NAME = .*\{0,(\d+)", plus=1)
LAB = "channels/http/lab/static"

SOURCES = {
    "Runs: A goal or message": ["core.limits: MAX_TEXT"],
    "Runs: A goal, message or result, as the model sees it": ["core.limits: PAGE"],
    "Runs: Images and PDFs in one message": ["core.limits: MAX_FILES, MAX_FILE_BYTES"],
    "Runs: The events of one session": ["core.limits: MAX_SESSION_BYTES"],
    "Runs: Messages waiting for one session": ["core.limits: MAX_INBOX"],
    "Runs: A session id, step key, user, approver, or reason for erasing": ["core.limits: MAX_NAME"],
    "Runs: Calls in one reply": ["core.limits: MAX_CALLS"],
    "Runs: Workflows, scripts and subagents inside one another": ["core.limits: MAX_DEPTH"],
    "Runs: Unusable answers in a row; identical calls with identical results": [
        "core.limits: MAX_CORRECTIONS + 1, REPEATS_STOPPED"
    ],
    "Runs: Starts of an interrupted call that is safe to repeat": ["core.limits: MAX_ATTEMPTS"],
    "Runs: Requests in a row that overflow the model's window": ["orchestration.compaction: MAX_OVERFLOWS"],
    "Runs: Starts of a hosted run in a row whose process stops before any progress": ["core.limits: MAX_CRASHES"],
    "Runs: Time for a tool or workflow to end once it is cancelled": ["core.limits: CANCEL_GRACE"],
    "Runs: A resumed workflow's wait, outside its steps, before its next recorded step": [
        "core.limits: REPLAY_TIMEOUT"
    ],
    "Runs: Iterations of the event loop in a row in which a workflow's own code is busy": [
        "core.limits: MAX_BUSY_ITERATIONS"
    ],
    "Runs: A summary of old rounds": ["orchestration.summaries: MAX_LENGTH"],
    "Tools: A name": [TOOL_NAME],
    "Tools: A call's arguments or result": ["core.limits: MAX_TEXT, MAX_NESTING"],
    "Tools: JSON in a reply from an MCP server or a remote agent": [
        "capabilities.reply_limits: MAX_VALUES, MAX_CONTAINERS"
    ],
    "Tools: A call's time": ["core.limits: TOOL_TIMEOUT"],
    "Tools: Exceptions that are linked to the one that a write raised": [
        "governance.ambiguous_errors: MAX_LINKED_ERRORS"
    ],
    "Tools: Questions that one call stops to ask": ["core.limits: MAX_INQUIRIES"],
    "Tools: A todo list; the options of `ask_user`": ["capabilities.meta: MAX_TODOS, MAX_TODO_TEXT, MAX_OPTIONS"],
    "Tools: An expression for `calculate`": [
        "capabilities.calculator: MAX_LENGTH, MAX_LEVELS, MAX_DIGITS, MAX_EXPONENT"
    ],
    "Tools: A query or description in tool search": [
        "capabilities.ranking: MAX_TEXT, MAX_CLAUSES",
        "foundation.keywords: MAX_WORDS",
    ],
    "Models: A response": ["foundation.models.transport.body: MAX_REPLY"],
    "Models: A server's silence": [
        Written("foundation/models/catalogue.py", r"timeout: .* = (\d+)"),
        Written("foundation/models/providers.toml", r"timeout = (\d+)"),
        Written("foundation/models/transport/http.py", r"sock_connect=min\((\d+)"),
    ],
    "Models: A key function, or fetching a cloud's credentials": ["foundation.models.account: CREDENTIAL_TIMEOUT"],
    "Models: Rotating keys and tokens that a process redacts": ["foundation.kept_secrets: PERMANENT, RECENT"],
    "Models: A server's `Retry-After`": ["foundation.models.chain: MAX_WAIT"],
    "Models: An image that has to be scaled": ["foundation.models.images: MAX_PIXELS"],
    "Models: Changed requests after one refusal": ["foundation.models.remote: MAX_RECOVERIES"],
    "Models: Continuations of one paused reply, without an agent": ["core.limits: MAX_PAUSES"],
    "Models: The readable result of a provider's own tool": ["foundation.models.reading.draft: MAX_SERVER_RESULT"],
    "Models: Asking Ollama for its context window": ["foundation.models.ollama: LOAD_TIMEOUT, TIMEOUT, MAX_RESPONSE"],
    "Embedded model: The conversation": ["foundation.models.local.reports: WINDOW"],
    "Embedded model: One reply": ["foundation.models.local.provider: MAX_OUTPUT"],
    "Embedded model: A thought; calls in one reply": [
        "foundation.models.local.grammar: MAX_THOUGHT",
        Given("The grammar has one call."),
    ],
    "Embeddings: One call": ["foundation.embeddings.embedder: MAX_TEXTS, MAX_CHARACTERS"],
    "Embeddings: A text, for the default local model": [Given("The model's tokenizer sets it.")],
    "Strategies: A script's computing, and its sleeping": ["capabilities.code: default(Code, 'seconds')"],
    "Strategies: A script's memory, printing and calls": [
        "capabilities.code: default(Code, 'megabytes')",
        "capabilities.code.limits: MAX_PRINTED",
        "capabilities.code: default(Code, 'calls')",
    ],
    "Strategies: The arguments and results of a script's calls": ["capabilities.code.limits: MAX_CALL_DATA"],
    "Strategies: A script's reads at once": ["capabilities.code.limits: MAX_PARALLEL_READS"],
    "Strategies: A script's text": ["capabilities.code.limits: MAX_CODE"],
    "Strategies: Your own `seconds`, `megabytes` and `calls`; `breadth` and `rounds` of research": [
        "capabilities.code.limits: MAX_LIMIT",
        Written("orchestration/strategies/research/workflow.py", r"number <= (\d+)"),
    ],
    "Strategies: A prompt that a plan or research writes": ["orchestration.strategies.briefing: MAX_ROOM"],
    "Strategies: A plan": ["orchestration.strategies.plan: MAX_STEPS"],
    "Strategies: One result, as a source for research": ["orchestration.strategies.research.sources: MAX_SOURCE"],
    "Strategies: Rounds of a graph": ["orchestration.graph: default(Graph, 'limit')"],
    "FlowGram: A document": ["orchestration.flowgram.document: MAX_BYTES, MAX_NODES, MAX_EDGES, MAX_LOOPS, MAX_ID"],
    "FlowGram: One run": ["orchestration.flowgram.walk: MAX_RUNS", "orchestration.flowgram.variables: MAX_BYTES"],
    "FlowGram: A script": ["foundation.javascript.running: SECONDS, PATIENCE, MEMORY, STACK", "core.limits: MAX_TEXT"],
    "FlowGram: Scripts at once": ["foundation.javascript.running: MAX_PROCESSES"],
    "FlowGram: A response": ["capabilities.web.sending: MAX_BYTES", "capabilities.web.download: MAX_REDIRECTS"],
    "FlowGram: An http node's `timeout` and `retryTimes`": [
        "orchestration.flowgram.http: MAX_SECONDS, MAX_RETRIES, DEFAULT_SECONDS"
    ],
    "FlowGram: Keys in a server's memory": ["channels.flowgram.tasks: MAX_KEPT, MAX_KEY_BYTES"],
    "Files: A file that is read, written or searched": [
        "capabilities.workspace.disk: MAX_FILE",
        "capabilities.workspace.files: MAX_IMAGE",
    ],
    "Files: A path; a glob; a pattern for `grep`": [
        "capabilities.workspace.boundary: MAX_PATH",
        "capabilities.workspace.wildcards: MAX_PATTERN, MAX_ALTERNATIVES",
        "capabilities.workspace.search: MAX_REGEX",
    ],
    "Files: Matches that one edit replaces": ["capabilities.workspace.text: MAX_REPLACED"],
    "Files: A patch": [
        "capabilities.workspace.diffs: MAX_FILES, MAX_HUNKS",
        "capabilities.workspace.hunks: MAX_SEARCHED / 1000",
    ],
    "Files: A listing, or a search's results": [
        Same("capabilities.workspace.listing: MAX_LISTED", "capabilities.workspace.search: MAX_RESULTS"),
        "capabilities.workspace.search: MAX_WIDTH, MAX_OUTPUT, MAX_CONTEXT, MAX_PATHS",
    ],
    "Files: Time to search": [
        "capabilities.workspace.tree: LISTING_SECONDS",
        "capabilities.workspace.search: SEARCH_SECONDS, FILE_SECONDS",
    ],
    "Shell: A command, or input to a process": ["capabilities.shell.toolset: MAX_COMMAND"],
    "Shell: A command, as rules read it": ["governance.commands: MAX_READ, MAX_PIPES, MAX_WRAPPED"],
    "Shell: A command's time": ["capabilities.shell.toolset: default(Shell._shell, 'timeout'), MAX_SECONDS"],
    "Shell: Output since it was last read": ["capabilities.shell.process: HEAD, TAIL"],
    "Shell: Background processes of a session": ["capabilities.shell.toolset: MAX_RUNNING, MAX_KEPT"],
    "Shell: Guarded files; folders that are searched for them": [
        "capabilities.shell.guarding: MAX_GUARDED",
        "capabilities.workspace.survey: MAX_FOLDERS",
    ],
    "Rewind: A file": ["capabilities.checkpoints.states: MAX_FILE"],
    "Rewind: A folder, without what is ignored": ["capabilities.checkpoints.snapshots: MAX_FILES, MAX_BYTES"],
    "MCP client: Starting, and listing tools": ["capabilities.mcp.toolset: STARTUP_SECONDS, SIGN_IN_SECONDS"],
    "MCP client: Listing prompts, and listing resources": ["capabilities.mcp.connection: EXTRAS_SECONDS"],
    "MCP client: Tools, resources or prompts of one server": ["capabilities.mcp.connection: MAX_LISTED"],
    "MCP client: A description, or a server's instructions": [
        Same("capabilities.mcp.offers: MAX_DESCRIPTION", "capabilities.mcp.instructions: MAX_INSTRUCTIONS")
    ],
    "MCP client: One message": ["capabilities.mcp.decoding: MAX_MESSAGE", "capabilities.mcp.stdio: MAX_LINES"],
    "MCP client: Connections to one server": ["capabilities.mcp.pool: MAX_CONNECTIONS, MAX_PER_USER"],
    "MCP client: A `headers` function": ["capabilities.mcp.headers: MAX_HEADERS"],
    "MCP client: Times that a server asks to be called again, with no question": ["capabilities.mcp.calls: MAX_ROUNDS"],
    "MCP client: Calls that wait for people on one older server": ["capabilities.mcp.calls: MAX_PARKED"],
    "MCP server: An HTTP request": ["channels.mcp_server.transports: MAX_REQUEST"],
    "MCP server: A message on stdio": ["channels.stdio_limits: MAX_LINE"],
    "MCP server: JSON in a message": ["channels.stdio_limits: MAX_VALUES"],
    "MCP server: Memory that all open HTTP requests hold": ["channels.mcp_server.transports: SERVER_QUOTA"],
    "MCP server: A handshake's wait for the instructions of servers behind it": [
        "channels.mcp_server.server: INSTRUCTIONS_SECONDS"
    ],
    "MCP server: Time to answer a question": ["channels.mcp_server.server: STATE_SECONDS"],
    "Skills: A skill's or agent's file": [
        "foundation.user_files: MAX_BYTES",
        "foundation.front_matter: MAX_HEADER",
        Same("capabilities.skills.finding: MAX_NAME", "config.agent_files: MAX_NAME"),
    ],
    "Skills: A header's values": ["foundation.front_matter: MAX_NESTING"],
    "Skills: Skills; agents": ["capabilities.skills.finding: MAX_SKILLS", "config.agent_files: MAX_AGENTS"],
    "Skills: The search of one folder": ["foundation.user_files: MAX_DEPTH, MAX_ENTRIES"],
    "Skills: Descriptions, as the model sees them": [
        Same("foundation.menus: WIDEST", "capabilities.skills.finding: MAX_DESCRIPTION"),
        "foundation.menus: BUDGET, NARROWEST",
    ],
    "Skills: Names under `tools`": ["config.tool_names: MAX_NAMES"],
    "Skills: A skill's other files": [
        "capabilities.skills.toolset: MAX_LISTED",
        "capabilities.workspace.disk: MAX_FILE",
    ],
    "Skills: An `AGENTS.md`": ["config.folder: MAX_GUIDANCE"],
    "Knowledge: Files and folders in the folder": ["capabilities.knowledge.folder: MAX_ENTRIES"],
    "Knowledge: A file": ["capabilities.knowledge.folder: MAX_BYTES", "foundation.documents.section: MAX_CHARACTERS"],
    "Knowledge: A PDF; a Word file; a CSV cell": [
        "foundation.documents.office: MAX_PAGES, MAX_UNPACKED",
        "foundation.documents.data: csv.field_size_limit()",
    ],
    "Knowledge: Parts of a file": [
        "foundation.documents.section: MAX_PARTS",
        "foundation.documents.prose: MAX_TAGS",
        "foundation.documents.office: MAX_XML_NODES",
    ],
    "Knowledge: Reading a PDF": ["foundation.documents.pdf_worker: MAX_PAGE_SECONDS, MAX_SECONDS, MAX_MEMORY"],
    "Knowledge: A query; its `limit`": [
        "capabilities.knowledge.toolset: MAX_QUERY",
        "capabilities.knowledge.retrieval: MAX_RESULTS",
    ],
    "Knowledge: Keywords in a query": ["foundation.keywords: MAX_WORDS"],
    "Knowledge: A query and a passage together, for reranking": ["foundation.reranker: MAX_TOKENS"],
    "Knowledge: Another process's lock on the index": ["foundation.stores.sqlite_knowledge: BUSY_SECONDS"],
    "Memory: A note or a query; notes in one `recall`": ["capabilities.memory.toolset: MAX_NOTE, MAX_RECALLED"],
    "Memory: Words of a query, or characters and pairs": ["capabilities.memory.ranking: MAX_WORDS"],
    "Memory: One user's notes": ["core.notes: MAX_NOTES"],
    "Web: A call, with its redirects and conversion": [
        "capabilities.web.toolset: TIMEOUT",
        "capabilities.web.download: MAX_REDIRECTS",
    ],
    "Web: A response, after decompression": ["capabilities.web.download: MAX_BYTES"],
    "Web: A page's text": ["capabilities.web.convert: MAX_CHARACTERS"],
    "Web: A URL; a query": ["capabilities.web.download: MAX_URL", "capabilities.web.searxng: MAX_QUERY"],
    "Web: Conversions": ["capabilities.web.reading: MAX_PROCESSES", "capabilities.web.convert: MAX_MEMORY"],
    "Web: Search results": ["capabilities.web.searxng: MAX_RESULTS, MAX_SNIPPET"],
    "Configuration: `tierline.toml`": ["config.file: MAX_BYTES"],
    "Configuration: Tables and lists in it, or in a file of eval cases; the parts of a dotted key": [
        "config.toml_text: MAX_TABLES, MAX_NESTING"
    ],
    "Configuration: An MCP file": ["config.mcp_files: MAX_BYTES", "config.servers: MAX_SERVERS"],
    "Configuration: Servers in all": ["config.servers: MAX_SERVERS"],
    "Configuration: A server's name; its env file": ["config.mcp_files: MAX_NAME", "foundation.user_files: MAX_BYTES"],
    "Policy: Rules": ["governance.policy: MAX_RULES"],
    "Policy: A condition": ["governance.conditions: MAX_LENGTH, MAX_DEPTH"],
    "Policy: An example, or a call to explain": ["governance.arguments: MAX_CALL"],
    "Policy: A glob; a path in a call": ["governance.paths: MAX_PATH"],
    "Policy: `expires`": ["governance.rule: MAX_EXPIRY"],
    "Policy: Words of a message or result that vouch in the quiet mode": ["governance.evidence: MAX_WORDS"],
    "Terminal: Files by `@` in a message": ["core.limits: MAX_FILES", "channels.terminal.mentions: MAX_BYTES"],
    "Terminal: A Markdown block": ["channels.terminal.markdown: OPEN"],
    "Terminal: The span of a change": ["channels.terminal.diffs: COMPARED"],
    "Terminal: Ctrl-O": ["channels.terminal.chat: EXPANDED"],
    "Terminal: The history; a message in it": ["channels.terminal.history: MAX_BYTES, MAX_ENTRY"],
    "Editors: A diff, before and after together": ["channels.acp.calls: MAX_DIFF"],
    "Editors: A call's output": ["channels.acp.transcript: MAX_LIVE", "core.limits: PAGE"],
    "Editors: A message from the editor": ["channels.stdio_limits: MAX_LINE", "channels.acp.transport: MAX_VALUES"],
    "Editors: Conversations of a folder": ["channels.acp.server: MAX_LISTED"],
    "Editors: Option buttons": ["channels.acp.asking: MAX_BUTTONS"],
    "Service: A request's body, on any route": ["channels.http.gate: MAX_BODY", "channels.asgi_limits: BODY_SECONDS"],
    "Service: JSON in a request": ["channels.json_limits: MAX_VALUES, MAX_LEVELS, MAX_LONG_DIGITS, MAX_TEXT_VALUES"],
    "Service: One user's requests, in each process": [
        "channels.http: REQUESTS_PER_MINUTE",
        "channels.http.gate: MAX_OPEN, ADMINS_SHARE",
    ],
    "Service: Memory that one user's open requests hold": [
        "channels.http.gate: QUOTA_BYTES, ADMINS_SHARE",
        "channels.memory_quota: FREE_BYTES",
    ],
    "Service: One user's large replies that are still unread": ["channels.memory_quota: QUOTA_BYTES // 2"],
    "Service: A client that reads nothing of its reply": ["channels.asgi_limits: STALL_SECONDS, CROWDED_STALL_SECONDS"],
    "Service: A page of sessions; tools in `without`; a caller's roles": [
        Written("channels/http/sessions.py", r"limit: .*?le=(\d+)"),
        "channels.hub.hub: MAX_WITHOUT",
        "channels.hub.callers: MAX_ROLES",
    ],
    "Service: Runs at once in a process": ["channels.hub.engine: MAX_RUNS"],
    "Service: What waits for one reader": ["channels.hub.following: MAX_BEHIND, MAX_TEXT_BEHIND"],
    "Service: The inbox": ["channels.hub.inbox: MAX_SESSIONS"],
    "Service: The access file; an issuer's keys; a JWT": [
        "channels.http.access_file: MAX_BYTES",
        "channels.http.oidc: MAX_DOCUMENT, MAX_TOKEN",
    ],
    "Lab: Items of a chat": [Written(f"{LAB}/chat.js", r"PAGE = (\d+)")],
    "Lab: Markdown": [
        Written(f"{LAB}/markdown.js", r"LONGEST = (\w+)"),
        Written(f"{LAB}/markdown.js", r"DEEPEST = (\d+)"),
    ],
    "Lab: Open questions": [
        Written(f"{LAB}/chat.js", r"MOST_QUESTIONS = (\d+)"),
        Written(f"{LAB}/inbox.js", r"MOST = (\d+)"),
    ],
    "AG-UI: New messages in one run": ["channels.http.agui.reading: MAX_NEW"],
    "AG-UI: Nesting of the input": [Given("Pydantic's parser sets it.")],
    "AG-UI: A tool's result": ["core.limits: PAGE"],
    "A2A: A remote card": [
        "capabilities.a2a.link: MAX_CARD",
        "capabilities.a2a.toolset: CARD_SECONDS, MAX_DESCRIPTION",
    ],
    "A2A: A remote response or stream": ["capabilities.a2a.link: MAX_RESPONSE"],
    "A2A: A remote question": ["capabilities.a2a.questions: MAX_QUESTION"],
    "A2A: An outage during a remote task": ["capabilities.a2a.calls: OUTAGE_SECONDS"],
    "A2A: Sessions that `ListTasks` reads without a `contextId`": ["channels.a2a.desk: MAX_LISTED"],
    "A2A: A page of `ListTasks`": [
        "channels.a2a.handler: DEFAULT_LIST_TASKS_PAGE_SIZE",
        Given("The A2A SDK sets it."),
        "channels.a2a.handler: MAX_PAGE_BYTES",
    ],
    "A2A: A request to the server; its id": ["channels.a2a.request_limits: MAX_VALUES, MAX_ID"],
    "A2A: A data part that the server sends": ["capabilities.a2a.parts: _DEPTH, _EXACT"],
    "Telegram: A message": ["channels.chat.pages: MAX_UNITS"],
    "Telegram: A reply": ["channels.chat.posts: MAX_PAGES"],
    "Telegram: A question": ["channels.chat.cards: MAX_PAGES, round(MAX_PAGES * (MAX_UNITS - _ROOM), -3)"],
    "Telegram: Questions that `/inbox` shows": ["channels.chat.bot: MAX_INBOX"],
    "Telegram: Option buttons": ["channels.chat.cards: MAX_OPTIONS"],
    "Telegram: Messages and edits": ["channels.chat.bot_api: 1 / Pace().chat, 60 / Pace().group, 1 / Pace().overall"],
    "Telegram: Conversations of one bot": ["core.notes: MAX_NOTES"],
    "SQLite: Another process's lock on the store": ["foundation.stores.sqlite_file: BUSY_SECONDS"],
    "SQLite: The wait for that lock, to release a session": ["foundation.stores.sqlite: BRIEF_PATIENCE"],
    "Postgres: Connections": ["foundation.stores.postgres.database: POOL + 1, POOL"],
    "Postgres: A failover or an outage": ["foundation.stores.postgres.database: PATIENCE, FIRST_PATIENCE"],
    "Postgres: One statement": ["foundation.stores.postgres.database: PATIENCE"],
    "Postgres: One append, which is a whole session in a copy or an import": [Given("Postgres sets it.")],
    "Postgres: Live events that a process has not yet sent": ["foundation.stores.postgres.news: MAX_WAITING"],
    "Ledger: Past days of spending that an account keeps": ["foundation.stores.ledger_rules: KEPT_DAYS"],
    "Ledger: The wait for a rate by the minute, after the clock steps back": [
        Given("It is twice the minute of a rate.")
    ],
    "Fleet: A worker's runs of each agent at once": [
        Written("channels/cli/fleet.py", r'"--slots".*default=(\w+)'),
        Written("channels/cli/fleet.py", r'"--slots".*IntRange\(1, (\w+)'),
    ],
    "Fleet: A schedule's name": [TOOL_NAME],
    "Audit: An exported file, to import or replay": ["foundation.stores.archive: MAX_BYTES"],
    "Audit: The key of the heads": ["governance.audit.heads: MIN_KEY, MAX_KEY"],
    "Telemetry: Content in a span": ["governance.telemetry.conventions: MAX_MESSAGES, MAX_TEXT"],
    "Telemetry: The wait for the last batches, at exit": ["governance.telemetry.exporting: LINGER"],
    "Replay: The wait for a recorded step that no longer comes": [
        "testing.replay.playback: PATIENCE, PATIENCE * STANDSTILL"
    ],
    "Replay: A diff": ["testing.replay.differences: MAX_LINES, MAX_WIDTH"],
    "Evals: A file of cases, or one that is checked; `calls` in a case": ["testing.evals.cases: MAX_BYTES, MAX_CALLS"],
    "Evals: The `[defaults]`, times the number of cases": ["testing.evals.cases: MAX_DEFAULTS"],
    "Evals: Attempts: at a case, in a run, and at once": [
        Written("channels/cli/evaluating.py", r'"--repeat".*IntRange\(1, (\w+)'),
        "channels.cli.evaluating: MAX_ATTEMPTS",
        Written("channels/cli/evaluating.py", r'"--jobs".*IntRange\(1, (\w+)'),
    ],
    "Evals: Resumes in one trial of `crash_test`": ["testing.crashes.trials: MAX_RESUMES"],
    "Evals: A file of results": ["testing.evals.results: MAX_BYTES"],
    "Evals: A result": ["testing.evals.running: MAX_OUTPUT, MAX_FAILURES"],
    "Evals: What a judge is shown": ["testing.evals.judging: MAX_CALLS, MAX_ANSWER"],
}

# Constants that are named as limits, and need no row.
UNDOCUMENTED = {
    "It shortens a message, a hint or a list of suggestions": [
        "capabilities.checkpoints.restoring: MAX_NAMED",
        "capabilities.code.stubs: MAX_LEVELS, MAX_TYPE",
        "capabilities.knowledge.toolset: MAX_WARNINGS",
        "capabilities.mcp.schemas: MAX_FAULTS",
        "capabilities.workspace.hints: MAX_SHOWN, MAX_WIDTH, MAX_COMPARED",
        "capabilities.workspace.listing: MAX_HINTED",
        "channels.acp.transport: MAX_FAULTS, MAX_TEXT",
        "channels.asgi_limits: MAX_ERROR",
        "channels.chat.bot: MAX_STRANGERS",
        "channels.chat.bot_api: MAX_TOAST",
        "channels.chat.conversation: MAX_NOTICES",
        "channels.cli.completing: MAX_OFFERED",
        "channels.cli.rewinding: MAX_LISTED",
        "channels.http.agui.subagents: MAX_DESCRIPTION",
        "channels.http.bodies: MAX_FAULTS",
        "channels.http.oidc_claims: MAX_QUOTED",
        "channels.terminal.completion: MAX_OFFERED",
        "config.project: MAX_WARNINGS",
        "config.trust: MAX_SHOWN",
        "foundation.models.transport.faults: MAX_ERROR",
        "orchestration.flowgram.document: MAX_PROBLEMS",
        "orchestration.summaries: MAX_UNKNOWN",
        "testing.replay.differences: MAX_COMPARED",
    ],
    "It is the size of a cache or a page, so nothing is lost past it": [
        "capabilities.code.variables: MAX_CACHED, MAX_DUMPS",
        "capabilities.ranking: MAX_CACHED",
        "channels.hub.folds: MAX_WEIGHT",
        "foundation.stores.postgres.news: MAX_STREAMS",
    ],
    "It is the longest pause between attempts": [
        "capabilities.a2a.calls: MAX_PAUSE",
        "capabilities.mcp.client: MAX_REST",
        "capabilities.mcp.connection: MAX_LISTEN_REST",
        "channels.chat.bot_api: MAX_BACKOFF",
        "foundation.models.chain: MAX_REST",
    ],
    "It tunes a guess or a search": [
        "capabilities.citations: MAX_SPAN",
        "config.workbench: MAX_SEARCHED",
        "foundation.documents.prose: MAX_HEADING",
        "governance.evidence: MAX_TITLE",
        "testing.crashes.outside_effects: MAX_OBJECTS, MAX_COMPARED",
    ],
    "It is a setting that is sent to a model": [
        "foundation.doctor.probes: MAX_OUTPUT, MAX_EMBEDDED_OUTPUT",
        "foundation.models.protocols.anthropic: MAX_TOKENS",
        "foundation.models.protocols.dialect: MAX_SERVER_TOOL_USES",
    ],
    "Only damaged or contrived input reaches it": [
        "capabilities.web.convert: MAX_SECONDS",
        "capabilities.web.searxng: MAX_CONTAINERS",
        "channels.http.bodies: MAX_SEQ",
        "foundation.stores.archive: MAX_HEADER",
        "foundation.stores.postgres.knowledge: MAX_WORD",
        "governance.arguments: MAX_REFERENCES",
        "governance.audit.heads: MAX_LINE",
    ],
}
