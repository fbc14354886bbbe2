"""Lends a torch store to the C++ set-up, and finds unused room in one."""

import ctypes
import secrets
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

import torch.distributed as dist

T = TypeVar("T")

_Set = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_char_p, ctypes.c_void_p, ctypes.c_int64)
_Get = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_char_p, ctypes.POINTER(ctypes.c_char_p))
# As ops/control.cpp has them.
_MISSING, _FAILED, _INTERRUPTED = -1, -2, -3
_GRACE_SECONDS = 1.0
_POLL_SECONDS = 0.002


def fresh(store: dist.Store, rank: int, size: int, seconds: float, purpose: str) -> dist.Store:
    """Collective. A part of `store` without any key that earlier processes or groups have left.

    Torchrun keeps its store when it restarts the ranks. So rank 0 draws a random prefix, and gives
    it to each peer in answer to a random question. No answer that was left over fits that.
    """
    deadline = Deadline(seconds, purpose)
    drawn = secrets.token_hex(8)
    if rank != 0:
        store.set(f"question/{rank}", drawn)
        while not (answer := _value(store, f"answer/{rank}")).startswith(drawn):
            deadline.pause(0)
        prefix = answer.removeprefix(drawn)
        store.set(f"{prefix}/joined/{rank}", "yes")
        return dist.PrefixStore(prefix, store)
    awaited = dict.fromkeys(range(1, size), "")
    while awaited:
        for peer, answered in list(awaited.items()):
            # A peer that has joined may already be asking for its next prefix, so this comes first.
            question = _value(store, f"question/{peer}")
            if store.check([f"{drawn}/joined/{peer}"]):
                del awaited[peer]
            elif question != answered:
                store.set(f"answer/{peer}", question + drawn)
                awaited[peer] = question
        if awaited:
            deadline.pause(min(awaited))
    return dist.PrefixStore(drawn, store)


def _value(store: dist.Store, key: str) -> str:
    return bytes(store.get(key)).decode() if store.check([key]) else ""


class Deadline:
    """For polling a store. Unlike the store's own waits, that lets Ctrl-C through."""

    def __init__(self, seconds: float, purpose: str) -> None:
        self._seconds, self._purpose = seconds, purpose
        self._start = time.monotonic()

    def pause(self, awaited: int) -> None:
        waited = time.monotonic() - self._start
        if waited > self._seconds:
            raise dist.DistStoreError(
                f"timed out after {self._seconds:g} s waiting for rank {awaited} {self._purpose}"
            )
        # Long waits poll less often, so that many ranks do not swamp the store.
        time.sleep(min(max(_POLL_SECONDS, waited / 20), 0.1))


class StoreBridge:
    def __init__(self, store: dist.Store, prefix: str) -> None:
        self._store = store
        self._prefix = prefix
        self._value = b""
        self._error: Exception | None = None
        self._interrupted = False

    def run(self, call: Callable[[int, int], T], undo: Callable[[T], None] | None = None) -> T:
        """Returns `call(address of set, address of get)`.

        It runs on a thread of its own, because ctypes would swallow a KeyboardInterrupt that was
        raised in a callback. After an interrupt, `undo` gets the result if there still is one.
        """
        result: Future[T] = Future()
        callbacks = (_Set(self._guarded(self._set)), _Get(self._guarded(self._get)))

        def work() -> None:
            try:
                result.set_result(call(*(_address(callback) for callback in callbacks)))
            except Exception as error:
                result.set_exception(error)

        thread = threading.Thread(target=work, name="mylib-init", daemon=True)
        thread.start()
        try:
            result.exception()
        except BaseException:
            self._interrupted = True
            if undo is not None:
                result.add_done_callback(lambda done: done.exception() or undo(done.result()))
            thread.join(_GRACE_SECONDS)
            raise
        if self._error is not None and result.exception() is not None:
            raise RuntimeError(f"the store failed during set-up: {self._error}") from self._error
        return result.result()

    def _guarded(self, method: Callable[..., int]) -> Callable[..., int]:
        def callback(key: bytes, *arguments: Any) -> int:
            if self._interrupted:
                # Only once, so that the peers can still be told.
                self._interrupted = False
                return _INTERRUPTED
            try:
                return method(self._prefix + key.decode(), *arguments)
            except Exception as error:
                self._error = self._error or error
                return _FAILED

        return callback

    def _set(self, key: str, data: int, size: int) -> int:
        self._store.set(key, ctypes.string_at(data, size))  # type: ignore[arg-type]
        return 0

    def _get(self, key: str, data: Any) -> int:
        if not self._store.check([key]):
            return _MISSING
        data[0] = self._value = bytes(self._store.get(key))
        return len(self._value)


def _address(callback: Any) -> int:
    return ctypes.cast(callback, ctypes.c_void_p).value or 0
