"""Reads the `data` entry of a checkpoint of version 1 or 2, which describes one era, as a history."""

from dataclasses import replace
from typing import Any

from olmo_train.config.schema import convert
from olmo_train.data.history import Contents, Cursor, DataHistory, Era, MaskRecord, Mix, Part, Shuffle, SourceStart


def _contents(fingerprint: dict[str, Any], name: str) -> Contents:
    files = fingerprint["sources"][name]
    seq_len = fingerprint["seq_len"]
    unknown = [None] * len(files)  # Version 1 knows only the start of each file.
    windows = fingerprint.get("windows", {}).get(name, unknown)
    masks = fingerprint.get("masks", {}).get(name, unknown)

    parts = [
        Part(n_tokens, digest, window, mask and MaskRecord(*mask), location)
        for (location, n_tokens, digest), window, mask in zip(files, windows, masks, strict=True)
    ]
    n_samples = fingerprint.get("sizes", {}).get(name) or sum(part.n_tokens // seq_len for part in parts)
    return Contents(parts, seq_len, n_samples, fingerprint.get("packings", {}).get(name))


def _with_cursors(history: DataHistory, stored: list[dict[str, Any]]) -> DataHistory:
    for cursor in stored:
        identities = [file.split(":") for file in cursor["files"]]
        parts = [Part(int(n_tokens), digest) for n_tokens, digest in identities]
        shuffle: Shuffle = convert(Shuffle, cursor["shuffle"])

        n_samples = sum(part.n_tokens // cursor["seq_len"] for part in parts)
        contents = Contents(parts, cursor["seq_len"], n_samples)
        if shuffle.order == "keyed" and shuffle.size != n_samples:  # It was packed, and nothing else says so.
            contents = replace(contents, n_samples=shuffle.size, packing="unknown")

        history, index = history.with_contents(contents)
        history = replace(history, seen=[*history.seen, Cursor(index, shuffle, cursor["drawn"])])
    return history


def history_from_fingerprint(fingerprint: dict[str, Any]) -> DataHistory:
    stages = fingerprint.get("history", {})
    history = _with_cursors(DataHistory(), stages.get("earlier", []))
    unclaimed = list(history.seen) if stages.get("continues") else []
    n_ignored = len(history.seen) - len(unclaimed)

    sources = []
    for name in fingerprint["sources"]:
        contents = _contents(fingerprint, name)
        history, index = history.with_contents(contents)
        size = fingerprint["epoch_size"] if fingerprint["order"] == "olmo" else contents.n_samples
        cursor = Cursor(index, Shuffle(fingerprint["order"], fingerprint["seed"], name, 0, size))
        for earlier in unclaimed:
            theirs = history.contents[earlier.contents]
            if (theirs.used_parts, theirs.seq_len) == (contents.used_parts, contents.seq_len):
                cursor = replace(earlier, contents=index)
                unclaimed.remove(earlier)
                break
        sources.append(SourceStart(name, cursor))

    mixes = [Mix(start, weights) for start, weights in fingerprint["stages"]]
    era = Era(
        fingerprint["seed"], fingerprint["order"], fingerprint["seq_len"], fingerprint["epoch_size"], sources, mixes
    )
    history = _with_cursors(history, fingerprint.get("also_seen", []))
    return replace(history, eras=[era], n_ignored=n_ignored)
