"""Label masks: a flag for each token, true where predicting that token counts in the loss."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np

from olmo_train.base.errors import require
from olmo_train.data.files.formats import MASK_SUFFIX, SHARD_NAME, Declared, npy_format
from olmo_train.data.files.tokens import HEAD_BYTES, TokenFile, expand, is_present, sampled
from olmo_train.storage import Location
from olmo_train.storage.local import LocalLocation


class LabelMask(TokenFile):
    """A file of flags, which is read, cached and watched for changes as a token file is."""

    def checked(self, tokens: np.ndarray, offset: int, vocab_size: int) -> np.ndarray:
        is_flag = (tokens == 0) | (tokens == 1)
        require(
            is_flag.all(),
            f"{self.location} is no label mask: it holds other values than 0 and 1",
        )
        return tokens.astype(bool)


def _require_no_mask_beside(tokens: TokenFile) -> None:
    """Refuse conversations that have lost their sidecar, whose questions would be learnt too."""
    # Other trainers' remote files come in thousands, and each look is a request.
    may_be_ours = isinstance(tokens.location, LocalLocation) or SHARD_NAME.fullmatch(tokens.location.name)
    if may_be_ours and not tokens.sidecar:
        mask = tokens.location.with_suffix(MASK_SUFFIX)
        require(
            not is_present(mask),
            f"{tokens.location} has a mask beside it ({mask.name}), but not the sidecar {tokens.location.name}.json "
            "that `prepare --chat` wrote. Put that back, or name the mask in label_masks",
        )


def _with_mask(tokens: TokenFile, file: Location | None) -> TokenFile:
    if tokens.is_chat:
        require(
            not file,
            f"{tokens.location} is from `prepare --chat` and has its own mask; leave out label_masks",
        )
        file = tokens.location.with_suffix(MASK_SUFFIX)
    if not file:
        _require_no_mask_beside(tokens)
        return tokens

    size, version = file.stat()
    head = file.read(0, HEAD_BYTES) if size else b""
    declared = npy_format(file, head, kinds="biu") or Declared(np.dtype("u1"), 0, None)
    dtype, header_bytes, _ = declared
    require(
        size == header_bytes + tokens.n_tokens * dtype.itemsize,
        f"the label mask {file} has {(size - header_bytes) // dtype.itemsize:,} flags, but {tokens.location} has "
        f"{tokens.n_tokens:,} tokens; masks are paired with token files in order",
    )
    dtype = np.dtype("u1") if dtype.kind == "b" else dtype
    mask = LabelMask(
        file,
        dtype,
        header_bytes,
        tokens.n_tokens,
        "",
        {},
        tokens.n_windows,
        versions=[version],
    )
    return replace(tokens, mask=sampled(mask, head, vocab_size=2))


def with_label_masks(files: list[TokenFile], paths: list[str]) -> list[TokenFile]:
    """Attach each file's mask, if it has one: that of `prepare --chat`, or the next of `paths`."""
    masks: list[Location | None] = [*expand(paths)] or [None] * len(files)
    require(
        len(masks) == len(files),
        f"label_masks names {len(masks)} files, for {len(files)} token files",
    )
    with ThreadPoolExecutor(32) as pool:
        return list(pool.map(_with_mask, files, masks))
