"""Turns documents and conversations into what token files hold."""

from bisect import bisect_left, bisect_right
from functools import partial
from itertools import pairwise
from operator import itemgetter
from typing import NamedTuple

import numpy as np

from olmo_train.data.files.formats import LENGTHS_SUFFIX, MASK_SUFFIX
from olmo_train.data.prepare.documents import Piece
from olmo_train.data.tokenizer import Tokenizer


class _Encoded(NamedTuple):
    ids: list[int]
    offsets: list[tuple[int, int]]  # the characters that each token stands for


def encode_text(tokenizer: Tokenizer, pieces: list[Piece], dtype: np.dtype, special_tokens: bool) -> np.ndarray:
    """Returns the tokens, with the separators. A piece is encoded after its context, which is then dropped,
    because some tokenizers treat the start of a text specially."""
    encode = partial(tokenizer.encode, special_tokens=special_tokens)
    encoded = encode([piece.context + piece.text for piece in pieces])
    contexts = iter(encode([piece.context for piece in pieces if piece.context]))
    bos = [] if tokenizer.bos_id is None else [np.array([tokenizer.bos_id], dtype)]
    eos = np.array([tokenizer.eos_id], dtype)
    parts = []
    for piece, ids in zip(pieces, encoded, strict=True):
        if piece.context and not np.array_equal(context := next(contexts), ids[: len(context)]):
            ids = encode([piece.text])[0]  # A token spans the cut: lose no text.
        elif piece.context:
            ids = ids[len(context) :]
        parts += [ids] if piece.context else [*bos, ids]
        parts += [eos] if piece.ends_document else []
    return np.concatenate(parts, dtype=dtype, casting="unsafe")


def _encoded_at_prompts(tokenizer: Tokenizer, pieces: list[Piece]) -> list[_Encoded]:
    """Encodes each example in segments that begin at its answers, since a prompt is encoded without its answer."""
    # Some tokenizers treat the start of a text specially, so a later segment follows a token that is then dropped.
    anchor = tokenizer.engine.id_to_token(tokenizer.extras.turn_end_ids[0]) or ""
    cuts = [[0, *(start for start, _ in piece.answers if start), len(piece.text)] for piece in pieces]
    segments = [
        (anchor if start else "") + piece.text[start:stop]
        for piece, own_cuts in zip(pieces, cuts, strict=True)
        for start, stop in pairwise(own_cuts)
    ]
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


def _encoded(tokenizer: Tokenizer, pieces: list[Piece]) -> list[_Encoded]:
    """Returns each example's tokens. They are those of its whole text, unless one would span the end of a prompt."""
    wholes = tokenizer.encode([piece.text for piece in pieces], special_tokens=True)
    examples = _encoded_at_prompts(tokenizer, pieces)
    for number, whole in enumerate(wholes):
        ids = whole.tolist()
        # A tokenizer that adds or swallows a space at the cut cannot be cut there.
        if ids != examples[number].ids and tokenizer.decode(ids) != tokenizer.decode(examples[number].ids):
            [encoding] = tokenizer.encode_with_offsets([pieces[number].text])
            examples[number] = _Encoded(encoding.ids, encoding.offsets)
    return examples


def _mask(tokenizer: Tokenizer, example: _Encoded, answers: tuple[tuple[int, int], ...]) -> np.ndarray:
    """Returns which tokens count: those that hold any of an answer's characters."""
    ids, offsets = example
    mask = np.zeros(len(ids), bool)
    for start, stop in answers:
        first = bisect_right(offsets, start, key=itemgetter(1))
        if offsets[first][0] < start and ids[first] in tokenizer.added_ids:
            first += 1  # It is the prompt's last marker, which swallows the space after it.
        mask[first : bisect_left(offsets, stop, key=itemgetter(0))] = True
    mask[0] = False  # Nothing predicts it.
    return mask


def encode_chats(tokenizer: Tokenizer, pieces: list[Piece], dtype: np.dtype) -> dict[str, np.ndarray]:
    """Returns the tokens, their mask and the examples' lengths, by what each file adds to the token file's name."""
    examples = _encoded(tokenizer, pieces)
    masks = [_mask(tokenizer, example, piece.answers) for example, piece in zip(examples, pieces, strict=True)]
    return {
        "": np.concatenate([np.array(example.ids, dtype) for example in examples]),
        MASK_SUFFIX: np.concatenate(masks),
        LENGTHS_SUFFIX: np.array([len(example.ids) for example in examples], "<u4"),
    }
