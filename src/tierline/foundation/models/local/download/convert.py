"""Converts safetensors to a quantised GGUF file.

It works one tensor at a time, so a model never has to fit in memory unquantised.
"""

import json
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Precision
from numpy.typing import NDArray

from tierline.foundation.models.local.download.checkpoint import TransformersCheckpoint, conversion_error
from tierline.foundation.models.local.worker_messages import WorkerMessageSender, WorkerProgress

SMALL_MODEL_BYTES = 2 * 10**9  # Bytes of 16-bit weights. Below this, four bits cost much quality and save little time.
_QUANTISE_BLOCK_SIZE = 2**18  # Numbers quantised at once. The temporaries of so few stay in the processor's cache.
_NUMPY_DTYPES = {"BF16": "<u2", "F16": "<f2", "F32": "<f4"}  # numpy has no bfloat16.


@dataclass(frozen=True)
class _SafetensorsEntry:
    name: str
    dtype: str
    shape: tuple[int, ...]
    file: Path
    offset: int
    size: int


def estimate_gguf_size(weights: int) -> int:
    """A generous guess at the GGUF file that `weights` bytes of safetensors make."""
    return int(weights * (0.55 if weights < SMALL_MODEL_BYTES else 0.32))


def convert_to_gguf(
    checkpoint: TransformersCheckpoint, weights: Sequence[Path], target: Path, send: WorkerMessageSender
) -> None:
    config = checkpoint.config
    tensors = [
        tensor for file in weights for tensor in _read_tensor_entries(file) if not tensor.name.endswith(".inv_freq")
    ]
    total = sum(tensor.size for tensor in tensors)
    default = Precision.Q8_0 if total < SMALL_MODEL_BYTES else Precision.Q4_0
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[config["model_type"].upper()], config["num_hidden_layers"])
    writer = gguf.GGUFWriter(target, config["model_type"])
    try:
        writer.add_file_type(gguf.LlamaFileType[f"MOSTLY_{default.name}"])
        _add_architecture(writer, checkpoint)
        _add_vocabulary(writer, checkpoint)
        for tensor in tensors:
            name = names.get_name(tensor.name, try_suffixes=[".weight"])
            if name is None or tensor.dtype not in _NUMPY_DTYPES:
                reason = f"its tensor {tensor.name} ({tensor.dtype}) is not of a known kind"
                raise conversion_error(checkpoint.repo, reason)
            precision = _choose_precision(tensor, default)
            shape = gguf.quant_shape_to_byte_shape(tensor.shape, precision)
            writer.add_tensor_info(name, shape, np.dtype(np.uint8), math.prod(shape), precision)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        done = 0
        for tensor in tensors:
            send(WorkerProgress("Converting", done, total))
            writer.write_tensor_data(_quantise_tensor(tensor, _choose_precision(tensor, default), config))
            done += tensor.size
        send(WorkerProgress("Converting", total, total))
    finally:
        writer.close()


def _read_tensor_entries(file: Path) -> Iterator[_SafetensorsEntry]:
    with file.open("rb") as stream:
        header = json.loads(stream.read(int.from_bytes(stream.read(8), "little")))
        data = stream.tell()
    for name, entry in header.items():
        if name != "__metadata__":
            start, end = entry["data_offsets"]
            yield _SafetensorsEntry(name, entry["dtype"], tuple(entry["shape"]), file, data + start, end - start)


def _choose_precision(tensor: _SafetensorsEntry, default: Precision) -> Precision:
    if len(tensor.shape) == 1:
        return Precision.F32
    if tensor.shape[-1] % gguf.GGML_QUANT_SIZES[default][0]:
        return Precision.F16
    # These two choose the next token directly, so an error in them is not averaged away.
    return Precision.Q8_0 if tensor.name.endswith(("embed_tokens.weight", "lm_head.weight")) else default


def _quantise_tensor(tensor: _SafetensorsEntry, precision: Precision, config: dict[str, Any]) -> NDArray[Any]:
    width = tensor.shape[-1]
    flat = np.fromfile(tensor.file, _NUMPY_DTYPES[tensor.dtype], math.prod(tensor.shape), offset=tensor.offset)
    rows: NDArray[Any] = flat.reshape(-1, width)
    if tensor.name.endswith(("q_proj.weight", "k_proj.weight")):
        # `transformers` rotates the two halves of a head against each other; llama.cpp rotates neighbours.
        halves = np.arange(len(rows)).reshape(-1, 2, _head_size(config) // 2)
        rows = rows[halves.transpose(0, 2, 1).ravel()]
    blocks = []
    for block in np.array_split(rows, min(len(rows), math.ceil(rows.size / _QUANTISE_BLOCK_SIZE))):
        # A bfloat16 is the upper half of a float32.
        numbers = np.left_shift(block, 16, dtype="<u4").view("<f4") if tensor.dtype == "BF16" else block.astype("<f4")
        blocks.append(gguf.quantize(numbers, precision))
    return np.concatenate(blocks)


def _head_size(config: dict[str, Any]) -> int:
    return int(config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"])


def _add_architecture(writer: gguf.GGUFWriter, checkpoint: TransformersCheckpoint) -> None:
    config = checkpoint.config
    writer.add_name(checkpoint.repo)
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    writer.add_vocab_size(config["vocab_size"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config.get("num_key_value_heads") or config["num_attention_heads"])
    writer.add_key_length(_head_size(config))
    writer.add_value_length(_head_size(config))
    writer.add_rope_dimension_count(_head_size(config))
    writer.add_rope_freq_base(checkpoint.rope.get("rope_theta") or config.get("rope_theta", 10_000.0))


def _add_vocabulary(writer: gguf.GGUFWriter, checkpoint: TransformersCheckpoint) -> None:
    model = checkpoint.tokenizer["model"]
    kinds = gguf.TokenType
    vocabulary = {id: (text, kinds.NORMAL) for text, id in model["vocab"].items()}
    for added in checkpoint.tokenizer.get("added_tokens", ()):
        kind = kinds.CONTROL if added["special"] else kinds.USER_DEFINED
        vocabulary[added["id"]] = (added["content"], kind)
    # The embedding table may have been padded to a round size.
    tokens = [vocabulary.get(id, (f"<unused {id}>", kinds.UNUSED)) for id in range(checkpoint.config["vocab_size"])]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(checkpoint.pretokenizer)
    writer.add_token_list([text for text, _ in tokens])
    writer.add_token_types([kind for _, kind in tokens])
    writer.add_token_merges([" ".join(pair) if isinstance(pair, list) else pair for pair in model["merges"]])
    writer.add_chat_template(str(checkpoint.template))
    writer.add_add_bos_token(False)  # A template that wants one writes it.
    ids = {text: id for id, (text, _) in vocabulary.items()}
    for role, add in (("bos", writer.add_bos_token_id), ("eos", writer.add_eos_token_id)):
        # The tokenizer's settings come first: a chat model's config often keeps the end token of its base model.
        named = checkpoint.tokenizer_config.get(f"{role}_token")
        token = named["content"] if isinstance(named, dict) else named
        id = ids.get(token, checkpoint.config.get(f"{role}_token_id"))
        if id is not None:
            add(id[0] if isinstance(id, list) else id)
