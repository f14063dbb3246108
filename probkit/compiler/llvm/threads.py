"""The threads that run the chunks of large loops."""

from __future__ import annotations

import ctypes
import os
import re
from functools import cache

from probkit.compiler.llvm import machine
from probkit.compiler.llvm.builder import ATTRIBUTES

_MOST_THREADS = 64  # The length of `@pool.workers`.


def thread_count() -> int:
    """PROBKIT_NUM_THREADS, or else the number of cores that this process may use."""
    setting = os.environ.get("PROBKIT_NUM_THREADS", "").strip()
    if not setting:
        usable = getattr(os, "sched_getaffinity", None)
        return len(usable(0)) if usable else os.cpu_count() or 1
    if not setting.isdigit() or int(setting) < 1:
        raise ValueError(f"PROBKIT_NUM_THREADS must be a positive whole number, not {setting!r}")
    return int(setting)


# One job runs at a time. Its unclaimed chunks are a range, packed in one word: the caller takes
# from the front and workers from the back, so each tends to find its own data in its cache.
# An idle worker yields for a moment, then sleeps on its lock. A wake-up that is missed costs only
# time, since the caller does whatever is left.
SOURCE = """
%Worker = type { i64, ptr }
@pool.range = global i64 0, align 64
@pool.finished = global i64 0, align 64
@pool.busy = global i64 0, align 64
@pool.running = global i64 0
@pool.threads = global i64 1
@job = global ptr null
@environment = global ptr null
@pool.workers = global [64 x %Worker] zeroinitializer
declare i32 @c.sched_yield()
declare i32 @c.PyThread_acquire_lock(ptr, i32)
declare void @c.PyThread_release_lock(ptr)

define internal i1 @take(i1 %back) #0 {
entry:
  br label %look
look:
  %any = phi i1 [false, %entry], [%any, %claim], [true, %run]
  %word = load atomic i64, ptr @pool.range seq_cst, align 8
  %low = and i64 %word, 4294967295
  %high = lshr i64 %word, 32
  %left = icmp ult i64 %low, %high
  br i1 %left, label %claim, label %done
claim:
  %change = select i1 %back, i64 -4294967296, i64 1
  %next = add i64 %word, %change
  %swap = cmpxchg ptr @pool.range, i64 %word, i64 %next seq_cst seq_cst
  %won = extractvalue { i64, i1 } %swap, 1
  br i1 %won, label %run, label %look
run:
  %last = sub i64 %high, 1
  %chunk = select i1 %back, i64 %last, i64 %low
  %job = load ptr, ptr @job
  %environment = load ptr, ptr @environment
  call void %job(ptr %environment, i64 %chunk)
  %counted = atomicrmw add ptr @pool.finished, i64 1 seq_cst
  br label %look
done:
  ret i1 %any
}

define void @pool.worker(ptr %self) #0 {
entry:
  %where = getelementptr %Worker, ptr %self, i64 0, i32 1
  %lock = load ptr, ptr %where
  br label %sleep
spin:
  %idle = phi i64 [0, %sleep], [%idler, %spin]
  %worked = call i1 @take(i1 true)
  %gave = call i32 @c.sched_yield()
  %more = add i64 %idle, 1
  %idler = select i1 %worked, i64 0, i64 %more
  %tired = icmp ugt i64 %idler, 400
  br i1 %tired, label %sleep, label %spin
sleep:
  store atomic i64 1, ptr %self seq_cst, align 8
  %woken = call i32 @c.PyThread_acquire_lock(ptr %lock, i32 1)
  br label %spin
}

define void @pool.count(i64 %change) #0 {
  %old = atomicrmw add ptr @pool.running, i64 %change seq_cst
  ret void
}

define void @pool.run(ptr %job, ptr %environment, i64 %chunks) #0 {
entry:
  %threads = load i64, ptr @pool.threads
  %running = load atomic i64, ptr @pool.running seq_cst, align 8
  %spare = sub i64 %threads, %running
  %helpful = icmp sgt i64 %spare, 0
  br i1 %helpful, label %ask, label %alone
ask:
  %taken = atomicrmw xchg ptr @pool.busy, i64 1 seq_cst
  %free = icmp eq i64 %taken, 0
  br i1 %free, label %post, label %alone
alone:
  %i = phi i64 [0, %entry], [0, %ask], [%j, %alone]
  call void %job(ptr %environment, i64 %i)
  %j = add i64 %i, 1
  %again = icmp ult i64 %j, %chunks
  br i1 %again, label %alone, label %done
post:
  store ptr %job, ptr @job
  store ptr %environment, ptr @environment
  store atomic i64 0, ptr @pool.finished seq_cst, align 8
  %all = shl i64 %chunks, 32
  store atomic i64 %all, ptr @pool.range seq_cst, align 8
  br label %rouse
rouse:
  %w = phi i64 [0, %post], [%v, %onward]
  %worker = getelementptr %Worker, ptr @pool.workers, i64 %w
  %asleep = atomicrmw xchg ptr %worker, i64 0 seq_cst
  %awake = icmp eq i64 %asleep, 0
  br i1 %awake, label %onward, label %wake
wake:
  %where = getelementptr %Worker, ptr %worker, i64 0, i32 1
  %lock = load ptr, ptr %where
  call void @c.PyThread_release_lock(ptr %lock)
  br label %onward
onward:
  %v = add i64 %w, 1
  %others = icmp slt i64 %v, %spare
  br i1 %others, label %rouse, label %share
share:
  %worked = call i1 @take(i1 false)
  br label %wait
wait:
  %finished = load atomic i64, ptr @pool.finished seq_cst, align 8
  %complete = icmp eq i64 %finished, %chunks
  br i1 %complete, label %release, label %pause
pause:
  %gave = call i32 @c.sched_yield()
  br label %wait
release:
  store atomic i64 0, ptr @pool.busy seq_cst, align 8
  br label %done
done:
  ret void
}
"""
SOURCE += ATTRIBUTES


class _Pool:
    """Native worker threads, which never touch Python."""

    def __init__(self) -> None:
        names, foreign = (re.findall(rf"@({kind}\.\w+)", SOURCE) for kind in ("pool", "c"))
        code = machine.ObjectCode(machine.object_file(SOURCE), names, foreign)
        self._addresses = machine.link(code, share=True).addresses
        self._workers = 0
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._restart)

    def _word(self, name: str, index: int = 0) -> ctypes.c_int64:
        return ctypes.c_int64.from_address(self._addresses[f"pool.{name}"] + 8 * index)

    def _restart(self) -> None:
        """A forked child has none of its parent's threads."""
        for name in ("range", "busy", "running"):
            self._word(name).value = 0
        self._workers = 0
        self.resize(thread_count())

    def resize(self, count: int) -> None:
        """Use `count` threads, the caller's among them."""
        pointer, python = ctypes.c_void_p, ctypes.pythonapi
        new_lock = ctypes.PYFUNCTYPE(pointer)(("PyThread_allocate_lock", python))
        acquire = ctypes.PYFUNCTYPE(ctypes.c_int, pointer, ctypes.c_int)(
            ("PyThread_acquire_lock", python)
        )
        start = ctypes.PYFUNCTYPE(ctypes.c_long, pointer, pointer)(
            ("PyThread_start_new_thread", python)
        )
        wanted = min(count, _MOST_THREADS)
        while self._workers < wanted - 1:
            asleep, lock = (self._word("workers", 2 * self._workers + i) for i in (0, 1))
            asleep.value, lock.value = 0, new_lock()
            acquire(lock.value, 1)
            if start(self._addresses["pool.worker"], ctypes.addressof(asleep)) == -1:
                break
            self._workers += 1
        self._word("threads").value = min(wanted, self._workers + 1)


_pool = cache(_Pool)
_resize = machine.exclusive(lambda count: _pool().resize(count))


def start_pool() -> None:
    """Make `@pool.run` and `@pool.count` ready for code that is about to be linked."""
    _resize(thread_count())
