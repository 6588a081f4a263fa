"""Keys of an optimizer's groups that nothing reads.

A dict compares its own key with the one that is looked up. So a key of a class that notes comparisons shows each
read, and the dict stays the very one that the script holds.
"""

from __future__ import annotations

import difflib
import dis
import sys
from dataclasses import dataclass, field
from typing import Any

from samerun.callsite import Site, is_users, user_site
from samerun.findings import Kind, Stage
from samerun.frameworks.position import own_work
from samerun.patching import ByIdentity, override
from samerun.probe.audit.calls import Check
from samerun.probe.core.events import Update
from samerun.record.audit import Mistake
from samerun.wording import counted

_STORE = dis.opmap["STORE_SUBSCR"]
_SYNONYMS = ({"lr", "learning_rate"}, {"eps", "epsilon"}, {"wd", "decay", "l2", "weight_decay"})


@dataclass
class _Use:
    value: object
    is_given: bool
    """It was in the group from the start. A scheduler adds keys of its own later."""
    was_read: bool = False
    written_at: Site | None = None


class _WatchedKey(str):
    use: _Use

    @override
    def __eq__(self, other: object) -> bool:
        equal = str.__eq__(self, other)
        if equal is True and type(other) is str and not own_work.active:
            frame = sys._getframe(1)
            if frame.f_code.co_code[frame.f_lasti] != _STORE:
                self.use.was_read = True
            elif is_users(frame):
                self.use.written_at = user_site(frame)
        return equal

    __hash__ = str.__hash__

    @override
    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return str, (str(self),)


@dataclass
class _Optimizer:
    name: str
    site: Site | None = None
    known: list[str] = field(default_factory=list)
    uses: dict[str, _Use] = field(default_factory=dict)
    updates: int = 0


def _likely_key(key: str, known: list[str]) -> str | None:
    synonyms = [each for words in _SYNONYMS if key.lower() in words for each in known if each in words]
    return next(iter(synonyms + difflib.get_close_matches(key.lower(), known, 1, 0.7)), None)


class UnreadKeys(Check):
    @override
    def begin(self) -> None:
        self._by_optimizer: ByIdentity[_Optimizer] = ByIdentity()
        self._optimizers: list[_Optimizer] = []

    def _watch(self, optimizer: Any, group: dict[str, Any], *, is_given: bool) -> _Optimizer:
        if (own := self._by_optimizer.get(optimizer)) is None:
            self._optimizers.append(own := self._by_optimizer.put(optimizer, _Optimizer(type(optimizer).__name__)))
        own.known = self.audit.adapter.known_keys(optimizer)
        if isinstance(group, dict):
            for name in [key for key in group if type(key) is str and key not in own.known]:
                value, key = group.pop(name), _WatchedKey(name)
                key.use, group[key] = own.uses.setdefault(name, _Use(value, is_given)), value
        return own

    @override
    def group_added(self, optimizer: Any, group: dict[str, Any]) -> None:
        self._watch(optimizer, group, is_given=True)

    @override
    def update_begins(self, update: Update) -> None:
        optimizer = update.optimizer
        own = [self._watch(optimizer, group, is_given=False) for group in self.audit.adapter.settings(optimizer)]
        if own:
            own[0].updates, own[0].site = own[0].updates + 1, self.audit.optimizers.get(optimizer)

    @override
    def run_ended(self) -> None:
        # A script may read a key of its own only between epochs.
        had_time = self.audit.finished or self.calls.epochs > 1
        for own in self._optimizers:
            for key, use in own.uses.items():
                if own.updates < 2 or use.was_read or key in own.known or not (use.is_given or use.written_at):
                    continue
                likely = _likely_key(key, own.known)
                if likely is None and not isinstance(use.value, float | tuple):
                    continue  # a label, such as a name or a layer's number
                message = (
                    f"Nothing read the key {key!r} of this {own.name}'s groups in {counted(own.updates, 'update')}."
                )
                fix = f"name it {likely!r}" if likely else f"take it out, or use a key that {own.name} knows"
                site, maybe_meant = own.site if use.is_given else use.written_at, likely is None and not had_time
                self.audit.report(Mistake(Kind.IGNORED_SETTING, Stage.UPDATE, site, message, fix, 0, None, maybe_meant))
