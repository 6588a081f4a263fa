"""Decide on each held call of a rerun: journal what it is about to change, and then let it go on."""

from __future__ import annotations

import contextlib
import errno
import os
from collections.abc import Callable, Iterator
from pathlib import Path

from samerun.diagnose.lab.files import system_calls
from samerun.diagnose.lab.files.authorship import Authorship
from samerun.diagnose.lab.files.call_order import CallOrder
from samerun.diagnose.lab.files.restore import apply_attributes
from samerun.diagnose.lab.files.seccomp import Notification
from samerun.record import supervision
from samerun.record.file_changes import Change, Effect
from samerun.record.journal import Journal, cannot_save, describe

_REMOTE_STARTERS = {"srun", "ssh", "rsh", "pdsh", "jsrun", "aprun", "blaunch", "pbsdsh", "docker", "kubectl"}
"""What these programs start is no child of theirs, so the kernel does not report it."""
_SWAPPED_BYTES = 1 << 20
"""A smaller file may be a lock, which works only as long as it stays the same inode."""


@contextlib.contextmanager
def _stopping_on_failure(path: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise cannot_save(path, error) from error


class Interception:
    def __init__(self, journal: Journal, records: str, on_unseen: Callable[[str], None]) -> None:
        """`records` is the folder that the probe writes to. `on_unseen` gets the reason why changes may go unseen."""
        self.authorship = Authorship(journal)
        self._journal, self._records, self._on_unseen = journal, os.path.join(records, ""), on_unseen
        self._state = journal.folder.parent
        self._order = CallOrder()

    def decide(self, call: Notification) -> int | None:
        """The error that the call is to return instead of running, if any."""
        try:
            intent = system_calls.intent(call)
            while self._order.wait_for_earlier_calls(call.thread, intent):
                intent = system_calls.intent(call)
        except system_calls.UnreadableCallError as error:
            self._on_unseen(str(error))
            return None
        if intent.program in _REMOTE_STARTERS:
            self._on_unseen(f"the command starts processes through {intent.program}")
        self.authorship.catch_up(call.thread)
        changes = intent.changes
        is_removal = len(changes) == 1 and changes[0].effect is Effect.REMOVED
        protected = tuple(os.path.join(folder, "") for folder in (self._state, *self._journal.store.folders()))
        if any(f"{change.path}/".startswith(protected) for change in changes):
            # A command that deletes or re-owns a whole tree goes on, and the originals stay as they are.
            return 0 if is_removal or changes[0].effect is Effect.ATTRIBUTES else errno.EACCES
        if is_removal and self._is_running_file(changes[0].path):
            return supervision.ERRNO_IF_SUPERVISED
        changes = [change for change in changes if not change.path.startswith(self._records)]
        if intent.open_file is not None and (link := self._journal.store.find(intent.open_file)):
            with _stopping_on_failure(changes[0].path if changes else str(link)):
                self._journal.save_linked_file(link, with_content=intent.writes)
        for change in changes:
            with _stopping_on_failure(change.path):
                if intent.open_file is not None or not self._swap_for_empty_file(change, call.thread):
                    self._journal.save(change)
        self.authorship.announce(changes, call.thread)
        self._order.let_go(call.thread, intent)
        return None

    def _is_running_file(self, path: str) -> bool:
        return path.startswith(self._records) and os.path.basename(path) == supervision.RUNNING_FILE

    def _swap_for_empty_file(self, change: Change, thread: int) -> bool:
        """A large original that is about to be emptied needs no copy: it can stay in the journal as it is."""
        path = change.path
        if change.effect is not Effect.EMPTIED or (before := describe(path)).size < _SWAPPED_BYTES:
            return False
        if not os.access(os.path.dirname(path), os.W_OK) or os.geteuid() not in (0, before.owner):
            return False
        if (entry := self._journal.entry(path)) is not None and not entry.original.link:
            return False  # the file is the command's own, or has been copied
        removal = Change(path, Effect.REMOVED)
        self._journal.save(removal)
        link = self._journal.store.find(status := os.lstat(path))
        if link is None or status.st_nlink > 2 or link.with_suffix(".copy").exists():
            return False  # the file's other names, or a descriptor that the command holds, must see the change
        self.authorship.announce([removal, Change(path, Effect.OPENED)], thread)
        os.unlink(path)
        Path(path).touch(0o600)
        apply_attributes(before, path)
        return True
