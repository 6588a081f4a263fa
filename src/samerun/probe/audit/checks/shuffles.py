"""A shuffle that gives the same order in every epoch."""

from __future__ import annotations

import random
from dataclasses import dataclass, field
from typing import Any

import numpy

from samerun.callsite import Site, Stack, direct_caller, is_users, user_site, user_stack
from samerun.findings import Kind, Stage
from samerun.frameworks.audit import sampler_chain, shuffling
from samerun.frameworks.protocols import Module
from samerun.patching import override, replace_for_user, set_on_builtin
from samerun.probe.audit.calls import Caller, Check
from samerun.record.audit import Mistake, Subject
from samerun.wording import counted

_FEWEST_SAMPLES = 10
"""Fewer might come in the same order by chance."""
_COMPARED_SAMPLES = 64


@dataclass
class _Shuffle:
    site: Site | None
    orders: dict[int, list[object]] = field(default_factory=dict)
    """The start of each epoch's order, by the step at which it was drawn."""
    sampler: Any = None
    latest: list[object] = field(default_factory=list)
    next_caller: Caller | None = None

    def full_orders(self) -> dict[int, list[object]]:
        return {step: order for step, order in self.orders.items() if len(order) >= _FEWEST_SAMPLES}


class RepeatedOrder(Check):
    @override
    def begin(self) -> None:
        self._of_samplers: dict[int, _Shuffle] = {}
        self._by_hand: dict[Stack, _Shuffle] = {}
        self._waiting: list[_Shuffle] = []
        wrap = shuffling(self.audit.emit)
        replace_for_user(random, "shuffle", wrap)
        for name in ("shuffle", "permutation"):
            replace_for_user(numpy.random, name, wrap)
            for cls in (numpy.random.Generator, numpy.random.RandomState):
                set_on_builtin(cls, name, wrap(getattr(cls, name)))
        random.Random.shuffle = wrap(random.Random.shuffle)  # type: ignore[method-assign]

    @override
    def indices_drawn(self, sampler: Any, position: int, indices: object) -> None:
        shuffle = self._of_samplers.setdefault(id(sampler), _Shuffle(None))
        if position == 0:
            shuffle.sampler, shuffle.latest = sampler, []
            shuffle.orders[self.audit.step] = shuffle.latest
        if len(shuffle.latest) < _COMPARED_SAMPLES and isinstance(indices, list):
            shuffle.latest += map(repr, indices)

    @override
    def shuffled(self, order: Any) -> None:
        audit = self.audit
        if not is_users(direct_caller()):
            return
        if audit.fingerprint.is_tensor(order):
            order = audit.adapter.array(order)
        if isinstance(order, numpy.ndarray) and order.ndim:
            start: list[object] = [hash(order[at : at + 1].tobytes()) for at in range(len(order))[:_COMPARED_SAMPLES]]
        elif isinstance(order, list):
            start = [each if isinstance(each, int | str) else id(each) for each in order[:_COMPARED_SAMPLES]]
        else:
            return
        shuffle = self._by_hand.setdefault(user_stack(), _Shuffle(user_site()))
        if len(shuffle.orders) < _COMPARED_SAMPLES:
            shuffle.orders[audit.step] = start
        if shuffle.next_caller is None and not any(shuffle is each for each in self._waiting):
            self._waiting.append(shuffle)

    @override
    def call_begins(self, module: Module, inputs: object) -> None:
        if (caller := self.calls.current) is not None and caller.with_gradients:
            for shuffle in self._waiting:
                shuffle.next_caller = caller
        if caller is not None and not caller.training_mode:
            self._waiting = []  # it chose samples for an evaluation
        self._waiting = [each for each in self._waiting if each.next_caller is None]

    def _judge(self, shuffle: _Shuffle, site: Site | None, fix: str) -> None:
        orders = shuffle.full_orders()
        # Epochs of one step hold the same samples in any order.
        if len(orders) < 2 or max(orders) - min(orders) < 2 * (len(orders) - 1):
            return
        self.audit.examined(Subject.EPOCH)
        first, *later = orders.values()
        # Several trainings of one epoch each may well start from the same seed.
        callers = self.calls.training()
        is_one_training = any(each.batches[0].step < sorted(orders)[1] <= each.batches[-1].step for each in callers)
        if is_one_training and all(order == first[: len(order)] for order in later):
            message = f"This shuffle gave the same order in all {counted(len(orders), 'epoch')}."
            self.audit.report(Mistake(Kind.REPEATED_DATA, Stage.DATA, site, message, fix, sorted(orders)[1]))

    @override
    def run_ended(self) -> None:
        reseed = "seed its generator once before the first epoch, or with the epoch's number"
        # A script may build its loader anew for each epoch.
        by_site: dict[tuple[Site | None, str], _Shuffle] = {}
        for loader in (each for each in self.calls.loaders.values() if each.trains):
            chain = list(sampler_chain(loader.sampler))
            drawn = [self._of_samplers[id(each)] for each in chain if id(each) in self._of_samplers]
            if drawn and any(map(self.audit.adapter.shuffles, chain)):
                takes_epoch = any(hasattr(each, "set_epoch") for each in chain)
                fix = "call the sampler's set_epoch(epoch) before each epoch" if takes_epoch else reseed
                by_site.setdefault((loader.site, fix), _Shuffle(loader.site)).orders.update(drawn[0].orders)
        for (site, fix), shuffle in by_site.items():
            self._judge(shuffle, site, fix)
        for shuffle in self._by_hand.values():
            if (caller := shuffle.next_caller) is not None and caller.trains and self._batches_repeat(shuffle, caller):
                self._judge(shuffle, shuffle.site, reseed)
            elif caller is not None and caller.trains and len(shuffle.full_orders()) > 1:
                self.audit.examined(Subject.EPOCH)

    def _batches_repeat(self, shuffle: _Shuffle, caller: Caller) -> bool:
        """The same permutation may be applied to data that has been shuffled before, or to another model's training."""
        firsts = [next((each.rows for each in caller.batches if each.step >= step), None) for step in shuffle.orders]
        found = [rows for rows in firsts if rows is not None]
        return len(found) > 1 and all(rows == found[0] for rows in found)
