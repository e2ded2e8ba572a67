"""Reads another trainer's config key by key, so that no key is ignored by accident."""

from typing import Any, ClassVar, Self

from olmo_train.base.errors import UserError, require
from olmo_train.config.schema import convert, unknown_key


class ForeignSection:
    """Hands out a section's values with its trainer's defaults, and knows afterwards which keys nobody asked for."""

    TRAINER: ClassVar[str]
    MACHINERY: ClassVar[dict[str, str]]  # by kind of section, the keys that change how it runs and not what it computes

    def __init__(self, values: Any, prefix: str, opened: list[Any], kind: str | None = None) -> None:
        require(isinstance(values, dict | None), f"{prefix[:-1]} must be a mapping of keys")
        self.values, self.prefix, self.opened = values or {}, prefix, opened
        self.machinery = self.MACHINERY.get(prefix if kind is None else kind, "").split()
        self.asked: list[str] = []
        opened.append(self)

    def raw(self, key: str) -> Any:
        self.asked.append(key)
        return self.values.get(key)

    def get(self, key: str, kind: Any, default: Any = None) -> Any:
        value = self.raw(key)
        return (
            convert(kind | None if default is None else kind, value, self.prefix + key)
            if key in self.values
            else default
        )

    def section(self, key: str, kind: str | None = None) -> Self:
        return type(self)(self.raw(key), f"{self.prefix}{key}.", self.opened, kind)

    def choice(self, key: str, default: Any, meanings: dict[Any, Any]) -> Any:
        value = self.get(key, bool if isinstance(default, bool) else str | None, default)
        if (value := value.lower() if isinstance(value, str) else value) not in meanings:
            shown, allowed = str(value).lower(), " or ".join(str(name).lower() for name in meanings)
            origin = "" if key in self.values else f" ({self.TRAINER}'s default)"
            raise UserError(f"{self.prefix}{key}: {shown}{origin} is not supported; olmo_train takes {allowed}")
        return meanings[value]

    def refuse(self, *keys: str) -> None:
        for key in keys:
            unset = str(self.raw(key)).lower() in ("none", "false", "0", "[]", "{}")
            require(unset, f"{self.prefix}{key} would change the result, and olmo_train has no counterpart")

    def dropped(self) -> list[str]:
        unread = [key for key in self.values if key not in self.asked]
        for key in unread:
            require(key in self.machinery, unknown_key(self.prefix, key, self.asked + self.machinery))
        return [self.prefix + key for key in unread if self.values[key] is not None]
