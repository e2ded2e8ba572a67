"""Token files in a run's data history: their records, how they differ from those, and opening them again."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from olmo_train.base.errors import require
from olmo_train.data.files.formats import LLMC_HEADER_BYTES
from olmo_train.data.files.label_masks import with_label_masks
from olmo_train.data.files.tokens import TokenFile, open_token_file
from olmo_train.data.history import Contents, MaskRecord, Part
from olmo_train.storage import locate


def part_of(file: TokenFile) -> Part:
    mask = MaskRecord(file.mask.digest, file.mask.windows_digest, str(file.mask.location)) if file.mask else None
    return Part(file.n_tokens, file.digest, file.windows_digest, mask, str(file.location), file.dtype.name)


def _windows_agree(old: str | None, new: str | None) -> bool:
    """A server that ignores Range gives only the hash of a file's start, and so does checkpoint version 1."""
    return old == new or None in (old, new)


def _masks_agree(old: MaskRecord | None, new: MaskRecord | None) -> bool:
    if not (old and new):
        return old == new
    return old.digest == new.digest and _windows_agree(old.windows, new.windows)


def files_change(name: str, old: Contents, new: Contents, files: list[TokenFile]) -> str | None:
    """Returns why `files`, whose record is `new`, do not hold what the source held. They may have moved."""
    if len(old.parts) != len(new.parts):
        odd = sorted({part.location for part in old.parts} ^ {part.location for part in new.parts})
        return f"there were {len(old.parts)} files and are now {len(new.parts)} ({', '.join(odd[:3])})"

    for was, now, file in zip(old.parts, new.parts, files, strict=True):
        lost_bytes = (was.n_tokens - now.n_tokens) * file.dtype.itemsize
        if file.header_bytes == lost_bytes == LLMC_HEADER_BYTES:
            return f"an earlier olmo_train read the llm.c header of {now.location} as tokens, and it is now skipped"

        moved = "" if was.location == now.location else f" (it stands for {was.location})"
        if was.n_tokens != now.n_tokens:
            return f"{now.location} has {now.n_tokens} tokens, not {was.n_tokens}{moved}"
        if was.digest != now.digest or not _windows_agree(was.windows, now.windows):
            return f"{now.location} holds other tokens{moved}"

    if old.packing != new.packing:
        return f"the conversations of source {name} are packed into other samples"
    if not all(_masks_agree(was.mask, now.mask) for was, now in zip(old.parts, new.parts, strict=True)):
        return f"the label masks of source {name} have changed, or have been added or removed"
    return None


def reopen_files(parts: list[Part], current: list[TokenFile], dtype: str | None, vocab_size: int) -> list[TokenFile]:
    """Returns the file of each part: one of the `current` files, or else the one where it was last seen."""
    by_identity = {(file.n_tokens, file.digest): file for file in current}

    def reopen(part: Part) -> TokenFile:
        file = by_identity.get(part.identity)
        if file is None:
            file = open_token_file(locate(part.location), part.dtype or dtype, vocab_size)
            require((file.n_tokens, file.digest) == part.identity, f"{part.location} now holds other tokens")
        if file.mask and part.mask and file.mask.digest == part.mask.digest:
            return file

        masks = [part.mask.location] if part.mask and part.mask.location and not file.is_chat else []
        return with_label_masks([replace(file, mask=None)], masks)[0]

    with ThreadPoolExecutor(32) as pool:
        return list(pool.map(reopen, parts))
