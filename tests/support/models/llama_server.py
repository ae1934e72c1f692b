"""llama.cpp's server for one GGUF file. It reads its key, prints its URL, and lives until its standard input closes."""

import os
import sys

import xllamacpp

WINDOW = 1024
# The model's own template has no place for tools, and llama.cpp then ignores them and the tool choice.
TEMPLATE = r"""
{%- if tools %}
  {{- '<|im_start|>system\nTools:\n' }}
  {%- for tool in tools %}{{ tool.function | tojson }}{{ '\n' }}{% endfor %}
  {{- '<|im_end|>\n' }}
{%- endif %}
{%- for message in messages %}
  {{- '<|im_start|>' + ('user' if message.role == 'tool' else message.role) + '\n' + (message.content or '') }}
  {%- for call in message.tool_calls or [] %}
    {{- '<tool_call>\n{"name": "' + call.function.name + '", "arguments": ' }}
    {{- call.function.arguments | tojson }}{{ '}\n</tool_call>' }}
  {%- endfor %}
  {{- '<|im_end|>\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}
""".strip()

if __name__ == "__main__":
    params = xllamacpp.CommonParams()
    params.model.path, params.chat_template, params.n_ctx = sys.argv[1], TEMPLATE, WINDOW
    params.hostnames, params.api_keys = ["127.0.0.1"], [input()]
    params.cpuparams.n_threads = params.cpuparams_batch.n_threads = 1  # On a busy machine, two are far slower.
    params.warmup, params.verbosity = False, 1
    server = xllamacpp.Server(params)
    print(server.listening_address, flush=True)
    sys.stdin.read()
    os._exit(0)
