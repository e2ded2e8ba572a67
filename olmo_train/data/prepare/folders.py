"""Finds the files that hold the data, among all that a folder or a glob has."""

import os
import re
from collections.abc import Callable
from fnmatch import fnmatchcase

from olmo_train.base.console import warn
from olmo_train.base.errors import require
from olmo_train.data.prepare.documents import kind_of
from olmo_train.storage import Location, locate

_METADATA = re.compile(
    r"dataset_(infos?|dict)\.json|dataset-metadata\.json|croissant\.json|_SUCCESS|_(common_)?metadata"
)
_PAPERWORK = re.compile(
    r"((readme|licen[cs]e)([-_.]\w+)?|copying|notice|citation|changelog|contributing|datasheet|checksums|\w+sums)"
    r"(\.(md|txt|rst|cff|bib|pdf))?|.*\.(md5|sha256|crc)",
    re.IGNORECASE,
)
_IMAGE = re.compile(r".*\.(png|jpe?g|gif|webp|ico)", re.IGNORECASE)
# The keys of a dataset card's front matter that other Markdown does not have.
_CARD = re.compile(
    rb"(\xef\xbb\xbf)?---\r?\n((?!---).*\n)*?(license|dataset_info|configs|task_categories|size_categories|pretty_name):"
)
_SPLITS = {
    "train": "train",
    "test": "held",
    "validation": "held",
    "valid": "held",
    "val": "held",
    "dev": "held",
}


def _is_card(file: Location) -> bool:
    """Return whether a file is a Hugging Face dataset card."""
    if file.name.lower() != "readme.md" or file.stat().size == 0:
        return False
    return bool(_CARD.match(file.read(0, 8192)))


def _not_data(files: list[Location]) -> set[Location]:
    """Return the images and, if these files are a dataset's, those that only describe it."""
    described = {file.parent for file in files if _METADATA.fullmatch(file.name) or _is_card(file)}
    saved_to_disk = {file.parent for file in files if file.name == "state.json"} & described
    is_dataset = described or any(kind_of(file) != "text" for file in files)

    def is_passed_over(file: Location) -> object:
        return (
            _IMAGE.fullmatch(file.name)
            or (is_dataset and (_METADATA.fullmatch(file.name) or _PAPERWORK.fullmatch(file.name)))
            or (file.parent in described and file.name.endswith(".py"))  # the script that loads or built it
            or (file.parent in saved_to_disk and re.fullmatch(r"state\.json|cache-.*\.arrow", file.name))
        )

    return set(filter(is_passed_over, files))


def _split_of(file: Location) -> str | None:
    """Return "train" or "held" if the name of a dataset's file or folder begins with a split's."""
    first_words = (re.split(r"[-_.]", name.lower())[0] for name in (file.name, file.parent.name))
    splits = (_SPLITS[word] for word in first_words if word in _SPLITS)
    return None if kind_of(file) == "text" else next(splits, None)


def _held_out(files: list[Location]) -> set[Location]:
    """Return the files of the test and validation splits, if the training split is there too."""
    splits = {file: _split_of(file) for file in files}
    if "train" not in splits.values():
        return set()
    return {file for file in files if splits[file] == "held"}


def _begins_with(parts: list[str], pattern: list[str]) -> bool:
    """Return whether a path begins with names that match a glob's, in which `**` spans folders."""
    if not pattern:
        return True
    if pattern[0] == "**":
        return any(_begins_with(parts[skipped:], pattern[1:]) for skipped in range(len(parts) + 1))
    if not parts:
        return False
    return fnmatchcase(parts[0], pattern[0]) and _begins_with(parts[1:], pattern[1:])


def _is_excluded(file: Location, given: Location, pattern: str) -> bool:
    """Return whether a glob matches a file or a folder that it is in, in any letter case."""
    names = [name for name in pattern.lower().split("/") if name not in ("", ".")]
    path = file.url
    if len(names) == 1:
        # A bare name must not match the folders above the input.
        path = path.removeprefix(re.split(r"[*?[]", given.url)[0].rpartition("/")[0])
    elif "://" not in path:
        path = os.path.abspath(path)  # noqa: PTH100
    return _begins_with([name for name in path.lower().split("/") if name], ["**", *names])


def find_inputs(
    inputs: list[str], exclude: list[str], is_output: Callable[[str], object]
) -> tuple[list[Location], dict[Location, str]]:
    """Return the files to read, and the files passed over with the reason for each.

    Each file comes once, in the order given and by name within a folder. A file that is named is
    read, unless it is excluded. `is_output` tells by its name a file that `prepare` wrote.
    """
    files: list[Location] = []
    passed_over: dict[Location, str] = {}
    unused_patterns = set(exclude)
    for name in inputs:
        named = locate(name)
        found = named.glob()
        is_literal = found == [named]
        is_file = is_literal and named.exists()
        if is_literal and not is_file:
            found = sorted(set(named.match(["**"])))
        require(found, f"{named} does not exist, or is a folder with no files")
        found = [file for file in found if not is_output(file.name)]

        excluded = set()
        for pattern in exclude:
            matched = {file for file in found if _is_excluded(file, named, pattern)}
            if matched:
                excluded |= matched
                unused_patterns.discard(pattern)

        if is_file and len(inputs) > 1 and not excluded and _is_card(named):
            warn(f"{named} looks like a dataset's card, and is read as text; name the folder to pass over it")
        not_data = set() if is_file else _not_data(found) - excluded
        data = [file for file in found if file not in not_data and file not in excluded]
        held_out = _held_out(data)
        files += [file for file in data if file not in held_out]
        passed_over |= dict.fromkeys(held_out, "which is in a held-out split")
        passed_over |= dict.fromkeys(not_data, "which is not data")

    for pattern in sorted(unused_patterns):
        warn(f"--exclude {pattern} matches no file")
    unique = dict.fromkeys(files)
    unread = {file: why for file, why in sorted(passed_over.items()) if file not in unique}
    return list(unique), unread
