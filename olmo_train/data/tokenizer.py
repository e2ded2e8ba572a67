"""Tokenizers. Each, `bytes` too, is a `tokenizer.json`, which travels with data and checkpoints."""

import hashlib
import json
import re
from array import array
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import cached_property, reduce

import numpy as np
import tokenizers
from tokenizers import decoders, models, pre_tokenizers, trainers

from olmo_train.base.console import warn
from olmo_train.base.errors import UserError, require
from olmo_train.data.files.tokens import TOKENIZER_FILE, TokenFile
from olmo_train.data.tokenizer_extras import (
    Extras,
    read_extras,
    read_hf_extras,
    token_text,
    write_extras,
)
from olmo_train.data.vocabulary import add_tokens, is_spare, renamed_ids, with_new_names
from olmo_train.storage import Location, locate
from olmo_train.storage.hub import hub_file, is_hub_id

EOS = "<|endoftext|>"
BOS = "<|beginoftext|>"
USUAL_EOS = (
    EOS,
    "<|end_of_text|>",
    "</s>",
    "<eos>",
    "[EOS]",
    "<|eos|>",
    "<EOS_TOKEN>",
    "<\uff5cend▁of▁sentence\uff5c>",  # DeepSeek's has full-width bars.
    "[SEP]",
)
_USUAL_BOS = (
    BOS,
    "<|begin_of_text|>",
    "<|startoftext|>",
    "<s>",
    "<bos>",
    "[BOS]",
    "<|bos|>",
    "[CLS]",
)
_CHAT_MARKER = re.compile(
    r"im_(start|end)|\beo[tm](_id)?\b|(start|end)_of_turn|<\|(end|return)\|>",
    re.IGNORECASE,
)
# GPT-2's rule for splitting words, except that a combining mark or a joiner stays with its letter.
_WORDS = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}[\p{L}\p{M}\x{200C}\x{200D}]*| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_BYTE_TOKEN = re.compile("<0x..>")
_MAX_BYTES = 256 << 20
_MAX_VOCAB = 1 << 26


@dataclass
class Tokenizer:
    text: str  # the content of tokenizer.json
    eos_id: int | None  # the token between documents
    extras: Extras = field(default_factory=Extras)

    def _new_engine(self, special_tokens: bool) -> tokenizers.Tokenizer:
        engine = tokenizers.Tokenizer.from_str(self.text)
        # A file saved for inference may cut or pad every document.
        engine.no_truncation()
        engine.no_padding()
        # The library's flag means "as ordinary text".
        engine.encode_special_tokens = not special_tokens
        return engine

    @cached_property
    def engine(self) -> tokenizers.Tokenizer:
        """The engine for documents.

        It reads a special token such as "<|endoftext|>" as plain text.
        """
        return self._new_engine(special_tokens=False)

    @cached_property
    def _markup_engine(self) -> tokenizers.Tokenizer:
        """The engine for prompts and chats. It reads a special token in the text as that token."""
        return self._new_engine(special_tokens=True)

    @cached_property
    def _offsets_engine(self) -> tokenizers.Tokenizer:
        engine = self._new_engine(special_tokens=True)
        engine.post_processor = None  # It may trim the spaces off a token's offsets.
        return engine

    def __getstate__(self) -> dict[str, object]:
        return {"text": self.text, "eos_id": self.eos_id, "extras": self.extras}

    def first_id(self, *tokens: str | None) -> int | None:
        """Return the id of the first of these that is in the vocabulary."""
        ids = (self.engine.token_to_id(token) for token in tokens if token)
        return next((index for index in ids if index is not None), None)

    @property
    def template_bos_id(self) -> int | None:
        """Return the token that tokenizer.json itself puts before a text, as Llama's does."""
        encoding = self.engine.encode("a")
        is_added = encoding.special_tokens_mask[:1] == [1] and 0 in encoding.special_tokens_mask
        return encoding.ids[0] if is_added else None

    @cached_property
    def bos_id(self) -> int | None:
        """The token that the model's texts begin with, if they begin with one."""
        if not self.extras.bos:
            return None
        own = self.template_bos_id
        return self.first_id(self.extras.token("bos"), *_USUAL_BOS) if own is None else own

    @property
    def stop_ids(self) -> list[int]:
        eos = [] if self.eos_id is None else [self.eos_id]
        return list(dict.fromkeys([*self.extras.eos_ids, *eos, *self.extras.turn_end_ids]))

    @cached_property
    def added_ids(self) -> set[int]:
        return set(self.engine.get_added_tokens_decoder())

    @property
    def named_tokens(self) -> dict[str, str]:
        """Return `eos_token` and the like, as a chat template sees them."""
        spell = self.engine.id_to_token
        named = {"eos_token": None if self.eos_id is None else spell(self.eos_id)}
        for key, value in self.extras.settings.items():
            if key.endswith("_token"):
                named[key] = token_text(value)
        if self.bos_id is not None:
            named["bos_token"] = spell(self.bos_id)
        return {key: text for key, text in named.items() if text}

    def is_chat_marker(self, token: str) -> bool:
        """Return whether a token marks the turns of a chat, and not the ends of a document."""
        if token in USUAL_EOS + _USUAL_BOS:
            return False
        in_template = any(token in template for template in self.extras.chat_templates.values())
        return in_template or bool(_CHAT_MARKER.search(token))

    def with_bos(self, bos: bool) -> "Tokenizer":
        return replace(self, extras=replace(self.extras, bos=bos))

    def save(self, folder: Location) -> None:
        """Write the files from which `load_tokenizer` gives this tokenizer again."""
        (folder / TOKENIZER_FILE).write(self.text.encode())
        write_extras(folder, self.digest, self.eos_id, self.extras)

    @cached_property
    def vocab_size(self) -> int:
        return max(self.engine.get_vocab().values()) + 1

    @cached_property
    def digest(self) -> str:
        return hashlib.sha256(self.text.encode()).hexdigest()[:16]

    @cached_property
    def is_bytes(self) -> bool:
        return self.text == _bytes_tokenizer()

    def encode(self, texts: list[str], special_tokens: bool = False) -> list[np.ndarray]:
        """Return each text's ids, without BOS or EOS. `special_tokens` reads those in a text as such."""
        if self.is_bytes and not special_tokens:
            return [np.frombuffer(text.encode(), np.uint8) for text in texts]
        engine = self._markup_engine if special_tokens else self.engine
        encodings = engine.encode_batch_fast(texts, add_special_tokens=False)
        return [np.frombuffer(array("I", encoding.ids), np.uintc) for encoding in encodings]

    def encode_with_offsets(self, texts: list[str]) -> list[tokenizers.Encoding]:
        """Encode as `encode` does with `special_tokens`, keeping each token's span of characters."""
        return self._offsets_engine.encode_batch(texts, add_special_tokens=False)

    def spells_a_byte(self, index: int) -> bool:
        """Return whether a token is a byte fallback, such as <0x0A>."""
        return bool(_BYTE_TOKEN.fullmatch(self.engine.id_to_token(index) or ""))

    def encode_prompt(self, text: str, with_template: bool) -> list[int]:
        """Return a prompt's ids, after any BOS. `with_template` runs tokenizer.json's post-processor."""
        ids = self._markup_engine.encode(text, add_special_tokens=with_template).ids
        return ids if self.bos_id is None or ids[:1] == [self.bos_id] else [self.bos_id, *ids]

    def decode(self, ids: list[int]) -> str:
        return self.engine.decode(ids, skip_special_tokens=False)

    def byte_lengths(self, size: int) -> np.ndarray:
        """Return how many bytes of text each of `size` ids stands for: 0 for a special token."""
        byte_level = '"ByteLevel"' in json.dumps(json.loads(self.text)["decoder"])
        added = self.engine.get_added_tokens_decoder()
        lengths = np.zeros(max(size, self.vocab_size), np.int64)
        for token, index in self.engine.get_vocab().items():
            if index in added:
                lengths[index] = 0 if added[index].special else len(token.encode())
            elif byte_level:
                lengths[index] = len(token)
            elif _BYTE_TOKEN.fullmatch(token):
                lengths[index] = 1
            else:
                lengths[index] = len(token.replace("▁", " ").encode())
        return lengths[:size]


def _byte_level(model: models.Model) -> tokenizers.Tokenizer:
    engine = tokenizers.Tokenizer(model)
    engine.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    engine.decoder = decoders.ByteLevel()
    return engine


def _bytes_tokenizer() -> str:
    # A byte-level vocabulary spells a printable byte as itself, and the others as U+0100 onwards.
    alphabet = set(pre_tokenizers.ByteLevel.alphabet())
    stand_ins = iter(sorted(char for char in alphabet if ord(char) > 255))
    vocab = {chr(byte) if chr(byte) in alphabet else next(stand_ins): byte for byte in range(256)}
    engine = _byte_level(models.BPE(vocab, []))
    engine.add_special_tokens([EOS])
    return engine.to_str()


def train_bpe(texts: Iterable[str], vocab_size: int, bos: bool = False) -> Tokenizer:
    special = [EOS, BOS] if bos else [EOS]
    least = 256 + len(special)
    require(
        vocab_size >= least,
        f"a byte-level vocabulary needs at least {least} entries, not {vocab_size}",
    )
    require(
        vocab_size <= _MAX_VOCAB,
        f"--vocab-size is {vocab_size:,}, above the limit of {_MAX_VOCAB:,}",
    )
    engine = _byte_level(models.BPE())
    words = pre_tokenizers.Split(tokenizers.Regex(_WORDS), "isolated")
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    engine.pre_tokenizer = pre_tokenizers.Sequence([words, to_bytes])

    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=vocab_size,
        special_tokens=special,
        initial_alphabet=alphabet,
        show_progress=False,
    )
    engine.train_from_iterator(texts, trainer)
    return Tokenizer(engine.to_str(), engine.token_to_id(EOS))


def _parse(file: Location, eos_id: int | None) -> Tokenizer:
    tokenizer = Tokenizer(file.read_text(_MAX_BYTES), eos_id)
    try:
        _ = tokenizer.engine
    except Exception as error:  # tokenizers raises a bare Exception.
        raise UserError(f"{file} is not a tokenizer.json: {error}") from None
    return tokenizer


def _add_hf_extras(tokenizer: Tokenizer, find: Callable[[str], Location]) -> Tokenizer:
    """Add what the folder's other files say to the tokenizer, including the tokens that they add."""
    tokenizer.extras = read_hf_extras(find, tokenizer.engine.get_added_tokens_decoder())
    if add_tokens(tokenizer.engine, tokenizer.extras.settings):
        tokenizer = replace(tokenizer, text=tokenizer.engine.to_str())
    if tokenizer.eos_id is None:
        tokenizer.eos_id = tokenizer.first_id(tokenizer.extras.token("eos"), *USUAL_EOS)
    return tokenizer


def hf_tokenizer(find: Callable[[str], Location], eos_id: int | None) -> Tokenizer:
    """Return the tokenizer of a Hugging Face folder, whose files `find` gives by name."""
    return _add_hf_extras(_parse(find(TOKENIZER_FILE), eos_id), find)


def load_tokenizer(name: str, eos_id: int | None = None) -> Tokenizer:
    """Load a tokenizer: `bytes`, a `tokenizer.json`, a folder that holds one, or a hub id."""
    if name.lower() == "bytes":
        return Tokenizer(_bytes_tokenizer(), 256 if eos_id is None else eos_id)
    if is_hub_id(name):
        return hf_tokenizer(lambda file: locate(hub_file(name, file)), eos_id)

    file = locate(name)
    if not file.name.lower().endswith(".json") and not file.exists():
        file /= TOKENIZER_FILE
    tokenizer = _parse(file, eos_id)
    saved = read_extras(file.parent, tokenizer.digest)
    if not saved:
        return _add_hf_extras(tokenizer, lambda beside: file.parent / beside)
    saved_eos_id, tokenizer.extras = saved
    tokenizer.eos_id = saved_eos_id if eos_id is None else eos_id
    return tokenizer


def with_extras_of(model: Tokenizer | None, data: Tokenizer | None) -> Tokenizer | None:
    """Return the data's tokenizer, or else the model's, with the extras of both.

    The model's extras win, and the data's fill the gaps. But a template that rendered the data's
    conversations replaces the model's, since the model learns to follow it.
    """
    if not (model and data):
        return data or model
    extras = model.extras.over(data.extras).with_template_of(data.extras)
    renamed = {} if model.digest == data.digest else renamed_ids(model.engine, data.engine)
    if not renamed:
        return replace(data, extras=extras)

    # Keep the meaningful names: a base model's data must not undo its chat model's markers.
    are_spare_in_data = all(is_spare(in_data) for _, in_data in renamed.values())
    if are_spare_in_data and data.vocab_size <= model.vocab_size:
        text = model.text
        new_names = {in_data: in_model for in_model, in_data in renamed.values()}
    else:
        text = data.text
        new_names = dict(renamed.values())
    settings = with_new_names(extras.settings, new_names)
    return Tokenizer(text, data.eos_id, replace(extras, settings=settings))


def check_same_tokenizer(ours: Tokenizer | None, other: Tokenizer | None, whose: str) -> None:
    """Refuse tokenizers that disagree on an id. One may add tokens, or rename spare ones."""
    if not (ours and other) or ours.digest == other.digest:
        return
    renamed = renamed_ids(ours.engine, other.engine)
    markers = (ours.added_ids & other.added_ids) - {*other.stop_ids, other.bos_id}

    def describe(ids: list[int]) -> str:
        listed = []
        for index in ids[:10]:
            here, there = renamed[index]
            listed.append(f"id {index} is {here!r} here and {there!r} there")
        if len(ids) > 10:
            listed.append(f"and {len(ids) - 10:,} more")
        return ", ".join(listed)

    def may_be_renamed(index: int) -> bool:
        here, there = renamed[index]
        ours_has_moved = other.first_id(here) is not None and not is_spare(here)
        theirs_has_moved = ours.first_id(there) is not None and not is_spare(there)
        if ours_has_moved or theirs_has_moved:
            return False
        return is_spare(here) or is_spare(there) or index in markers

    clashes = [index for index in renamed if not may_be_renamed(index)]
    if clashes:
        raise UserError(
            f"the data was made by another tokenizer than that of {whose}: {describe(clashes)}. "
            "Prepare the data with that tokenizer"
        )
    if renamed:
        warn(f"the data's tokenizer renames tokens of {whose}: {describe(list(renamed))}")


def _extras_beside(files: list[TokenFile], digest: str) -> Extras:
    """Merge the extras in the folders of these token files."""
    folders = list(dict.fromkeys(file.location.parent for file in files if file.sidecar))
    with ThreadPoolExecutor(32) as pool:
        saved = pool.map(lambda folder: read_extras(folder, digest), folders)
        found = {folder: one[1] if one else Extras() for folder, one in zip(folders, saved, strict=True)}

    chats = {file.location.parent for file in files if file.is_chat}
    by_template = {str(extras.chat_templates): folder for folder, extras in found.items() if folder in chats}
    if len(by_template) > 1:
        first, second, *_ = by_template.values()
        warn(f"{first} and {second} were prepared with different chat templates; the model keeps that of {first}")

    by_bos = {bool(extras.bos): folder for folder, extras in found.items() if folder not in chats}
    if len(by_bos) > 1:
        warn(f"{by_bos[True]} was prepared with --bos and {by_bos[False]} without; prompts will get a BOS")
    return reduce(Extras.over, found.values())


def tokenizer_of(files: list[TokenFile]) -> Tokenizer | None:
    """Return the tokenizer that `prepare` left beside these files, if it did."""
    # The last file wins below, and it is plain text whose EOS separates documents.
    plain_last = sorted(files, key=lambda file: not file.is_chat)
    described = {file.sidecar["tokenizer"]: file for file in plain_last if file.sidecar}
    examples = ", ".join(str(file.location) for file in described.values())
    require(len(described) <= 1, f"these were made by different tokenizers: {examples}")

    for digest, file in described.items():
        beside = file.location.parent / TOKENIZER_FILE
        if beside.exists():
            tokenizer = _parse(beside, file.sidecar["eos_id"])
            require(
                tokenizer.digest == digest,
                f"{beside} is not the tokenizer that made {file.location}",
            )
            tokenizer.extras = _extras_beside(files, digest)
            return tokenizer
    return None
