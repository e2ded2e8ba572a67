"""Says how a config's data differs from what a run has recorded."""

from olmo_train.data.files.corpus import Corpus
from olmo_train.data.files.formats import LLMC_HEADER_BYTES
from olmo_train.data.files.tokens import TokenFile
from olmo_train.data.history import Contents, MaskRecord, Part


def _part_of(file: TokenFile) -> Part:
    mask = MaskRecord(file.mask.digest, file.mask.windows_digest, str(file.mask.location)) if file.mask else None
    return Part(file.n_tokens, file.digest, file.windows_digest, mask, str(file.location), file.dtype.name)


def contents_of(corpus: Corpus) -> Contents:
    packing = None if corpus.packing is None else corpus.packing.digest
    return Contents([_part_of(file) for file in corpus.files], corpus.seq_len, len(corpus), packing)


def _windows_agree(old: str | None, new: str | None) -> bool:
    """A server that ignores Range gives only the hash of a file's start, and so does checkpoint version 1."""
    return old == new or None in (old, new)


def _masks_agree(old: MaskRecord | None, new: MaskRecord | None) -> bool:
    if not (old and new):
        return old == new
    return old.digest == new.digest and _windows_agree(old.windows, new.windows)


def source_change(name: str, old: Contents, corpus: Corpus) -> str | None:
    """Returns why a source does not hold what it held, or None if it does. Its files may have moved."""
    new = contents_of(corpus)
    if len(old.parts) != len(new.parts):
        odd = sorted({part.location for part in old.parts} ^ {part.location for part in new.parts})
        return f"there were {len(old.parts)} files and are now {len(new.parts)} ({', '.join(odd[:3])})"

    for was, now, file in zip(old.parts, new.parts, corpus.files, strict=True):
        if file.header_bytes == LLMC_HEADER_BYTES == (was.n_tokens - now.n_tokens) * file.dtype.itemsize:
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


def match_sources(old: dict[str, Contents], new: dict[str, Contents]) -> dict[str, str]:
    """Returns the old name of each source that was there before. Its tokens count for more than its name."""

    def holds_the_same(name: str, old_name: str) -> bool:
        return [part.identity for part in new[name].parts] == [part.identity for part in old[old_name].parts]

    matched = {name: name for name in new if name in old and holds_the_same(name, name)}
    for name in new:
        unmatched = (old_name for old_name in old if old_name not in matched.values())
        renamed = next((old_name for old_name in unmatched if holds_the_same(name, old_name)), None)
        if name not in matched and renamed is not None:
            matched[name] = renamed
    for name in new:
        if name not in matched and name in old and name not in matched.values():
            matched[name] = name
    return matched
