"""Threads for single jobs. An executor takes none once the main thread has ended, though a server's others go on."""

from __future__ import annotations

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

T = TypeVar("T")


def in_thread(job: Callable[..., T], *arguments: Any) -> Future[T]:
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(job(*arguments))
        except BaseException as error:
            future.set_exception(error)

    try:
        threading.Thread(target=run, name="layoutc").start()
    except RuntimeError:  # Python 3.12 starts none in an exit handler, nor before 3.12.3 after the main thread.
        run()
    return future
