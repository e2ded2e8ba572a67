"""Keeps what `${oc.env:NAME}` gives out of all that a run saves: the reference is saved in its place."""

import hashlib
import os
import re
from collections.abc import Iterator
from functools import cache
from typing import Any

from olmo_train.base.errors import UserError, redact, remember_secret, require

_VARIABLE = re.compile(r"\$\{\s*oc\.env\s*:[\s'\"]*(\w+)[^{}]*\}")
_INTERPOLATION = re.compile(r"\$\{[^{}]*\}")
# What is left of a URL's password or query once its interpolations are taken out.
_EMPTY_CREDENTIAL = re.compile(r"(?<=://)(?:[^/@:]*:)?@|[?&](?:[\w-]+=)?(?=&|$)")
_SMALLEST_SECRET_NUMBER = 10**7  # A shorter number is a setting, such as a width, which a run has to record.


class Secret:
    """A value that came from the environment."""

    reference: str  # the config's text for it
    depth: int  # how many levels above this value the reference stood, if it gave a list or a mapping


class _SecretText(Secret, str):
    pass


class _SecretNumber(Secret, int):
    pass


class Reference(str):
    """The text of an interpolation, in place of a value that was not saved."""


class GuardedValues(dict[str, Any]):
    """A mapping that refuses to hand out a reference as if it were the value."""

    def __getitem__(self, key: str) -> Any:
        value = super().__getitem__(key)
        if isinstance(value, dict):
            return GuardedValues(value)
        if references := references_in(value):
            raise UserError(
                f"{key} under extra came from {references[0]}, and the checkpoint does not hold its value. "
                "Set that variable as it was in training"
            )
        return value

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401 (that would call this)


def leaves(tree: Any) -> Iterator[Any]:
    if isinstance(tree, dict | list | tuple):
        for value in tree.values() if isinstance(tree, dict) else tree:
            yield from leaves(value)
    else:
        yield tree


def references_in(tree: Any) -> list[Reference]:
    return [leaf for leaf in leaves(tree) if isinstance(leaf, Reference)]


def as_secret(value: Any, reference: str, depth: int = 0) -> Any:
    """Returns `value`, with each text and long number in it marked as what `reference` gave."""
    if isinstance(value, dict):
        return {key: as_secret(item, reference, depth + 1) for key, item in value.items()}
    if isinstance(value, list):
        return [as_secret(item, reference, depth + 1) for item in value]

    secret: Secret
    if isinstance(value, str):
        secret = _SecretText(value)
    elif isinstance(value, int) and abs(value) >= _SMALLEST_SECRET_NUMBER:
        secret = _SecretNumber(value)
    else:
        return value
    secret.reference = _without_written_credentials(reference)
    secret.depth = depth

    remember_secret(str(value), secret.reference)
    for name in _VARIABLE.findall(reference):
        remember_secret(os.environ.get(name, ""), f"${{oc.env:{name}}}")
    return secret


def _without_written_credentials(reference: str) -> str:
    """Redacts a URL whose password or query is written out, and keeps one that takes them from variables."""
    written = _EMPTY_CREDENTIAL.sub("", _INTERPOLATION.sub("", reference))
    return reference if redact(written) == written else redact(reference)


def without_secrets(tree: Any) -> Any:
    """Returns plain data with a reference for each secret, and no password or signature in any URL."""
    if isinstance(tree, Secret):
        return Reference(tree.reference)
    if isinstance(tree, dict | list | tuple):
        if whole := _secret_at_depth(tree, 0):
            return Reference(whole.reference)
        if isinstance(tree, dict):
            return {key: without_secrets(value) for key, value in tree.items()}
        return [without_secrets(value) for value in tree]
    if isinstance(tree, str) and not isinstance(tree, Reference):
        return redact(tree)
    return tree


def _secret_at_depth(tree: Any, depth: int) -> Secret | None:
    """Returns a secret in `tree` whose reference stood `depth` levels above `tree`."""
    if isinstance(tree, Secret):
        return tree if tree.depth == depth else None
    if isinstance(tree, dict | list | tuple):
        for value in tree.values() if isinstance(tree, dict) else tree:
            if found := _secret_at_depth(value, depth + 1):
                return found
    return None


def hidden_like(old: Any, new: Any) -> Any:
    """Returns `old` without its values in the places where `new` has secrets. Release 0.2 saved those values."""
    if isinstance(old, Reference):
        return old
    if isinstance(new, Secret) and old is not None:
        return new if old == new else "another value"
    if isinstance(old, dict) and isinstance(new, dict):
        return {key: hidden_like(value, new.get(key)) for key, value in old.items()}
    if isinstance(old, list) and isinstance(new, list):
        return [hidden_like(value, new[i] if i < len(new) else None) for i, value in enumerate(old)]
    return old


def require_values(tree: Any, key: str) -> None:
    """Refuses options that came out of a checkpoint with a reference in place of a value."""
    references = references_in(tree)
    require(not references, f"{key} holds {', '.join(references)}, whose value is not saved; use your own config file")


@cache
def _salted_hash(value: str, salt: str) -> str:
    digest = hashlib.scrypt(value.encode(errors="replace"), salt=salt.encode(), n=1 << 14, r=8, p=1, dklen=8)
    return f"{salt}:{digest.hex()}"


@cache
def _new_hash(value: str) -> str:
    return _salted_hash(value, salt=os.urandom(8).hex())


def describe_secrets(tree: Any, with_hashes: bool) -> dict[str, str]:
    """Returns each reference that `tree` is saved with, and a hash of its value or else an empty text."""
    hashes = dict.fromkeys(map(str, references_in(without_secrets(tree))), "")
    for leaf in leaves(tree):
        if with_hashes and isinstance(leaf, Secret) and not leaf.depth:
            hashes[leaf.reference] = _new_hash(str(leaf))
    return hashes


def with_known_secrets(saved: Any, hashes: dict[str, str]) -> Any:
    """Returns saved values, with each secret that this environment shares with the run that saved them.

    The hash proves that the checkpoint's author had the value, so a checkpoint cannot ask for a secret of ours.
    """
    if isinstance(saved, dict):
        return {key: with_known_secrets(value, hashes) for key, value in saved.items()}
    if isinstance(saved, list):
        return [with_known_secrets(value, hashes) for value in saved]
    if not isinstance(saved, str) or saved not in hashes:
        return saved

    value = _VARIABLE.sub(lambda match: os.environ.get(match[1], ""), saved)
    salt = hashes[saved].partition(":")[0]
    if not salt or _salted_hash(value, salt) != hashes[saved]:
        return Reference(saved)
    return as_secret(int(value) if re.fullmatch(r"-?[1-9]\d*", value) else value, saved)
