"""Pairs the sources of a config with those that a run has recorded."""

from olmo_train.data.history import Contents


def match_sources(old: dict[str, Contents], new: dict[str, Contents]) -> dict[str, str]:
    """Returns the old name of each source that was there before. Its tokens count for more than its name."""
    matched: dict[str, str] = {}

    def holds_the_same(name: str, old_name: str) -> bool:
        return [part.identity for part in new[name].parts] == [part.identity for part in old[old_name].parts]

    def are_unmatched(name: str, old_name: str) -> bool:
        return name not in matched and old_name not in matched.values()

    for name in new:  # unchanged
        if name in old and holds_the_same(name, name):
            matched[name] = name

    for name in new:  # renamed
        for old_name in old:
            if are_unmatched(name, old_name) and holds_the_same(name, old_name):
                matched[name] = old_name

    for name in new:  # with other tokens
        if name in old and are_unmatched(name, name):
            matched[name] = name
    return matched
