"""Recovery from a rejected request: the changes that may get it accepted, judged from the server's error.

This serves models that have no profile, profiles that are outdated, and problems that no profile can foresee, such
as a broken file. What is learned about the model is kept for this process. What is learned about one conversation is
kept in its next reply.
"""

import dataclasses
import os
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from msgspec.structs import replace

from tierline.core.messages import Reply, Request
from tierline.foundation.models.adaptation.attachments import FittedAttachments, RequestAttachment
from tierline.foundation.models.adaptation.profiles import ModelProfile
from tierline.foundation.models.protocols.base import ProtocolAdapter, WireRequest
from tierline.foundation.models.settings import ModelSettings
from tierline.foundation.models.transport.failures import ProviderFailure

_STALE_THINKING_ERROR = (
    r"bound to a different conversation|invalid .?signature|(corrupt\w*|invalid) thought.signature"
    r"|thought.signature is not valid|invalid_encrypted_content|encrypted content .{0,80}could not be"
    r"|thinking.{0,80}cannot be modified"
)
_USUAL_EFFORTS = ("low", "medium", "high")
_SERVER_TOOL_PATTERNS = {
    "web_search": r"web_search|google_?search|search grounding",
    "web_fetch": r"web_fetch|url_?context",
    "code_execution": r"code[_ ]?(execution|interpreter)",
}
_IMAGES_UNSUPPORTED_ERROR = (
    r"(not|n't) (support|accept)\w* (image|vision|multimodal)|not an? (multimodal|vision)|content must be a string"
    r"|(images?|image.input|image_url|vision|multimodal)\W+(\w+ ){0,2}(not (supported|enabled)|only supported)"
    r"|unknown variant .image_url"
)
_BAD_IMAGE_ERROR = r"format|size|dimension|pixel|animat|(mime|media|image|file).type|png|jpe?g|gif|webp"
_CONTEXT_WINDOW_PATTERN = r"context (?:length|window|size) (?:is|of) (?:only )?(\d[\d,]{3,9})"


class RequestPlan(NamedTuple):
    """How a request is to be written."""

    adapter: ProtocolAdapter
    state: Mapping[str, Any]  # The `provider_state` of the model's last reply.
    new_from: int  # The first message that the model has not accepted before.
    newly_refused: frozenset[str] = frozenset()  # Digests of files.

    @classmethod
    def for_request(cls, request: Request, adapter: ProtocolAdapter) -> "RequestPlan":
        for index in reversed(range(len(request.messages))):
            if isinstance(message := request.messages[index], Reply) and message.origin == adapter.origin:
                return cls(adapter, message.provider_state, index + 1)
        return cls(adapter, {}, 0)

    @property
    def refused_files(self) -> frozenset[str]:
        return self.newly_refused.union(self.state.get("refused_files", ()))

    def with_profile(self, **changes: Any) -> "RequestPlan":
        profile = replace(self.adapter.profile, **changes)
        return self._replace(adapter=dataclasses.replace(self.adapter, profile=profile))

    def without_files(self, files: list[RequestAttachment]) -> "RequestPlan":
        return self._replace(newly_refused=self.newly_refused.union(file.digest for file in files))


def alternative_plans(
    plan: RequestPlan, wire: WireRequest, files: FittedAttachments, failure: ProviderFailure
) -> Iterator[RequestPlan]:
    """The plans that may overcome a failure, the likeliest first. Some of them may change nothing."""
    adapter = plan.adapter
    message = f"{failure.code or ''} {failure.description[:2000]}".lower()
    if len(adapter.model) > 3:  # A name such as "qwen3-thinking" says nothing of the cause.
        message = re.sub(rf"(?<![\w-]){re.escape(adapter.model.lower())}(?![\w-])", "it", message)
    refuses_images = re.search(_IMAGES_UNSUPPORTED_ERROR, message)  # With any status, as llama.cpp says so in a 500.
    if refuses_images and not re.search(_BAD_IMAGE_ERROR, message) and files.can_omit_all_images(plan.new_from):
        yield plan.with_profile(files=replace(adapter.profile.files, image_types=()))
    if failure.kind == "overflow":
        # vLLM and others count the reply's limit towards the window.
        if window := re.search(_CONTEXT_WINDOW_PATTERN, message):
            half = int(window[1].replace(",", "")) // 2
            if 0 < half < (adapter.max_tokens(wire) or 0):
                yield plan.with_profile(max_output_tokens=half)
        yield plan.without_files(files.oversized_documents(plan.new_from))  # Compaction takes a PDF for one page.
    if (failure.kind == "refusal" and "image" in message) or refuses_images:
        yield from map(plan.without_files, files.likely_causes(plan.new_from, message))
    if failure.kind != "request" or failure.status not in (400, 415, 422):
        return
    if re.search(_STALE_THINKING_ERROR, message):
        # Under a new salt, no earlier reply's digest agrees with the prompt, in this request or in any later one.
        yield plan._replace(state={**plan.state, "salt": os.urandom(4).hex()})
    for name in ("container", "continuation"):  # These expire.
        if name in message:
            yield plan._replace(state={**plan.state, name: None})
    optional = (field for field, pattern in adapter.OPTIONAL_FIELDS.items() if re.search(pattern, message))
    if fields := {field for field in optional if f'"{field}":'.encode() in wire.body}:
        yield plan._replace(adapter=dataclasses.replace(adapter, rejected_fields=adapter.rejected_fields | fields))
    sent = replace(adapter.settings, max_tokens=adapter.max_tokens(wire))
    yield from (plan.with_profile(**changes) for changes in _infer_profile_changes(adapter.profile, sent, message))
    yield from map(plan.without_files, files.likely_causes(plan.new_from, message))


def _infer_profile_changes(profile: ModelProfile, sent: ModelSettings, message: str) -> Iterator[dict[str, Any]]:
    """What a rejection may say of the model's profile. `sent` are the settings that the request had."""

    def mentions(pattern: str) -> bool:
        return bool(re.search(pattern, message))

    if mentions(r"temperature|top_?p\b"):
        if sent.temperature is not None and sent.top_p is not None and mentions(r"\bboth\b|only one"):
            yield {"temperature_with_top_p": False}
        yield {"sampling": "never"}
    if mentions(r"tool_?choice|function.?calling.?(config|mode)|forc\w+ tool"):
        yield {"forced_tool": "never", "tool_choice_none": sent.tool_choice != "none"}
    if mentions(r"\bstop(_?sequences)?\b"):
        counts = [int(digits) for digits in re.findall(r"\b\d{1,2}\b", message)]
        if fewer := [count for count in counts if 0 < count < len(sent.stop or ())]:
            yield {"max_stop_sequences": max(fewer)}
        yield {"stop": False}
    if mentions(r"max\w*_?tokens|(output|completion) tokens|maximum tokens") and not mentions("budget"):
        numbers = [int(digits.replace(",", "")) for digits in re.findall(r"(?<![\w.-])\d[\d,]{2,9}\b", message)]
        if limits := [number for number in numbers if 1024 <= number < (sent.max_tokens or 0)]:
            yield {"max_output_tokens": max(limits) - 1 if mentions("exclusive") else max(limits)}
    if mentions(r"propert(y|ies).{0,40}(key|name|pattern)"):
        yield {"property_name": "[A-Za-z_][A-Za-z0-9_]{0,63}"}
    if mentions(r"function tools") and mentions("reasoning"):
        yield {"tools_with_reasoning": "never", "thinks_by_default": True}
    elif mentions(f"reasoning|thinking|effort|budget|'{sent.reasoning or 'effort'}'") and not mentions("signature"):
        yield from _infer_reasoning_changes(profile, sent, message)
    for name, pattern in _SERVER_TOOL_PATTERNS.items():
        if mentions(pattern):
            yield {"server_tools": tuple(tool for tool in profile.server_tools if tool != name)}


def _infer_reasoning_changes(profile: ModelProfile, sent: ModelSettings, message: str) -> Iterator[dict[str, Any]]:
    refused = sent.reasoning
    if refused is None:
        yield {"thinks_by_default": False}
    elif isinstance(refused, int):
        yield {"thinking_budget": ()}
    else:
        if "between_tools" in message:
            yield {"thinking_off": "between_tools"}
        accepted = [effort for effort in profile.efforts if effort != refused]
        if listed := tuple(effort for effort in accepted if re.search(rf"\b{effort}\b", message)):
            yield {"efforts": listed}
        elif refused not in _USUAL_EFFORTS and "adaptive thinking is not" not in message:
            yield {"efforts": tuple(effort for effort in accepted if effort not in ("xhigh", "max"))}
        # Without any effort, a budget of tokens is the nearest, for a model that has not refused one.
        yield {"efforts": tuple(effort for effort in accepted if effort == "none")}
