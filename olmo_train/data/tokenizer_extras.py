"""What comes beside a tokenizer.json: chat templates, named and stop tokens, sampling settings."""

import json
import re
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from tokenizers import AddedToken

from olmo_train.base.console import warn
from olmo_train.base.errors import UserError, require
from olmo_train.config.schema import convert
from olmo_train.storage import DeniedError, Location, MissingError
from olmo_train.storage.hub import NotCachedError

EXTRAS_FILE = "tokenizer_extras.json"
FORMAT = "olmo_train.tokenizer_extras"
VERSION = 1
SETTINGS_FILE = "tokenizer_config.json"
GENERATION_FILE = "generation_config.json"
TEMPLATE_FILE = "chat_template.jinja"
TOOL_TEMPLATE_FILE = "additional_chat_templates/tool_use.jinja"
ADDED_TOKENS_FILE = "added_tokens.json"
TOKEN_MAP_FILE = "special_tokens_map.json"
TOKEN_ID_KEYS = ("bos_token_id", "eos_token_id", "pad_token_id")
_MAX_BYTES = 16 << 20
# These name code, files or a machine, or would override what tokenizer.json says.
_NOT_CARRIED = {
    "auto_map",
    "tokenizer_class",
    "processor_class",
    "backend",
    "name_or_path",
    "is_local",
}
_NOT_CARRIED |= {"local_files_only", "token", "use_auth_token", "add_bos_token", "add_eos_token"}
_NOT_CARRIED |= {"_from_model_config", "_commit_hash", "transformers_version"}


@dataclass(frozen=True)
class Extras:
    bos: bool | None = None  # whether the model's texts begin with BOS; None where nothing tells
    # As in tokenizer_config.json, with the chat template.
    settings: dict[str, Any] = field(default_factory=dict)
    generation: dict[str, Any] = field(default_factory=dict)  # as in generation_config.json
    token_ids: dict[str, Any] = field(default_factory=dict)  # the TOKEN_ID_KEYS of config.json
    # The tokens that end an answer. `prepare --chat` sets them.
    turn_end_ids: list[int] = field(default_factory=list)

    def over(self, other: "Extras") -> "Extras":
        """Return these extras, with `other` filling the gaps. A BOS from either one is kept."""
        bos = other.bos
        if self.bos is not None:
            bos = self.bos or bool(other.bos)
        merged = Extras(
            bos=bos,
            settings=other.settings | self.settings,
            # Sampling settings make sense only together.
            generation=self.generation or other.generation,
            token_ids=other.token_ids | self.token_ids,
            turn_end_ids=self.turn_end_ids,
        )
        return merged.with_template_of(self if self.turn_end_ids else other)

    def with_template_of(self, data: "Extras") -> "Extras":
        """Take the template of `data`, and the tokens that it names, if `data` is of conversations."""
        if not data.turn_end_ids:
            return self
        source = " ".join(data.chat_templates.values())
        keys = {"chat_template", *re.findall(r"\w+_token\b", source)}
        settings = {key: value for key, value in self.settings.items() if key not in keys}
        settings |= {key: value for key, value in data.settings.items() if key in keys}
        return replace(self, settings=settings, turn_end_ids=data.turn_end_ids)

    def token(self, role: str) -> str | None:
        """Return the text of the token that has a role such as "bos", "eos", "unk" or "pad"."""
        return token_text(self.settings.get(f"{role}_token"))

    @property
    def chat_templates(self) -> dict[str, str]:
        """The templates by name: `default`, and perhaps `tool_use` for conversations with tools."""
        given = self.settings.get("chat_template")
        if isinstance(given, list):
            return {named["name"]: named["template"] for named in given}
        if isinstance(given, dict):
            return given
        return {"default": given} if given else {}

    @property
    def chat_template(self) -> str | None:
        return self.chat_templates.get("default")

    @property
    def eos_ids(self) -> list[int]:
        """The model's stop tokens, from its generation settings or else from its config."""
        ids = self.generation.get("eos_token_id", self.token_ids.get("eos_token_id", []))
        return ids if isinstance(ids, list) else [ids]


def token_text(token: object) -> str | None:
    text = token.get("content") if isinstance(token, dict) else token
    return text if isinstance(text, str) else None


def _json_object(text: str, name: object) -> dict[str, Any]:
    try:
        content = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise UserError(f"{name} is not a JSON object: {error}") from None
    require(isinstance(content, dict), f"{name} is not a JSON object")
    return content


def _numbered_tokens(ids: dict[str, Any], settings: dict[str, Any]) -> dict[str, Any]:
    """Return the content of added_tokens.json in the form of `added_tokens_decoder`."""
    named = [value for key, value in settings.items() if key.endswith("_token")]
    special = {token_text(token) for token in [*named, *settings.get("additional_special_tokens", [])]}
    return {
        str(index): {"content": text, "special": text in special, "normalized": text not in special}
        for text, index in ids.items()
    }


def _repeats(numbered: dict[str, Any], added: dict[int, AddedToken]) -> bool:
    """Return whether `added_tokens_decoder` only repeats tokenizer.json, as it usually does."""
    by_text = {token.content: token for token in added.values()}
    for token in numbered.values():
        known = by_text.get(token["content"])
        if known is None:
            return False
        if any(getattr(known, flag, value) != value for flag, value in token.items()):
            return False
    return True


def _require_well_formed(settings: dict[str, Any], file: str) -> None:
    numbered = settings.get("added_tokens_decoder", {})
    require(
        isinstance(numbered, dict)
        and all(index.isdigit() and isinstance(token, dict) and token_text(token) for index, token in numbered.items()),
        f"{file}: added_tokens_decoder must give each id an object with a content",
    )
    templates = settings.get("chat_template")
    if isinstance(templates, list):
        is_named = all(isinstance(named, dict) and {"name", "template"} <= named.keys() for named in templates)
        require(is_named, f"{file}: each item of chat_template must have a name and a template")


def read_hf_extras(find: Callable[[str], Location], added: dict[int, AddedToken]) -> Extras:
    """Read the files of a Hugging Face folder, any of which may be missing.

    `find` gives a file by its name, and `added` has the added tokens of its tokenizer.json.
    """

    def read(name: str) -> str | None:
        try:
            return find(name).read_text(_MAX_BYTES)
        except (MissingError, DeniedError):
            # A bucket that may not be listed answers 403 for a missing key.
            return None
        except NotCachedError as error:
            warn(f"{error}; going on without it")
            return None

    def carried(name: str) -> dict[str, Any]:
        text = read(name)
        content = _json_object(text, find(name)) if text else {}
        wanted = (key for key in content if key not in _NOT_CARRIED and not key.endswith("_file"))
        return {key: content[key] for key in wanted if content[key] is not None}

    settings = carried(SETTINGS_FILE)
    # Only without this key does transformers read the two older files.
    is_older_form = "added_tokens_decoder" not in settings
    if is_older_form:
        settings |= carried(TOKEN_MAP_FILE)
    if isinstance(settings.get("extra_special_tokens"), list):
        # transformers 5 writes this, and 4 fails on it.
        settings["additional_special_tokens"] = settings.pop("extra_special_tokens")
    if is_older_form:
        ids = _json_object(read(ADDED_TOKENS_FILE) or "{}", ADDED_TOKENS_FILE)
        present = {token.content for token in added.values()}
        missing = {text: index for text, index in ids.items() if text not in present}
        settings["added_tokens_decoder"] = _numbered_tokens(missing, settings)
    _require_well_formed(settings, SETTINGS_FILE)
    if _repeats(settings["added_tokens_decoder"], added):
        del settings["added_tokens_decoder"]

    if template := read(TEMPLATE_FILE):
        settings["chat_template"] = template
        if for_tools := read(TOOL_TEMPLATE_FILE):
            named = {"default": template, "tool_use": for_tools}
            settings["chat_template"] = [{"name": name, "template": source} for name, source in named.items()]

    config = carried("config.json")
    token_ids = {key: config[key] for key in TOKEN_ID_KEYS if key in config}
    return Extras(None, settings, carried(GENERATION_FILE), token_ids)


def write_extras(folder: Location, digest: str, eos_id: int | None, extras: Extras) -> None:
    body = {
        "format": FORMAT,
        "version": VERSION,
        "tokenizer": digest,
        "eos_id": eos_id,
        "extras": asdict(extras),
    }
    (folder / EXTRAS_FILE).write(json.dumps(body, indent=1).encode())


def read_extras(folder: Location, digest: str) -> tuple[int | None, Extras] | None:
    """Return the EOS and the extras in a folder, if they belong to the tokenizer of `digest`."""
    file = folder / EXTRAS_FILE
    try:
        body = _json_object(file.read_text(_MAX_BYTES), file)
    except (MissingError, DeniedError):
        return None

    version = body.get("version")
    require(
        body.get("format") == FORMAT and isinstance(version, int),
        f"{file} is damaged: it has no format version",
    )
    require(
        body["version"] <= VERSION,
        f"{file} has format version {version}, newer than this olmo_train reads",
    )
    if body.get("tokenizer") != digest:
        return None

    eos_id = convert(int | None, body.get("eos_id"), f"{file}: eos_id")
    return eos_id, convert(Extras, body.get("extras"), str(file))
