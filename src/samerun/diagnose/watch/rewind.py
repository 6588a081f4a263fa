"""Show a rerun the files as the first run found them. What that run wrote is the user's, and comes back afterwards."""

from __future__ import annotations

import os

from samerun.diagnose.lab.files.restore import apply_attributes
from samerun.diagnose.lab.files.workspace import Workspace
from samerun.record import file_store
from samerun.record.file_changes import Effect
from samerun.record.journal import FileType, Journal, JournalEntry, describe


def _has_earlier_version(before: Journal, entry: JournalEntry) -> bool:
    if entry.original.was is not FileType.FILE:
        return entry.original.was is not FileType.SPECIAL
    content = before.content(entry)
    return content is not None and not (os.path.exists(entry.path) and content.samefile(entry.path))


def rewind(before: Journal, workspace: Workspace) -> None:
    """Lay out the state that `before` holds."""
    entries = [entry for entry in before.entries() if _has_earlier_version(before, entry)]
    for entry in reversed(entries):
        was = describe(entry.path).was
        # A folder stays if it holds anything that the run was not seen to write.
        if was is FileType.FOLDER and entry.original.was is not FileType.FOLDER and not os.listdir(entry.path):
            with workspace.changing(entry.path, Effect.REMOVED):
                os.rmdir(entry.path)
        elif was in (FileType.FILE, FileType.LINK):
            with workspace.changing(entry.path, Effect.REMOVED):
                os.unlink(entry.path)
    for entry in entries:
        path, original = entry.path, entry.original
        if (
            original.was is FileType.ABSENT
            or os.path.lexists(path)
            or describe(os.path.dirname(path)).was is not FileType.FOLDER
        ):
            continue
        with workspace.changing(path, Effect.CREATED):
            if original.was is FileType.FOLDER:
                os.mkdir(path)
            elif original.was is FileType.LINK:
                os.symlink(original.target, path)
            elif (content := before.content(entry)) is not None:
                file_store.copy(content, path)
                apply_attributes(original, path)
