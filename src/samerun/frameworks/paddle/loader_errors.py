"""Raise a data set's exception in the script, where Paddle would wait for ever.

A loader without workers reads in a thread. If the data set raises, that thread prints the traceback and ends, and the
script goes on waiting for the batch. A rerun's output is not shown, so the user would only see samerun hang.
"""

from __future__ import annotations

from typing import Any

import paddle

from samerun.frameworks.protocols import HookReceiver
from samerun.patching import ByIdentity, Function, replace


def raise_in_script(receiver: HookReceiver) -> None:
    errors: ByIdentity[Exception] = ByIdentity()

    def reading(original: Function) -> Function:
        def read(iterator: Any, *args: Any, **kwargs: Any) -> None:
            try:
                original(iterator, *args, **kwargs)
            except Exception as error:
                errors.put(iterator, error)
                # The batches before it are still delivered, since the script may never ask for the one that failed.
                iterator._exit_thread_expectedly()
                raise

        return read

    def delivering(original: Function) -> Function:
        def deliver(iterator: Any) -> Any:
            try:
                return original(iterator)
            except StopIteration:
                if (error := errors.get(iterator)) is None:
                    raise
            # In case the script catches the exception, and goes on where a plain run would not.
            receiver.cannot_follow(f"a DataLoader past its {type(error).__name__}. A plain run hangs there")
            raise error

        return deliver

    # Nothing public reaches the thread or its queue.
    iterator_class = paddle.io.dataloader.dataloader_iter._DataLoaderIterSingleProcess
    replace(iterator_class, "_thread_loop", reading)
    replace(iterator_class, "__next__", delivering)
