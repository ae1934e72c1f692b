"""Checks that a `transformers` checkpoint can be converted to GGUF.

Only its small files are read, so one that would convert wrongly is rejected before its weights are downloaded.
"""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tierline.core.errors import ModelError

CONFIG_FILES = ("config.json", "tokenizer.json", "tokenizer_config.json", "chat_template.jinja")

_LLAMA3_SPLIT_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# A GGUF file cannot describe how text is split; it names one of the ways that llama.cpp has built in.
# The keys are the steps, and whether a word that is in the vocabulary skips the merges.
_PRETOKENIZERS = {
    (("digits", "words"), False): "smollm",
    ((_LLAMA3_SPLIT_PATTERN, "bytes"), True): "llama-bpe",
    ((_LLAMA3_SPLIT_PATTERN, "bytes"), False): "smaug-bpe",
}
_SIZE_KEYS = ("hidden_size", "intermediate_size", "num_attention_heads", "num_hidden_layers", "vocab_size")


def conversion_error(repo: str, why: str) -> ModelError:
    return ModelError(
        f"Tierline cannot convert {repo}: {why}. Name a repository that has it as GGUF, or a file as local:PATH.gguf."
    )


class TransformersCheckpoint:
    """A model in the layout of `transformers`, which is known to be convertible."""

    def __init__(self, repo: str, files: Mapping[str, Path]) -> None:
        self.repo = repo
        texts = {name: path.read_text(encoding="utf-8") for name, path in files.items()}
        self.config: dict[str, Any] = json.loads(texts.get("config.json", "{}"))
        self.tokenizer: dict[str, Any] = json.loads(texts.get("tokenizer.json", "{}"))
        self.tokenizer_config: dict[str, Any] = json.loads(texts.get("tokenizer_config.json", "{}"))
        self.template = texts.get("chat_template.jinja") or self.tokenizer_config.get("chat_template")
        self.rope: dict[str, Any] = self.config.get("rope_scaling") or self.config.get("rope_parameters") or {}
        self.pretokenizer = _pretokenizer_name(self.tokenizer)
        if reason := self._unsupported_reason():
            raise conversion_error(repo, reason)

    def _unsupported_reason(self) -> str | None:
        config = self.config
        family = config.get("model_type")
        if family not in ("llama", "smollm3"):
            return f"its architecture is {family or 'not stated'}, and only llama and smollm3 are known"
        if missing := [key for key in (*_SIZE_KEYS, "max_position_embeddings", "rms_norm_eps") if key not in config]:
            return f"its config.json has no {missing[0]}"
        if not all(name.endswith("ForCausalLM") for name in config.get("architectures") or ()):
            return "it does not generate text"
        for feature in ("quantization_config", "attention_bias", "mlp_bias", "use_sliding_window", "rope_interleaved"):
            if config.get(feature):
                return f"it uses {feature}"
        if self.rope.get("rope_type", self.rope.get("type", "default")) != "default":
            return "it uses rope scaling"
        # llama.cpp has both of these fixed.
        if config.get("hidden_act", "silu") != "silu" or config.get("no_rope_layer_interval", 4) != 4:
            return "its layers differ from those of its family"
        if not self.pretokenizer:
            return "its tokenizer is not that of SmolLM or Llama 3"
        if not isinstance(self.template, str):
            return "it has no chat template"
        return None


def _pretokenizer_name(tokenizer: dict[str, Any]) -> str:
    model = tokenizer.get("model") or {}
    if model.get("type") != "BPE" or model.get("byte_fallback") or tokenizer.get("normalizer"):
        return ""
    steps: list[str] = []
    for step in (tokenizer.get("pre_tokenizer") or {}).get("pretokenizers", ()):
        match step:
            case {"type": "Digits", "individual_digits": True}:
                steps.append("digits")
            case {"type": "ByteLevel", "add_prefix_space": False}:
                steps.append("words" if step.get("use_regex", True) else "bytes")
            case {"type": "Split", "pattern": {"Regex": str(pattern)}, "behavior": "Isolated", "invert": False}:
                steps.append(pattern)
            case _:
                return ""
    key: Any = tuple(steps), bool(model.get("ignore_merges"))
    return _PRETOKENIZERS.get(key, "")
