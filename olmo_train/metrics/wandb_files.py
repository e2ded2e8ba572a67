"""Reads what W&B keeps on local disk: its login, and the logs of its runs."""

import configparser
import netrc
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlsplit

_BLOCK_BYTES = 32 << 10
_HEADER_BYTES = 7
_TAIL_BLOCKS = 128
# The kinds of fragment that begin or end a record.
_WHOLE = 1
_FIRST = 2
_LAST = 4


def _settings() -> dict[str, str]:
    """Returns W&B's settings: the user's file, then the working folder's, then the environment.

    W&B's own reader is not public, and `wandb.login` prompts or calls the server.
    """
    user_folder = os.path.expanduser(os.environ.get("WANDB_CONFIG_DIR", "~/.config/wandb"))  # noqa: PTH111
    working_folder = os.environ.get("WANDB_DIR", ".")
    files = configparser.ConfigParser(interpolation=None)
    with suppress(configparser.Error):
        files.read([Path(user_folder, "settings"), Path(working_folder, "wandb/settings")])

    settings = dict(files["default"]) if files.has_section("default") else {}
    for name, value in os.environ.items():
        if name.startswith("WANDB_") and value:
            settings[name.removeprefix("WANDB_").lower()] = value
    return settings


def wandb_has_key() -> bool:
    """Returns whether `wandb.init` can start without a prompt: it has a key for its server, or needs none."""
    settings = _settings()
    is_offline = settings.get("mode", "").lower() in ("offline", "dryrun", "disabled")
    if is_offline or settings.get("api_key") or settings.get("identity_token_file"):
        return True

    host = urlsplit(settings.get("base_url", "https://api.wandb.ai")).netloc  # W&B files a key under host and port.
    files = [os.environ["NETRC"]] if os.environ.get("NETRC") else ["~/.netrc", "~/_netrc"]
    for file in files:
        with suppress(OSError, netrc.NetrcParseError):
            login = netrc.netrc(os.path.expanduser(file)).authenticators(host)  # noqa: PTH111
            return bool(login and login[2])
    return False


def _last_fragments(log: Path) -> Iterator[tuple[int, bytes]]:
    """Yields the kind and the bytes of each fragment near the end of a .wandb file.

    It is a LevelDB log: blocks of fragments, each after a header that ends with its length (2 bytes) and its kind (1).
    """
    first_block = max(0, log.stat().st_size // _BLOCK_BYTES - _TAIL_BLOCKS)
    offset = 0 if first_block else _HEADER_BYTES  # The file has a header too.
    with log.open("rb") as file:
        file.seek(first_block * _BLOCK_BYTES)
        while block := file.read(_BLOCK_BYTES):
            while offset + _HEADER_BYTES <= len(block):
                start = offset + _HEADER_BYTES
                length = int.from_bytes(block[start - 3 : start - 1], "little")
                kind = block[start - 1]
                offset = start + length
                if offset > len(block):  # A kill cut this fragment short.
                    return
                yield kind, block[start:offset]
            offset = 0


def _last_records(log: Path) -> Iterator[bytes]:
    """Yields the whole records near the end of a .wandb file."""
    record: bytes | None = None  # until the first record begins
    for kind, fragment in _last_fragments(log):
        if kind in (_WHOLE, _FIRST):
            record = fragment
        elif record is not None:
            record += fragment
        if record and kind in (_WHOLE, _LAST):
            yield record


def last_step_on_disk(folder: Path, run_id: str) -> int:
    """Returns the step that the run's earlier processes logged last under W&B's `folder`, or 0."""
    from google.protobuf.message import DecodeError
    from wandb.proto.wandb_internal_pb2 import Record

    logs = folder.glob(f"*run-*/run-{run_id}.wandb")
    for log in sorted(logs, key=lambda log: log.stat().st_mtime_ns, reverse=True):
        for data in reversed(list(_last_records(log))):
            with suppress(DecodeError):
                for item in Record.FromString(data).history.item:
                    if item.key == "step" or list(item.nested_key) == ["step"]:
                        return int(item.value_json)
    return 0
