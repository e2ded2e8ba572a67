"""Reads another trainer's config key by key, so that no key is ignored by accident."""

from typing import Any, ClassVar, Self

from olmo_train.base.errors import UserError, require
from olmo_train.config.schema import convert, unknown_key


class ForeignSection:
    """A section of another trainer's config, which records the keys that are read."""

    TRAINER: ClassVar[str]
    # By kind of section, the keys that change how the trainer runs and not what it computes.
    MACHINERY: ClassVar[dict[str, str]]

    def __init__(
        self,
        values: Any,
        prefix: str,
        opened: list[Any],
        kind: str | None = None,
    ) -> None:
        require(isinstance(values, dict | None), f"{prefix[:-1]} must be a mapping of keys")
        self.values = values or {}
        self.prefix = prefix
        self.opened = opened
        self.machinery = self.MACHINERY.get(prefix if kind is None else kind, "").split()
        self.asked: list[str] = []
        opened.append(self)

    def raw(self, key: str) -> Any:
        self.asked.append(key)
        return self.values.get(key)

    def get(self, key: str, kind: Any, default: Any = None) -> Any:
        """Return a key's value as the type `kind`, or `default` if the key is absent."""
        value = self.raw(key)
        if key not in self.values:
            return default
        if default is None:
            kind = kind | None
        return convert(kind, value, self.prefix + key)

    def section(self, key: str, kind: str | None = None) -> Self:
        return type(self)(self.raw(key), f"{self.prefix}{key}.", self.opened, kind)

    def choice(self, key: str, default: Any, meanings: dict[Any, Any]) -> Any:
        """Return what a key's value means to us, and refuse a value that is not in `meanings`."""
        value = self.get(key, bool if isinstance(default, bool) else str | None, default)
        if isinstance(value, str):
            value = value.lower()
        if value not in meanings:
            shown = str(value).lower()
            allowed = " or ".join(str(name).lower() for name in meanings)
            origin = "" if key in self.values else f" ({self.TRAINER}'s default)"
            raise UserError(f"{self.prefix}{key}: {shown}{origin} is not supported; olmo_train takes {allowed}")
        return meanings[value]

    def refuse(self, *keys: str) -> None:
        """Refuse any of these keys that is turned on."""
        for key in keys:
            unset = str(self.raw(key)).lower() in ("none", "false", "0", "[]", "{}")
            require(
                unset,
                f"{self.prefix}{key} would change the result, and olmo_train has no counterpart",
            )

    def dropped(self) -> list[str]:
        """Return the machinery keys that were set and not read. Refuse any other unread key."""
        unread = [key for key in self.values if key not in self.asked]
        for key in unread:
            require(
                key in self.machinery,
                unknown_key(self.prefix, key, self.asked + self.machinery),
            )
        return [self.prefix + key for key in unread if self.values[key] is not None]


def repetition_filter(section: ForeignSection) -> dict[str, int]:
    """Return an instance filter, which OLMo and OLMo-core write alike, as our repetition filter."""
    return {
        "min_period": section.get("repetition_min_period", int, 1),
        "max_period": section.get("repetition_max_period", int, 13),
        "max_count": section.get("repetition_max_count", int, 32),
    }
