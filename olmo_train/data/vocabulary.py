"""Tokens that are added to a vocabulary outside its tokenizer.json, and tokens that two vocabularies name otherwise."""

import re
from typing import Any

import tokenizers
from tokenizers import AddedToken

from olmo_train.base.console import warn
from olmo_train.data.tokenizer_extras import token_text

# A numbered placeholder, such as <|reserved_special_token_3|> or [unused7]. <0x41> is a byte.
_SPARE = re.compile(r"(?!<0x)[<\[].*\D\d+\W*[>\]]")
_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
# In the order in which transformers gives ids to those that a vocabulary lacks.
_ROLES = ("bos", "eos", "unk", "sep", "pad", "cls", "mask")


def is_spare(token: str) -> bool:
    """Returns whether a token is a placeholder, which a model's makers leave for later use."""
    return bool(_SPARE.fullmatch(token))


def renamed_ids(one: tokenizers.Tokenizer, other: tokenizers.Tokenizer) -> dict[int, tuple[str, str]]:
    """Returns the ids that both vocabularies have under different names, with both names."""
    names = {index: token for token, index in one.get_vocab().items()}
    other_names = {index: token for token, index in other.get_vocab().items()}
    shared = sorted(names.keys() & other_names.keys())
    return {index: (names[index], other_names[index]) for index in shared if names[index] != other_names[index]}


def _flags(token: object) -> dict[str, bool]:
    given = token if isinstance(token, dict) else {}
    return {flag: bool(given[flag]) for flag in _FLAGS if flag in given}


def _special_tokens_to_add(settings: dict[str, Any], known: set[str]) -> list[AddedToken]:
    """Returns the special tokens that the settings name without an id, and that are not in `known`."""
    listed = list(settings.get("additional_special_tokens") or [])
    named = [settings.get(f"{role}_token") for role in _ROLES]
    missing = {}
    for token in named + listed:
        text = token_text(token)
        if text and text not in known:
            missing[text] = token

    # A pad or mask token alone is never part of a text, and the model has no row for it.
    in_texts = [settings.get("bos_token"), settings.get("eos_token"), *listed]
    if not any(token_text(token) in missing for token in in_texts):
        return []
    return [AddedToken(text, **_flags(token) | {"special": True}) for text, token in missing.items()]


def add_tokens(engine: tokenizers.Tokenizer, settings: dict[str, Any]) -> bool:
    """Adds the tokens that only tokenizer_config.json has, as transformers does. Returns whether there were any."""
    present = {token.content: token for token in engine.get_added_tokens_decoder().values()}
    numbered = {int(index): token for index, token in settings.get("added_tokens_decoder", {}).items()}

    new = []
    stated_ids = {}
    for index, token in sorted(numbered.items()):
        text = token_text(token) or ""
        flags = _flags(token)
        if text not in present or any(getattr(present[text], flag) != flags[flag] for flag in flags):
            new.append(AddedToken(text, **flags))
            stated_ids[text] = index
    new += _special_tokens_to_add(settings, {*present, *stated_ids})
    engine.add_tokens(new)

    for text, index in stated_ids.items():
        actual = engine.token_to_id(text)
        if actual != index:
            warn(f"the tokenizer's settings give {text} the id {index}; here and in transformers, it gets {actual}")
    return bool(new)


def with_new_names(settings: dict[str, Any], new_names: dict[str, str]) -> dict[str, Any]:
    """Returns the settings with their tokens renamed. transformers would add an old name as a new token."""

    def renamed(token: object) -> object:
        return new_names.get(token_text(token) or "", token)

    result = {key: renamed(value) if key.endswith("_token") else value for key, value in settings.items()}
    result.pop("added_tokens_decoder", None)
    if listed := settings.get("additional_special_tokens"):
        result["additional_special_tokens"] = [renamed(token) for token in listed]
    return result
