"""The empty file that says that an audit has passed since a checkpoint was saved.

A manifest knows only the audits before it. Without the mark, a run that went back to this checkpoint and then failed
an audit would delete it, though the earlier ones are gone.
"""

from olmo_train.checkpoint.lease import Lease
from olmo_train.storage import Location

MARK_FILE = "audited"


def is_marked_audited(folder: Location) -> bool:
    return (folder / MARK_FILE).exists()


def mark_audited(lease: Lease, folder: Location) -> None:
    if not is_marked_audited(folder):
        lease.create(folder / MARK_FILE, b"")
