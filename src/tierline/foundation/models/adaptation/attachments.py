"""Fits the files of a request to a provider's limits. A text file becomes part of its message's text.

A file that cannot be sent is replaced by a note, so it never fails a later request. Only the files of the message
that is being answered are required, because an answer that ignored them would be wrong.
"""

import hashlib
import math
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from functools import partial
from itertools import compress, count
from operator import attrgetter
from typing import NamedTuple, cast

from msgspec.structs import replace

from tierline.core.errors import ModelError
from tierline.core.files import quoted_text_file
from tierline.core.messages import Attachment, Message, ToolMessage, UserMessage, cache_of
from tierline.foundation.models.adaptation.profiles import AttachmentLimits
from tierline.foundation.models.adaptation.prompt_truncation import surely_exceeds
from tierline.foundation.system.concurrency import run_in_thread

_REASON_REFUSED = "the provider refused it"
_REASON_TOO_LONG = "it is longer than the model's context window"
_REASON_TOO_MANY_FILES = "the conversation has more files than the model takes"


class RequestAttachment(NamedTuple):
    message_index: int
    digest: str
    file: Attachment
    exceeds_window: bool

    @property
    def is_image(self) -> bool:
        return self.file.media_type.startswith("image/")


class FittedAttachments(NamedTuple):
    messages: Sequence[Message]
    included: list[RequestAttachment]
    refused: list[str]  # The digests of the refused files that the history still has.
    omitted: list[tuple[RequestAttachment, str]]  # Each with the reason.

    def likely_causes(self, new_from: int, message: str) -> Iterator[list[RequestAttachment]]:
        """The files that may have caused a refusal, in ever wider groups. Those before `new_from` passed before."""
        media = [item for item in self.included if not item.file.is_text]
        new = [item for item in media if item.message_index >= new_from]
        words = message.lower()
        images = "image" in words
        documents = any(word in words for word in ("pdf", "document"))
        if images != documents:
            new = [item for item in new if item.is_image == images]
        if len(new) > 1:
            from tierline.foundation.models.adaptation.images import is_readable

            if broken := [item for item in new if item.is_image and not is_readable(item.file)]:
                yield self._omittable(broken)
        yield self._omittable(new)
        if images or documents:
            yield self._omittable([item for item in media if images == documents or item.is_image == images])

    def oversized_documents(self, new_from: int) -> list[RequestAttachment]:
        """The new PDFs and text files, if they outweigh the rest. Otherwise a compaction is the way to make room."""
        new = self._omittable([item for item in self.included if item.message_index >= new_from and not item.is_image])
        quoted = sum(len(item.file.data.decode(errors="replace")) for item in new if item.file.is_text)
        text = sum(len(message.text) for message in self.messages) - quoted
        return new if sum(len(item.file.data) for item in new) > text else []

    def can_omit_all_images(self, new_from: int) -> bool:
        """They cannot go if the answer needs one, and need not go if the model has accepted one."""
        images = [item for item in self.included if item.is_image]
        return self._omittable(images) == images and all(item.message_index >= new_from for item in images)

    def _omittable(self, files: list[RequestAttachment]) -> list[RequestAttachment]:
        answered = _last_user_message_index(self.messages)
        return [item for item in files if item.message_index != answered]


async def fit_attachments(
    messages: Sequence[Message], limits: AttachmentLimits, refused: Collection[str], window: int | None
) -> FittedAttachments:
    """Raises `ModelError` if the message that is being answered has a file that the model cannot take at all."""
    indexes = list(compress(count(), map(attrgetter("files"), messages)))
    if not indexes:
        return FittedAttachments(messages, [], [], [])
    files = [
        RequestAttachment(index, *fitted)
        for index in indexes
        for fitted in await _fit_message_files(messages[index], limits, window)
    ]
    files = _disambiguate_file_names(files)
    reasons = _reasons_to_omit(files, limits, refused, last=len(messages) - 1)
    answered = _last_user_message_index(messages)
    for n, item in enumerate(files):
        if reasons[n] and item.message_index == answered:
            if item.exceeds_window:
                raise ModelError(
                    f"{item.file.name} cannot be sent: {_REASON_TOO_LONG} of {window:,} tokens. "
                    "Attach a part of it, or give the agent a tool that searches it."
                )
            if not _accepts_file_kind(item, limits):
                raise ModelError(f"{item.file.name} cannot be sent: {reasons[n]}. Use another model or provider.")
            if answered == len(messages) - 1:
                reasons[n] = ""  # The provider has the last word on its own limits.
    by_message: dict[int, list[tuple[Attachment, str]]] = {index: [] for index in indexes}
    for item, reason in zip(files, reasons, strict=True):
        by_message[item.message_index].append((item.file, reason))
    changed = list(messages)
    for index, outcomes in by_message.items():
        changed[index] = _with_files(cast(UserMessage | ToolMessage, messages[index]), tuple(outcomes))
    outcome = list(zip(files, reasons, strict=True))
    return FittedAttachments(
        changed,
        [item for item, reason in outcome if not reason],
        sorted({item.digest for item, reason in outcome if reason == _REASON_REFUSED}),
        [(item, reason) for item, reason in outcome if reason],
    )


def _last_user_message_index(messages: Sequence[Message]) -> int | None:
    """The message that is being answered. Rounds of tool calls may have followed it."""
    return next((index for index in reversed(range(len(messages))) if isinstance(messages[index], UserMessage)), None)


async def _fit_message_files(
    message: Message, limits: AttachmentLimits, window: int | None
) -> list[tuple[str, Attachment, bool]]:
    cache = cache_of(message)
    if (limits, window) not in cache:
        cache[limits, window] = await run_in_thread(partial(_fit_each, message.files, limits, window))
    return cast(list[tuple[str, Attachment, bool]], cache[limits, window])


def _fit_each(
    files: Sequence[Attachment], limits: AttachmentLimits, window: int | None
) -> list[tuple[str, Attachment, bool]]:
    from tierline.foundation.models.adaptation.images import fit_image  # Pillow is loaded only when there is a file.

    fitted = []
    for file in files:
        digest = hashlib.sha256(file.data).hexdigest()[:16]
        is_image = file.media_type.startswith("image/") and limits.image_types
        exceeds_window = bool(window and file.is_text and surely_exceeds(file.data.decode(errors="replace"), window))
        fitted.append((digest, fit_image(file, limits) if is_image else file, exceeds_window))
    return fitted


def _disambiguate_file_names(files: list[RequestAttachment]) -> list[RequestAttachment]:
    """Bedrock refuses two documents with one name."""
    uses: Counter[str] = Counter()
    named = []
    for item in files:
        name = item.file.name
        if not item.file.is_text:
            uses[name] += 1
        if uses[name] > 1 and not (item.is_image or item.file.is_text):
            item = item._replace(file=replace(item.file, name=f"({uses[name]}) {name}"))
        named.append(item)
    return named


def _reasons_to_omit(
    files: list[RequestAttachment], limits: AttachmentLimits, refused: Collection[str], last: int
) -> list[str]:
    """For each file, why it cannot be sent, or nothing. Where there are too many, the oldest are left out."""
    reasons = [_REASON_REFUSED if item.digest in refused else _unsendable_reason(item, limits) for item in files]
    media = [n for n, item in enumerate(files) if not item.file.is_text]
    for is_image, limit in ((True, limits.images), (False, limits.documents)):
        kept = [n for n in media if not reasons[n] and files[n].is_image == is_image]
        if (excess := len(kept) - limit) > 0:
            # A fifth more goes at once, so that the start of the prompt, and with it the cache, lasts for a while.
            step = max(1, limit // 5)
            for rank, n in enumerate(kept[: math.ceil(excess / step) * step]):
                if rank < excess or files[n].message_index != last:
                    reasons[n] = _REASON_TOO_MANY_FILES
    bytes_left = limits.total_bytes
    for n in reversed(media):
        if not reasons[n]:
            bytes_left -= len(files[n].file.data)
            reasons[n] = _REASON_TOO_MANY_FILES if bytes_left < 0 else ""
    return reasons


def _accepts_file_kind(item: RequestAttachment, limits: AttachmentLimits) -> bool:
    return item.file.is_text or bool(limits.image_types if item.is_image else limits.documents)


def _unsendable_reason(item: RequestAttachment, limits: AttachmentLimits) -> str:
    if item.file.is_text:
        return _REASON_TOO_LONG if item.exceeds_window else ""
    if not _accepts_file_kind(item, limits):
        return f"this model takes no {'images' if item.is_image else 'PDFs'} from this provider"
    limit = min(limits.total_bytes, limits.image_bytes) if item.is_image else limits.total_bytes
    return f"it is larger than the provider's limit of {limit / 1e6:g} MB" if len(item.file.data) > limit else ""


def _with_files(message: UserMessage | ToolMessage, outcomes: tuple[tuple[Attachment, str], ...]) -> Message:
    """The same object for the same outcomes, so that it is encoded only once."""
    if outcomes == tuple((file, "") for file in message.files if not file.is_text):
        return message
    cache = cache_of(message)
    if outcomes not in cache:
        notes = [f"[The file {file.name} is left out: {reason}.]" for file, reason in outcomes if reason]
        kept = [file for file, reason in outcomes if not reason]
        texts = [quoted_text_file(file) for file in kept if file.is_text]
        own = "\n".join([message.text, *notes])
        # A question is best answered when it follows its documents.
        parts = [*texts, own] if isinstance(message, UserMessage) else [own, *texts]
        media = tuple(file for file in kept if not file.is_text)
        cache[outcomes] = replace(message, text="\n\n".join(parts), files=media)
    return cast(Message, cache[outcomes])
