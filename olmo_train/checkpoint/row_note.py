"""The note that completes a checkpoint which was saved before its step's row of metrics was logged.

Such a manifest holds the row as `unlogged`, and the callbacks' state from before `on_log`. A checkpoint's files are
never replaced, so a note beside it says that the row is now in metrics.jsonl, and gives the later state.
"""

import hashlib
import json
from typing import Any

from olmo_train.storage import Location, MissingError

NOTE_FILE = "logged.json"


def encode_note(unlogged: dict[str, Any], callbacks: dict[str, Any]) -> bytes:
    """Return the note for the manifest that holds `unlogged`. Its checksum fits no other save of that step."""
    checked = json.dumps([unlogged, callbacks], sort_keys=True).encode()
    return json.dumps({"callbacks": callbacks, "checksum": hashlib.sha256(checked).hexdigest()}).encode()


def with_note(folder: Location, fields: dict[str, Any]) -> dict[str, Any]:
    """Return a manifest's fields as its note completes them. Without an intact note, the row is still to be logged."""
    if not fields.get("unlogged"):
        return fields

    try:
        note = (folder / NOTE_FILE).read()
        callbacks = json.loads(note)["callbacks"]
    except (MissingError, ValueError, KeyError, TypeError):
        return fields

    if note != encode_note(fields["unlogged"], callbacks):
        return fields
    return fields | {"unlogged": {}, "callbacks": callbacks}
