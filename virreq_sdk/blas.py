"""Keeps NumPy's BLAS on one thread during a request.

Our products are small and gain nothing from more. But after each, BLAS's idle threads spin for tens of milliseconds, on
the very cores that the next graph needs. The setting holds for the whole process, so it is put back afterwards.
"""

import threading
from contextlib import ContextDecorator, ExitStack
from functools import cache

from threadpoolctl import ThreadpoolController

_controller = cache(ThreadpoolController)  # finding the libraries takes milliseconds


class _OneThread(ContextDecorator):
    def __init__(self) -> None:
        self._lock, self._users, self._limit = threading.Lock(), 0, ExitStack()

    def __enter__(self) -> None:
        with self._lock:
            if not self._users:
                self._limit.enter_context(_controller().limit(limits=1, user_api="blas"))
            self._users += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._limit.close()


one_blas_thread = _OneThread()
