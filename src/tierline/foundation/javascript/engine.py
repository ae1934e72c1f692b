"""The worker process that runs one script in QuickJS and exits.

The script gets its parameters as JSON, and no function of the host. The request comes on standard input. The answer
is "=" and the result as JSON, or "!" and the reason why there is none.
"""

import contextlib
import json
import sys
from typing import Any

MEMORY_OVERHEAD = 512 << 20  # Bytes of address space for Python and its copies of the texts.
# The script runs as a function's body, so that its own names cannot clash with these. The answer is joined, because
# a long text that + has made is a rope, which the binding cannot read.
_BOOTSTRAP_SCRIPT = """
((source, params) => {
    let answer = null;
    const {stringify} = JSON, say = (...parts) => { answer = parts.join("") };
    const find = new Function(`"use strict";${source}\n;return typeof main === "function" ? main : null`);
    (async () => {
        const main = find();
        if (!main) throw "It has no function main({ params })";
        say("=", stringify(await main({params: JSON.parse(params)})) ?? "null");
    })().catch(error => say("!", error ?? "out of memory"));
    return () => answer;
})
"""


def set_resource_limits(seconds: int, memory: int) -> None:
    """The system's limits also hold where the engine misses its own, and after the parent has been killed."""
    if sys.platform != "win32":
        import resource

        limits = {
            resource.RLIMIT_CPU: (seconds, seconds + 1),
            resource.RLIMIT_AS: (memory + MEMORY_OVERHEAD,) * 2,
            **dict.fromkeys((resource.RLIMIT_CORE, resource.RLIMIT_NOFILE, resource.RLIMIT_NPROC), (0, 0)),
        }
        for kind, limit in limits.items():
            with contextlib.suppress(ValueError, OSError):  # It is lower already, or this system lacks it.
                resource.setrlimit(kind, limit)


def evaluate_request(request: dict[str, Any]) -> str:
    sys.path.append(request["folder"])
    engine = __import__("_quickjs")  # The package around it would start a thread.
    set_resource_limits(request["seconds"], request["memory"])
    context = engine.Context()
    context.set_memory_limit(request["memory"])
    context.set_max_stack_size(request["stack"])
    try:
        poll = context.eval(_BOOTSTRAP_SCRIPT)(request["source"], request["params"])
        while (text := poll()) is None and context.execute_pending_job():
            pass
    except (engine.JSException, MemoryError, UnicodeError) as error:
        return "!" + (str(error).partition("\n")[0] or "out of memory")
    if not isinstance(text, str):
        return "!It waits for a promise that nothing can settle"
    max_length = request["max_length"]
    return text if len(text) <= max_length else f"!Its result has more than {max_length:,} characters"


if __name__ == "__main__":
    sys.stdout.buffer.write(evaluate_request(json.loads(sys.stdin.buffer.read())).encode(errors="replace"))
