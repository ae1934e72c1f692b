"""`tierline eval` on the embedded model's weights, served by llama.cpp under plain OpenAI `tools`.

The arguments are those of `tierline eval`. All else is as the embedded model has it: the file, the engine, the window,
temperature 0, the limit on a reply, and no thinking. The chat template is the model's own, with its faults repaired.
"""

import asyncio
import os
import secrets
import subprocess
import sys

import xllamacpp

from tierline.foundation.models.local import worker, worker_manager
from tierline.foundation.models.local.backend import MAX_OUTPUT
from tierline.foundation.models.local.gguf_metadata import read_gguf_metadata
from tierline.foundation.models.local.model_file import DEFAULT_LOCAL_MODEL, locate_model_file
from tierline.foundation.models.local.worker_messages import LOCAL_CONTEXT_WINDOW

CALLS = r"""{{- content.lstrip("\n") -}}
        {%- for call in message.tool_calls or [] -%}
            {{- ("\n" if content or not loop.first else "") + '<tool_call>\n{"name": "' + call.function.name -}}
            {{- '", "arguments": ' -}}{{- call.function.arguments | tojson -}}{{- "}\n</tool_call>" -}}
        {%- endfor -%}
        {{- "<|im_end|>\n" -}}"""
REPAIRS = {
    # It leaves the calls out of the history. So llama.cpp takes it for a template with no tools, and reads no call.
    r'{{- content.lstrip("\n") + "<|im_end|>\n" -}}': CALLS,
    # It shows a result as if the user had said it.
    r'"user\n"  + content + "<|im_end|>\n"': r'"user\n<tool_response>\n" + content + "\n</tool_response><|im_end|>\n"',
    # The embedded model does not think either. On two cores that takes minutes a step.
    "set enable_thinking = true -%}\n{%- endif -%}": "set enable_thinking = true -%}{%- endif -%}"
    "{%- set enable_thinking = false -%}",
}


def repaired(template: str) -> str:
    for fault, repair in REPAIRS.items():
        if template.count(fault) != 1:
            sys.exit(f"The model's template has changed, and no longer has: {fault}")
        template = template.replace(fault, repair)
    return template


def main() -> int:
    path, repo = locate_model_file(DEFAULT_LOCAL_MODEL)
    if not path.exists():
        asyncio.run(worker_manager.ensure_worker(path, repo))
        worker_manager.stop_all_workers()
    key = secrets.token_urlsafe(32)
    params = xllamacpp.CommonParams()
    params.model.path = str(path)
    params.n_ctx = LOCAL_CONTEXT_WINDOW
    params.chat_template = repaired(read_gguf_metadata(path)["tokenizer.chat_template"])
    params.hostnames = ["127.0.0.1"]
    params.api_keys = [key]
    params.sampling.temp = 0
    params.n_predict = MAX_OUTPUT
    params.n_batch = params.n_ubatch = 128
    params.cpuparams.n_threads = params.cpuparams_batch.n_threads = worker._thread_count(params.cpuparams.n_threads)
    params.warmup = False
    params.verbosity = 1
    server = xllamacpp.Server(params)
    model = ["--model", "openai-chat:smollm3", "--base-url", f"{server.listening_address}/v1"]
    command = [sys.executable, "-m", "tierline", "eval", *sys.argv[1:], *model]
    return subprocess.run(command, env=os.environ | {"OPENAI_API_KEY": key}, check=False).returncode


if __name__ == "__main__":
    try:
        os._exit(main())  # At once: llama.cpp's destructors would wait for the request in hand.
    except KeyboardInterrupt:
        os._exit(130)
