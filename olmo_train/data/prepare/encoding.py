"""Turns documents and conversations into what token files hold."""

from bisect import bisect_left, bisect_right
from functools import partial
from itertools import pairwise
from operator import itemgetter
from typing import NamedTuple

import numpy as np

from olmo_train.data.files.formats import LENGTHS_SUFFIX, MASK_SUFFIX
from olmo_train.data.prepare.documents import Passage
from olmo_train.data.tokenizer import Tokenizer


class _Encoded(NamedTuple):
    ids: list[int]
    offsets: list[tuple[int, int]]  # the characters that each token stands for


def encode_text(
    tokenizer: Tokenizer,
    passages: list[Passage],
    dtype: np.dtype,
    special_tokens: bool,
) -> np.ndarray:
    """Return the passages' tokens, with BOS and EOS around each document.

    Some tokenizers treat the start of a text specially. So a passage is encoded after its context,
    whose tokens are then dropped.
    """
    encode = partial(tokenizer.encode, special_tokens=special_tokens)
    encoded = encode([passage.context + passage.text for passage in passages])
    contexts = iter(encode([passage.context for passage in passages if passage.context]))
    bos = [] if tokenizer.bos_id is None else [np.array([tokenizer.bos_id], dtype)]
    eos = np.array([tokenizer.eos_id], dtype)

    parts = []
    for passage, ids in zip(passages, encoded, strict=True):
        if passage.context:
            context = next(contexts)
            # If a token spans the cut, dropping it would lose text.
            is_clean_cut = np.array_equal(context, ids[: len(context)])
            ids = ids[len(context) :] if is_clean_cut else encode([passage.text])[0]
        else:
            parts += bos
        parts.append(ids)
        if passage.ends_document:
            parts.append(eos)
    return np.concatenate(parts, dtype=dtype, casting="unsafe")


def _encoded_at_prompts(tokenizer: Tokenizer, passages: list[Passage]) -> list[_Encoded]:
    """Encode each example in segments cut at its answers, as a prompt is encoded at inference."""
    # Some tokenizers treat the start of a text specially, so a later segment follows an anchor
    # token, which is then dropped.
    anchor = tokenizer.engine.id_to_token(tokenizer.extras.turn_end_ids[0]) or ""
    cuts = []
    segments = []
    for passage in passages:
        answer_starts = [start for start, _ in passage.answers if start]
        own_cuts = [0, *answer_starts, len(passage.text)]
        cuts.append(own_cuts)
        for start, stop in pairwise(own_cuts):
            prefix = anchor if start else ""
            segments.append(prefix + passage.text[start:stop])
    encodings = iter(tokenizer.encode_with_offsets(segments))

    examples = []
    for own_cuts in cuts:
        first = next(encodings)
        example = _Encoded(first.ids, first.offsets)
        for start in own_cuts[1:-1]:
            segment = next(encodings)
            shift = start - len(anchor)
            example.ids.extend(segment.ids[1:])
            example.offsets.extend((begin + shift, end + shift) for begin, end in segment.offsets[1:])
        examples.append(example)
    return examples


def _encoded(tokenizer: Tokenizer, passages: list[Passage]) -> list[_Encoded]:
    """Return each example's tokens: those of its whole text, unless one would span a prompt's end."""
    wholes = tokenizer.encode([passage.text for passage in passages], special_tokens=True)
    examples = _encoded_at_prompts(tokenizer, passages)
    for number, whole in enumerate(wholes):
        ids = whole.tolist()
        # A tokenizer that adds or swallows a space at the cut cannot be cut there.
        segmented = examples[number].ids
        if ids != segmented and tokenizer.decode(ids) != tokenizer.decode(segmented):
            [encoding] = tokenizer.encode_with_offsets([passages[number].text])
            examples[number] = _Encoded(encoding.ids, encoding.offsets)
    return examples


def _mask(
    tokenizer: Tokenizer,
    example: _Encoded,
    answers: tuple[tuple[int, int], ...],
) -> np.ndarray:
    """Return which tokens count: those that hold any of an answer's characters."""
    ids, offsets = example
    mask = np.zeros(len(ids), bool)
    for start, stop in answers:
        first = bisect_right(offsets, start, key=itemgetter(1))
        if offsets[first][0] < start and ids[first] in tokenizer.added_ids:
            first += 1  # It is the prompt's last marker, which swallows the space after it.
        mask[first : bisect_left(offsets, stop, key=itemgetter(0))] = True
    mask[0] = False  # Nothing predicts it.
    return mask


def encode_chats(
    tokenizer: Tokenizer,
    passages: list[Passage],
    dtype: np.dtype,
) -> dict[str, np.ndarray]:
    """Return the tokens, their mask and the examples' lengths, each by the suffix of its file."""
    examples = _encoded(tokenizer, passages)
    masks = [_mask(tokenizer, example, passage.answers) for example, passage in zip(examples, passages, strict=True)]
    return {
        "": np.concatenate([np.array(example.ids, dtype) for example in examples]),
        MASK_SUFFIX: np.concatenate(masks),
        LENGTHS_SUFFIX: np.array([len(example.ids) for example in examples], "<u4"),
    }
