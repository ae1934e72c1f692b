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
    "Runs: A goal, message or result, as the model sees it": ["core.limits: MAX_RESULT_CHARS"],
    "Runs: A user's message to the coding agent, as the model sees it": [
        "core.limits: MAX_LONG_INPUT_CHARS, ASSUMED_WINDOW"
    ],
    "Runs: Files in one message": ["core.limits: MAX_FILES, MAX_FILE_BYTES"],
    "Runs: The events of one session": ["core.limits: MAX_SESSION_BYTES"],
    "Runs: A history that seeds a session": ["core.limits: MAX_HISTORY, MAX_TEXT"],
    "Runs: A hub's `deps_for`, `model_for` and `budget_for` together": [
        "channels.hub.session_settings: SETTINGS_TIMEOUT"
    ],
    "Admin: Sessions in one listing": ["orchestration.admin.admin: MAX_LISTED_SESSIONS"],
    "OpenAPI: A document": ["capabilities.openapi.document: MAX_DOCUMENT"],
    "OpenAPI: References in a row": ["capabilities.openapi.document: MAX_REFERENCE_CHAIN"],
    "OpenAPI: One tool's schema": ["capabilities.openapi.schemas: MAX_SCHEMA"],
    "OpenAPI: An operation's description": ["capabilities.openapi.operations: MAX_DESCRIPTION"],
    "OpenAPI: A response": ["capabilities.web.http_request: MAX_BYTES"],
    "OpenAPI: A read of server-sent events": ["capabilities.openapi.client: MAX_STREAM_SECONDS"],
    "Service: A notification's callback or webhook; the wait before the next try": [
        "channels.hub.notifier: CALLBACK_SECONDS, LONGEST_RETRY_SECONDS"
    ],
    "Policy: Arithmetic on a `Decimal` in a condition": [
        Written("governance/policy/conditions.py", r"Context\(prec=(\d+)")
    ],
    "Runs: Messages waiting for one session": ["core.limits: MAX_INBOX"],
    "Mailbox: One tenant's signals that no session has taken, and that have not expired": [
        "core.signals: MAX_MAILBOX_SIGNALS, MAX_MAILBOX_BYTES"
    ],
    "Runs: A session id, step key, user, approver, or reason for erasing": ["core.limits: MAX_NAME"],
    "Runs: Calls in one reply": ["core.limits: MAX_CALLS"],
    "Runs: Workflows, scripts and subagents inside one another": ["core.limits: MAX_DEPTH"],
    "Runs: Unusable answers in a row; identical calls with identical results": [
        "core.limits: MAX_CORRECTIONS + 1, REPEATS_STOPPED"
    ],
    "Runs: Starts of an interrupted call that is safe to repeat": ["core.limits: MAX_ATTEMPTS"],
    "Runs: Requests in a row that overflow the model's window": ["orchestration.kernel.compaction: MAX_OVERFLOWS"],
    "Runs: Starts of a hosted run in a row whose process stops before any progress": ["core.limits: MAX_CRASHES"],
    "Runs: Time for a tool or workflow to end once it is cancelled": ["core.limits: CANCEL_GRACE"],
    "Runs: A resumed workflow's wait, outside its steps, before its next recorded step": [
        "core.limits: REPLAY_TIMEOUT",
        "orchestration.workflows.replay: LOCK_WAIT_SECONDS",
    ],
    "Runs: Times that one step is made again because it differs from its record": ["core.limits: MAX_STEP_CHANGES"],
    "Runs: Background calls that are pending in one conversation": ["core.limits: MAX_BACKGROUND_CALLS"],
    "Runs: A signal's value": ["core.limits: MAX_SIGNAL_CHARS"],
    "Runs: Signals that one session keeps for later waits": ["core.limits: MAX_QUEUED_SIGNALS"],
    "Runs: Time for which a signal that nothing waits for is kept": ["core.limits: SIGNAL_RETENTION_DAYS * 86400"],
    "Runs: Time to find the type of a wait, for a signal's sender": ["orchestration.signal_check: TYPE_LOOKUP_SECONDS"],
    "Tools: Times that a call is retried; the wait between two attempts": ["core.limits: MAX_RETRIES, RETRY_DELAY_CAP"],
    "Runs: Iterations of the event loop in a row in which a workflow's own code is busy": [
        "core.limits: MAX_BUSY_ITERATIONS"
    ],
    "Runs: A summary of old rounds": ["orchestration.kernel.compaction: MAX_LENGTH"],
    "Tools: A name": [TOOL_NAME],
    "Tools: A call's arguments or result": ["core.limits: MAX_TEXT, MAX_NESTING"],
    "Tools: JSON in a reply from an MCP server or a remote agent": [
        "capabilities.remote_json_limits: MAX_VALUES, MAX_CONTAINERS"
    ],
    "Tools: A call's time": ["core.limits: TOOL_TIMEOUT"],
    "Tools: Exceptions that are linked to the one that a write raised": [
        "governance.ambiguous_errors: MAX_LINKED_ERRORS"
    ],
    "Tools: Questions that one call stops to ask": ["core.limits: MAX_ELICITATIONS"],
    "Tools: A todo list; the options of `ask_user`": [
        "capabilities.builtin.todos: MAX_TODOS, MAX_TODO_TEXT",
        "capabilities.builtin.ask_user: MAX_OPTIONS",
    ],
    "Tools: An expression for `calculate`": [
        "capabilities.builtin.calculator: MAX_LENGTH, MAX_LEVELS, MAX_DIGITS, MAX_EXPONENT"
    ],
    "Tools: A query or description in tool search": [
        "capabilities.tool_index: MAX_TEXT, MAX_CLAUSES",
        "foundation.search.full_text: MAX_WORDS",
    ],
    "Models: A response": ["foundation.models.transport.response_body: MAX_REPLY"],
    "Models: A server's silence": [
        Written("foundation/models/providers/catalogue.py", r"timeout: .* = (\d+)"),
        Written("foundation/models/providers/providers.toml", r"timeout = (\d+)"),
        Written("foundation/models/transport/endpoint.py", r"sock_connect=min\((\d+)"),
    ],
    "Models: A key function, or fetching a cloud's credentials": [
        "foundation.models.providers.account: CREDENTIAL_TIMEOUT"
    ],
    "Models: Rotating keys and tokens that a process redacts": [
        "foundation.text.secret_registry: PERMANENT_SECRETS, RECENT_SECRETS"
    ],
    "Models: A server's `Retry-After`": ["foundation.models.retry: MAX_WAIT"],
    "Models: An image that has to be scaled": ["foundation.models.adaptation.images: MAX_PIXELS"],
    "Models: Changed requests after one refusal": ["foundation.models.http_model: MAX_RECOVERIES"],
    "Models: Continuations of one paused reply, without an agent": ["core.limits: MAX_PAUSES"],
    "Models: The readable result of a provider's own tool": [
        "foundation.models.parsing.reply_builder: MAX_SERVER_RESULT"
    ],
    "Models: Asking Ollama for its context window": [
        "foundation.models.adaptation.ollama: LOAD_TIMEOUT, TIMEOUT, MAX_RESPONSE"
    ],
    "Models: A key for `tierline login`": ["channels.cli.key_prompts: MAX_KEY_BYTES"],
    "Models: A local server's list of models, at the first start": [
        "foundation.models.providers.model_listing: MAX_LISTING_BYTES, LISTING_TIMEOUT",
        "channels.cli.first_start: MAX_OFFERED_MODELS",
    ],
    "Embedded model: The conversation": ["foundation.models.local.worker_messages: LOCAL_CONTEXT_WINDOW"],
    "Embedded model: One reply": ["foundation.models.local.backend: MAX_OUTPUT"],
    "Embedded model: A thought; calls in one reply": [
        "foundation.models.local.grammar: MAX_THOUGHT",
        Given("The grammar has one call."),
    ],
    "Embeddings: One call": ["foundation.search.embeddings.embedder: MAX_TEXTS, MAX_CHARACTERS"],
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
    "Strategies: A prompt that a plan or research writes": ["orchestration.strategies.prompts: MAX_ROOM"],
    "Strategies: A plan": ["orchestration.strategies.plan: MAX_STEPS"],
    "Strategies: One result, as a source for research": ["orchestration.strategies.research.sources: MAX_SOURCE"],
    "Strategies: Rounds of a graph": ["orchestration.workflows.graph: default(Graph, 'limit')"],
    "FlowGram: A document": [
        "orchestration.workflows.flowgram.document: MAX_BYTES, MAX_NODES, MAX_EDGES, MAX_LOOPS, MAX_ID"
    ],
    "FlowGram: One run": [
        "orchestration.workflows.flowgram.executor: MAX_RUNS",
        "orchestration.workflows.flowgram.variables: MAX_BYTES",
    ],
    "FlowGram: A script": [
        "foundation.javascript.runner: CPU_SECONDS, WALL_CLOCK_SECONDS, MEMORY_BYTES, STACK_BYTES",
        "core.limits: MAX_TEXT",
    ],
    "FlowGram: Scripts at once": ["foundation.javascript.runner: MAX_PROCESSES"],
    "FlowGram: A response": ["capabilities.web.http_request: MAX_BYTES", "capabilities.web.download: MAX_REDIRECTS"],
    "FlowGram: An http node's `timeout` and `retryTimes`": [
        "orchestration.workflows.flowgram.nodes.http: MAX_SECONDS, MAX_RETRIES, DEFAULT_SECONDS"
    ],
    "FlowGram: Keys in a server's memory": ["channels.flowgram.tasks: MAX_KEPT, MAX_KEY_BYTES"],
    "Files: A file that is read, written or searched": [
        "capabilities.workspace.disk: MAX_FILE",
        "capabilities.workspace.file_tools: MAX_IMAGE",
    ],
    "Files: A path; a glob; a pattern for `grep`": [
        "capabilities.workspace.access.boundary: MAX_PATH",
        "capabilities.workspace.search.globs: MAX_PATTERN, MAX_ALTERNATIVES",
        "capabilities.workspace.search.search_tools: MAX_REGEX",
    ],
    "Files: Matches that one edit replaces": ["capabilities.workspace.edit.write_plan: MAX_REPLACED"],
    "Files: A patch": [
        "capabilities.workspace.edit.patches: MAX_FILES, MAX_HUNKS",
        "capabilities.workspace.edit.patches: MAX_SEARCHED / 1000",
    ],
    "Files: A listing, or a search's results": [
        Same(
            "capabilities.workspace.folder_listing: MAX_LISTED",
            "capabilities.workspace.search.search_tools: MAX_RESULTS",
        ),
        "capabilities.workspace.search.search_tools: MAX_WIDTH, MAX_OUTPUT, MAX_CONTEXT, MAX_PATHS",
    ],
    "Files: Time to search": [
        "capabilities.workspace.search.git_files: LISTING_SECONDS",
        "capabilities.workspace.search.search_tools: SEARCH_SECONDS, FILE_SECONDS",
    ],
    "Files: A page of `read_file` in the coding agent": [
        "capabilities.workspace.numbered_lines: MAX_PAGE_CHARS, MAX_LINE_CHARS"
    ],
    "Files: The lines that an edit shows to the coding agent": [
        "capabilities.workspace.numbered_lines: MAX_CHANGE_ROWS, MAX_CHANGE_WIDTH"
    ],
    "Files: The repository, in the coding agent's prompt": [
        "coding.environment: MAX_COMMITS, MAX_STATUS_CHARS, MAX_QUOTED_CHARS",
        "foundation.system.git_summary: GIT_SUMMARY_SECONDS",
    ],
    "Shell: A command, or input to a process": ["capabilities.shell.toolset: MAX_COMMAND"],
    "Shell: A command, as rules read it": ["governance.policy.shell_parser: MAX_READ, MAX_PIPES, MAX_WRAPPED"],
    "Shell: A command's time": ["capabilities.shell.toolset: default(ShellTools._shell, 'timeout'), MAX_SECONDS"],
    "Shell: Output since it was last read": ["capabilities.shell.process: HEAD, TAIL"],
    "Shell: Long output, for the coding agent's model": ["capabilities.shell.process: MAX_KEPT_OUTPUT"],
    "Shell: Background processes of a session": ["capabilities.shell.toolset: MAX_RUNNING, MAX_KEPT"],
    "Shell: Guarded files; folders that are searched for them": [
        "capabilities.shell.path_guard: MAX_GUARDED",
        "capabilities.workspace.access.guarded_paths: MAX_FOLDERS",
    ],
    "Shell: Items in a command's `access`; a folder's path there": [
        "governance.policy.sandbox_access: MAX_ACCESS_ITEMS",
        "capabilities.shell.granted_folders: MAX_FOLDER_PATH",
    ],
    "Shell: Git's `config` or a rebase's list of steps, after a command with access to git": [
        "capabilities.shell.git.repository_guard: MAX_GIT_FILE"
    ],
    "Shell: A tracked secret that is compared with git's copy": ["capabilities.shell.git.hidden_files: MAX_COMPARED"],
    "Shell: Files that your git settings include, for a command with access to git": [
        "capabilities.shell.git.settings_copy: MAX_INCLUDED_SETTINGS"
    ],
    "Shell: A package manager's file of settings or certificates": [
        "foundation.sandboxes.package_managers: MAX_SETTINGS_FILE"
    ],
    "Shell: Ports of one process that are opened outside the sandbox; connections to them at once": [
        "foundation.sandboxes.port_forwarding: MAX_PORTS, MAX_CONNECTIONS"
    ],
    "Rewind: A file": ["capabilities.checkpoints.snapshots: MAX_FILE"],
    "Rewind: A folder, without what is ignored": ["capabilities.checkpoints.snapshots: MAX_FILES, MAX_BYTES"],
    "Rewind: Time for which a checkpoint is kept": [
        "capabilities.checkpoints.pruning: DEFAULT_DAYS * DAY_SECONDS, MISSING_FOLDER_DAYS * DAY_SECONDS"
    ],
    "MCP client: Starting, and listing tools": ["capabilities.mcp.toolset: STARTUP_SECONDS, SIGN_IN_SECONDS"],
    "MCP client: Listing prompts, and listing resources": ["capabilities.mcp.connections.connection: EXTRAS_SECONDS"],
    "MCP client: Tools, resources or prompts of one server": ["capabilities.mcp.connections.connection: MAX_LISTED"],
    "MCP client: A description, or a server's instructions": [
        Same("capabilities.mcp.tools: MAX_DESCRIPTION", "capabilities.mcp.instructions: MAX_INSTRUCTIONS")
    ],
    "MCP client: One message": [
        "capabilities.mcp.protocol.jsonrpc: MAX_MESSAGE",
        "capabilities.mcp.transports.stdio: MAX_LINES",
    ],
    "MCP client: Connections to one server": ["capabilities.mcp.connections.pool: MAX_CONNECTIONS, MAX_PER_USER"],
    "MCP client: A `headers` function": ["capabilities.mcp.headers: MAX_HEADERS"],
    "MCP client: Times that a server asks to be called again, with no question": [
        "capabilities.mcp.connections.tool_calls: MAX_ROUNDS"
    ],
    "MCP client: Calls that wait for people on one older server": [
        "capabilities.mcp.connections.tool_calls: MAX_PARKED"
    ],
    "MCP server: An HTTP request": ["channels.mcp_server.transports: MAX_REQUEST"],
    "MCP server: A message on stdio": ["channels.limits.stdio: MAX_LINE"],
    "MCP server: JSON in a message": ["channels.limits.stdio: MAX_VALUES"],
    "MCP server: Memory that all open HTTP requests hold": ["channels.mcp_server.transports: SERVER_QUOTA"],
    "MCP server: A handshake's wait for the instructions of servers behind it": [
        "channels.mcp_server.server: INSTRUCTIONS_SECONDS"
    ],
    "MCP server: Time to answer a question": ["channels.mcp_server.server: STATE_SECONDS"],
    "Skills: A skill's or agent's file": [
        "foundation.files.user_files: MAX_BYTES",
        "foundation.files.front_matter: MAX_HEADER",
        Same("capabilities.skills.discovery: MAX_NAME", "config.compat.agent_files: MAX_NAME"),
    ],
    "Skills: A header's values": ["foundation.files.front_matter: MAX_NESTING"],
    "Skills: Skills; agents": ["capabilities.skills.discovery: MAX_SKILLS", "config.compat.agent_files: MAX_AGENTS"],
    "Skills: The search of one folder": ["foundation.files.user_files: MAX_DEPTH, MAX_ENTRIES"],
    "Skills: Descriptions, as the model sees them": [
        Same("foundation.text.choice_list: MAX_DESCRIPTION_WIDTH", "capabilities.skills.discovery: MAX_DESCRIPTION"),
        "foundation.text.choice_list: DESCRIPTION_BUDGET, MIN_DESCRIPTION_WIDTH",
    ],
    "Skills: Names under `tools`": ["config.compat.tool_names: MAX_NAMES"],
    "Skills: A skill's other files": [
        "capabilities.skills.toolset: MAX_LISTED",
        "capabilities.workspace.disk: MAX_FILE",
    ],
    "Instructions: A file, such as `AGENTS.md`": ["config.instructions: MAX_INSTRUCTION_FILE"],
    "Instructions: All that are in the system prompt": ["config.instructions: MAX_INSTRUCTIONS, MAX_INSTRUCTION_FILES"],
    "Instructions: Imports inside one another": ["config.instructions: MAX_IMPORT_DEPTH"],
    "Hooks: Hooks in one file": ["config.compat.claude_hooks: MAX_HOOKS"],
    "Hooks: A hook's time": ["config.compat.claude_hooks: _DEFAULT_SECONDS, _DEFAULT_PROMPT_SECONDS, MAX_HOOK_SECONDS"],
    "Hooks: Output; a reason or context in it": ["coding.hook_runner: MAX_HOOK_OUTPUT, MAX_HOOK_TEXT"],
    "Hooks: Times that `Stop` hooks send the model back to work in one run": ["coding.hooks: MAX_STOP_BLOCKS"],
    "Hooks: The diff of what a hook did to an edited file": ["coding.hooks: MAX_SHOWN_CHANGE"],
    "Commands: Your own commands; a command's file; its description or hint": [
        "config.custom_commands: MAX_COMMANDS",
        "foundation.files.user_files: MAX_BYTES",
        "config.custom_commands: MAX_SUMMARY",
    ],
    "Commands: Arguments that are split into words, for a command's placeholders": [
        "config.custom_commands: MAX_SPLIT_CHARS"
    ],
    "Commands: Files in `/diff`": [
        "channels.slash.diff: MAX_DIFF_FILES",
        "foundation.system.git_changes: MAX_DIFFED_FILE",
    ],
    "Commands: Changed lines in `/diff`": [
        "channels.slash.diff: MAX_DIFF_LINES, MAX_FILE_DIFF_LINES, MAX_DIFF_COLUMNS"
    ],
    "Commands: The output of `!command`, for the model": ["channels.slash.user_shell: MAX_NOTED_OUTPUT"],
    "Commands: `/copy` with no clipboard program; a call's result in `/export`": [
        "channels.slash.transcript: MAX_TERMINAL_COPY, MAX_EXPORTED_RESULT"
    ],
    "Commands: A session's name": ["coding.session_names: MAX_SESSION_NAME"],
    "Command line: What is piped to `tierline -p`": ["channels.cli.standard_input: MAX_PIPED_BYTES"],
    "Command line: The file of `--output-schema`": ["coding.output_schema: MAX_SCHEMA_BYTES"],
    "Command line: The wait of `tierline -p GOAL` for a silent pipe that is no part of a pipeline": [
        "channels.cli.standard_input: SILENT_PIPE_SECONDS"
    ],
    "Knowledge: Files and folders in the folder": ["capabilities.knowledge.source_files: MAX_ENTRIES"],
    "Knowledge: A file": [
        "capabilities.knowledge.source_files: MAX_BYTES",
        "foundation.documents.section: MAX_CHARACTERS",
    ],
    "Knowledge: A PDF; a Word file; a CSV cell": [
        "foundation.documents.office: MAX_PAGES, MAX_UNPACKED",
        "foundation.documents.structured: csv.field_size_limit()",
    ],
    "Knowledge: Parts of a file": [
        "foundation.documents.section: MAX_PARTS",
        "foundation.documents.markup: MAX_TAGS",
        "foundation.documents.office: MAX_XML_NODES",
    ],
    "Knowledge: Reading a PDF": ["foundation.documents.pdf_worker: MAX_PAGE_SECONDS, MAX_SECONDS, MAX_MEMORY"],
    "Knowledge: A query; its `limit`": [
        "capabilities.knowledge.toolset: MAX_QUERY",
        "capabilities.knowledge.retrieval: MAX_RESULTS",
    ],
    "Knowledge: Keywords in a query": ["foundation.search.full_text: MAX_WORDS"],
    "Knowledge: A query and a passage together, for reranking": ["foundation.search.reranker: MAX_TOKENS"],
    "Knowledge: Another process's lock on the index": ["foundation.stores.sqlite.knowledge: BUSY_SECONDS"],
    "Memory: A note or a query; notes in one `recall`": ["capabilities.memory.toolset: MAX_NOTE, MAX_RECALLED"],
    "Memory: Words of a query, or characters and pairs": ["capabilities.memory.search: MAX_WORDS"],
    "Memory: One user's notes": ["core.memory: MAX_NOTES"],
    "Web: A call, with its redirects and conversion": [
        "capabilities.web.toolset: TIMEOUT",
        "capabilities.web.download: MAX_REDIRECTS",
    ],
    "Web: A response, after decompression": ["capabilities.web.download: MAX_BYTES"],
    "Web: A page's text": ["capabilities.web.convert: MAX_CHARACTERS"],
    "Web: A URL; a query": ["capabilities.web.download: MAX_URL", "capabilities.web.searxng: MAX_QUERY"],
    "Web: Conversions": ["capabilities.web.page_text: MAX_PROCESSES", "capabilities.web.convert: MAX_MEMORY"],
    "Web: Search results": ["capabilities.web.searxng: MAX_RESULTS, MAX_SNIPPET"],
    "Configuration: `tierline.toml`": ["config.tierline_toml: MAX_BYTES"],
    "Configuration: Tables and lists in it, or in a file of eval cases; the parts of a dotted key": [
        "config.toml_parser: MAX_TABLES, MAX_NESTING"
    ],
    "Configuration: An MCP file": ["config.compat.mcp_files: MAX_BYTES", "config.mcp_servers: MAX_SERVERS"],
    "Configuration: Servers in all": ["config.mcp_servers: MAX_SERVERS"],
    "Configuration: A server's name; its env file": [
        "config.compat.mcp_files: MAX_NAME",
        "foundation.files.user_files: MAX_BYTES",
    ],
    "Configuration: A settings file of Claude Code": [
        "config.compat.claude_settings: MAX_BYTES, MAX_BYTES_WITH_COMMENTS"
    ],
    "Configuration: Rules or folders in one list of that file; a rule": [
        "config.compat.claude_settings: MAX_ITEMS",
        "config.compat.claude_rules: MAX_RULE_CHARS",
    ],
    "Configuration: `~/.claude.json`": ["config.unused_files: MAX_CLAUDE_STATE_BYTES"],
    "Policy: Rules": ["governance.policy.policy: MAX_RULES"],
    "Policy: A condition": ["governance.policy.conditions: MAX_LENGTH, MAX_DEPTH"],
    "Policy: An example, or a call to explain": ["governance.policy.arguments: MAX_CALL"],
    "Policy: A glob; a path in a call": ["governance.policy.path_globs: MAX_PATH"],
    "Policy: `expires`": ["governance.policy.rule: MAX_EXPIRY"],
    "Policy: Words of a message or result that vouch in the quiet mode": ["governance.taint.provenance: MAX_WORDS"],
    "Terminal: Files by `@` in a message": ["core.limits: MAX_FILES, MAX_FILE_BYTES"],
    "Terminal: A text by `@`": ["channels.common.mention_text: MAX_READ_BYTES, MAX_START_CHARS"],
    "Terminal: A folder by `@`": ["channels.common.mention_text: MAX_LISTED"],
    "Terminal: A message in which an image's path needs no `@`": ["channels.common.image_paths: MAX_SEARCHED_CHARS"],
    "Terminal: An image from the clipboard": [
        "channels.terminal.input.clipboard: MAX_SIDE",
        "channels.terminal.ui.window: CLIPBOARD_SECONDS",
    ],
    "Terminal: A Markdown block": ["channels.terminal.output.markdown: OPEN_BLOCK_CHARS"],
    "Terminal: The span of a change": ["channels.common.diffs: COMPARED_LINES"],
    "Terminal: Ctrl-O": ["channels.terminal.app: EXPANDED_CHARS"],
    "Terminal: The history; a message in it": ["channels.terminal.input.history: MAX_BYTES, MAX_ENTRY"],
    "Editors: A diff, before and after together": ["channels.acp.tool_calls: MAX_DIFF"],
    "Editors: A call's output": ["channels.acp.renderer: MAX_LIVE", "core.limits: MAX_RESULT_CHARS"],
    "Editors: A message from the editor": ["channels.limits.stdio: MAX_LINE", "channels.acp.transport: MAX_VALUES"],
    "Editors: Conversations of a folder": ["channels.acp.server: MAX_LISTED"],
    "Editors: Option buttons": ["orchestration.views.question_view: MAX_SUGGESTIONS"],
    "Service: A request's body, on any route": [
        "channels.http.middleware: MAX_BODY",
        "channels.limits.asgi: BODY_SECONDS",
    ],
    "Service: JSON in a request": [
        "channels.limits.json_payload: MAX_VALUES, MAX_LEVELS, MAX_LONG_DIGITS, MAX_TEXT_VALUES"
    ],
    "Service: One user's requests, in each process": [
        "channels.http: REQUESTS_PER_MINUTE",
        "channels.http.middleware: MAX_OPEN, ADMIN_LIMIT_FACTOR",
    ],
    "Service: Memory that one user's open requests hold": [
        "channels.http.middleware: QUOTA_BYTES, ADMIN_LIMIT_FACTOR",
        "channels.limits.memory_quota: FREE_BYTES",
    ],
    "Service: One user's large replies that are still unread": ["channels.limits.memory_quota: QUOTA_BYTES // 2"],
    "Service: A client that reads nothing of its reply": ["channels.limits.asgi: STALL_SECONDS, CROWDED_STALL_SECONDS"],
    "Service: A page of sessions; tools in `without`; a caller's roles": [
        Written("channels/http/routes/sessions.py", r"limit: .*?le=(\d+)"),
        "channels.hub.hub: MAX_WITHOUT",
        "channels.hub.auth: MAX_ROLES",
    ],
    "Service: Runs at once in a process": ["channels.hub.engine: MAX_RUNS"],
    "Service: What waits for one reader": ["channels.hub.subscription: MAX_BEHIND, MAX_TEXT_BEHIND"],
    "Service: The inbox": ["channels.hub.question_inbox: MAX_SESSIONS"],
    "Service: The access file; an issuer's keys; a JWT": [
        "channels.http.auth.access_file: MAX_BYTES",
        "channels.http.auth.oidc: MAX_DOCUMENT, MAX_TOKEN",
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
    "AG-UI: New messages in one run": ["channels.http.agui.handler: MAX_NEW"],
    "AG-UI: Nesting of the input": [Given("Pydantic's parser sets it.")],
    "AG-UI: A tool's result": ["core.limits: MAX_RESULT_CHARS"],
    "A2A: A remote card": [
        "capabilities.a2a.client: MAX_CARD",
        "capabilities.a2a.toolset: CARD_SECONDS, MAX_DESCRIPTION",
    ],
    "A2A: A remote response or stream": ["capabilities.a2a.client: MAX_RESPONSE"],
    "A2A: A remote question": ["capabilities.a2a.remote_task: MAX_QUESTION"],
    "A2A: An outage during a remote task": ["capabilities.a2a.remote_task: OUTAGE_SECONDS"],
    "A2A: Sessions that `ListTasks` reads without a `contextId`": ["channels.a2a.task_service: MAX_LISTED"],
    "A2A: A page of `ListTasks`": [
        "channels.a2a.handler: DEFAULT_LIST_TASKS_PAGE_SIZE",
        Given("The A2A SDK sets it."),
        "channels.a2a.handler: MAX_PAGE_BYTES",
    ],
    "A2A: A request to the server; its id": ["channels.a2a.handler: MAX_VALUES, MAX_ID"],
    "A2A: A data part that the server sends": ["capabilities.a2a.parts: _DEPTH, _EXACT"],
    "Telegram: A message": ["channels.chat.telegram.bot_api: TelegramBotAPI.limits.message_length"],
    "Telegram: A reply": ["channels.chat.renderer: MAX_PAGES"],
    "Telegram: A question": ["channels.chat.questions: MAX_PAGES, round(MAX_PAGES * (4096 - OUTCOME_LENGTH), -3)"],
    "Telegram: Questions that `/inbox` shows": ["channels.chat.bot: MAX_INBOX"],
    "Telegram: Option buttons": ["orchestration.views.question_view: MAX_SUGGESTIONS"],
    "Telegram: Messages and edits": [
        "channels.chat.telegram.bot_api: 1 / TelegramRateLimits().chat, 60 / TelegramRateLimits().group, "
        "1 / TelegramRateLimits().overall"
    ],
    "Telegram: Conversations of one bot": ["core.memory: MAX_NOTES"],
    "SQLite: Another process's lock on the store": ["foundation.stores.sqlite.database_file: BUSY_SECONDS"],
    "SQLite: The wait for that lock, to release a session": ["foundation.stores.sqlite.store: SHORT_BUSY_SECONDS"],
    "Postgres: Connections": ["foundation.stores.postgres.pool: POOL_SIZE + 1, POOL_SIZE"],
    "Postgres: A failover or an outage": ["foundation.stores.postgres.pool: TIMEOUT_SECONDS, FIRST_CONNECT_SECONDS"],
    "Postgres: One statement": ["foundation.stores.postgres.pool: TIMEOUT_SECONDS"],
    "Postgres: One append, which is a whole session in a copy or an import": [Given("Postgres sets it.")],
    "Postgres: Live events that a process has not yet sent": ["foundation.stores.postgres.notifications: MAX_WAITING"],
    "Ledger: Past days of spending that an account keeps": ["foundation.stores.ledger_rules: KEPT_DAYS"],
    "Ledger: The wait for a rate by the minute, after the clock steps back": [
        Given("It is twice the minute of a rate.")
    ],
    "Fleet: A worker's runs of each agent at once": [
        Written("channels/cli/commands/worker.py", r'"--slots".*default=(\w+)'),
        Written("channels/cli/commands/worker.py", r'"--slots".*IntRange\(1, (\w+)'),
    ],
    "Fleet: A schedule's name": [TOOL_NAME],
    "Audit: An exported file, to import or replay": ["foundation.stores.archive: MAX_BYTES"],
    "Audit: The key of the heads": ["governance.audit.heads: MIN_KEY, MAX_KEY"],
    "Telemetry: Content in a span": ["governance.telemetry.conventions: MAX_MESSAGES, MAX_TEXT"],
    "Telemetry: The wait for the last batches, at exit": ["governance.telemetry.exporters: SHUTDOWN_SECONDS"],
    "Replay: The wait for a recorded step that no longer comes": [
        "testing.replay.runner: STALL_SECONDS, STALL_SECONDS * MAX_STALLS"
    ],
    "Deploy check: The time for one session": ["orchestration.deploy_check.session_check: DRY_RUN_SECONDS"],
    "Deploy check: Placeholders in a row in one workflow": ["orchestration.deploy_check.dry_run: MAX_PLACEHOLDERS"],
    "Deploy check: A report": ["orchestration.deploy_check.report_builder: MAX_CAUSES, MAX_NAMED_SESSIONS"],
    "Replay: A diff": ["testing.replay.diff: MAX_LINES, MAX_WIDTH"],
    "Evals: A file of cases, or one that is checked; `calls` in a case": ["testing.evals.cases: MAX_BYTES, MAX_CALLS"],
    "Evals: The `[defaults]`, times the number of cases": ["testing.evals.cases: MAX_DEFAULTS"],
    "Evals: Attempts: at a case, in a run, and at once": [
        Written("channels/cli/commands/eval.py", r'"--repeat".*IntRange\(1, (\w+)'),
        "testing.evals.cases: MAX_ATTEMPTS",
        Written("channels/cli/commands/eval.py", r'"--jobs".*IntRange\(1, (\w+)'),
    ],
    "Evals: Resumes in one trial of `crash_test`": ["testing.crashes.trial: MAX_RESUMES"],
    "Evals: A file of results": ["testing.evals.results: MAX_BYTES"],
    "Evals: A result": ["testing.evals.runner: MAX_OUTPUT, MAX_FAILURES"],
    "Evals: What a judge is shown": ["testing.evals.llm_judge: MAX_CALLS, MAX_ANSWER"],
}

# Constants that are named as limits, and need no row.
UNDOCUMENTED = {
    "It shortens a message, a hint or a list of suggestions": [
        "orchestration.kernel.gateway.pipeline: MAX_ERROR_CHARS",
        "capabilities.checkpoints.restore: MAX_NAMED",
        "capabilities.code.stubs: MAX_LEVELS, MAX_TYPE",
        "capabilities.knowledge.toolset: MAX_WARNINGS",
        "core.json_schema: MAX_ERRORS",
        "capabilities.openapi.client: MAX_ERROR_CHARS",
        "capabilities.workspace.edit.hints: MAX_SHOWN, MAX_WIDTH, MAX_COMPARED",
        "capabilities.workspace.folder_listing: MAX_HINTED",
        "channels.acp.transport: MAX_ERROR_DETAILS, MAX_TEXT",
        "channels.limits.asgi: MAX_ERROR",
        "channels.chat.telegram.bot: MAX_STRANGERS",
        "channels.chat.telegram.bot_api: MAX_TOAST",
        "channels.chat.conversation: MAX_NOTICES",
        "channels.cli.commands.completion: MAX_OFFERED",
        "channels.cli.commands.rewind: MAX_LISTED",
        "channels.http.agui.renderer: MAX_DESCRIPTION",
        "channels.http.schemas: MAX_FAULTS",
        "channels.http.auth.oidc: MAX_QUOTED",
        "channels.terminal.input.completion: MAX_OFFERED",
        "coding.project: MAX_WARNINGS",
        "config.trust: MAX_SHOWN",
        "foundation.models.transport.failures: MAX_ERROR",
        "orchestration.workflows.flowgram.document: MAX_PROBLEMS",
        "orchestration.kernel.compaction: MAX_UNKNOWN",
        "testing.replay.diff: MAX_COMPARED",
    ],
    "It is the size of a cache or a page, so nothing is lost past it": [
        "capabilities.code.run_code: MAX_CACHED, MAX_DUMPS",
        "capabilities.tool_index: MAX_CACHED",
        "channels.hub.state_cache: MAX_WEIGHT",
        "foundation.stores.postgres.notifications: MAX_STREAMS",
    ],
    "It is the longest pause between attempts": [
        "capabilities.a2a.remote_task: MAX_POLL_INTERVAL",
        "capabilities.mcp.connections.pool: MAX_BACKOFF",
        "capabilities.mcp.connections.connection: MAX_LISTEN_BACKOFF",
        "channels.chat.telegram.bot_api: MAX_BACKOFF",
        "foundation.models.retry: MAX_COOLDOWN",
    ],
    "It tunes a guess or a search": [
        "capabilities.citations: MAX_SPAN",
        "coding.session: MAX_SEARCHED",
        "foundation.documents.markup: MAX_HEADING",
        "governance.taint.provenance: MAX_TITLE",
        "testing.crashes.side_effects: MAX_OBJECTS, MAX_COMPARED",
    ],
    "It is a setting that is sent to a model": [
        "foundation.doctor.probes: MAX_OUTPUT, MAX_EMBEDDED_OUTPUT",
        "foundation.models.protocols.anthropic: MAX_TOKENS",
        "foundation.models.protocols.base: MAX_SERVER_TOOL_USES",
    ],
    "Only damaged or contrived input reaches it": [
        "capabilities.web.convert: MAX_SECONDS",
        "capabilities.web.searxng: MAX_CONTAINERS",
        "channels.http.schemas: MAX_SEQ",
        "foundation.stores.archive: MAX_HEADER",
        "foundation.stores.postgres.knowledge: MAX_WORD",
        "governance.policy.arguments: MAX_REFERENCES",
        "governance.audit.heads: MAX_LINE",
        "orchestration.workflows.placeholders: MAX_PLACEHOLDER_PARTS",
        "orchestration.workflows.step_locator: MAX_NEW_STEPS",
    ],
}
