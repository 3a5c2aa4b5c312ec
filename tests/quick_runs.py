"""Runs that start in milliseconds, because their one worker is a thread.

`start` makes such a run in a fork, which can be killed before any one change to the output folder.
The process that calls it must have no threads.
"""

import itertools
import os
import pickle
import queue
import signal
import threading
import traceback
from pathlib import Path

import wdsproc.engine.run
from wdsproc.engine.worker.pipeline import process_shards
from wdsproc.models.transfer import Device


class ThreadPool:
    def __init__(self, slots, n_steps, folder):
        self.labels, self._n_steps, self._news = [slot.label for slot in slots], n_steps, threading.Event()
        os.chdir(folder)

    def start(self, position):
        return ThreadWorker(self._n_steps, self._news)

    def wait(self, workers, seconds):
        self._news.wait(seconds)
        self._news.clear()


class ThreadWorker:
    is_ready = True

    def __init__(self, n_steps, news):
        self._tasks, self._events, self._news = queue.Queue(), queue.Queue(), news
        arguments = iter(self._tasks.get, None), n_steps, Device("cpu"), 1, self._report
        threading.Thread(target=process_shards, args=arguments, daemon=True).start()

    def _report(self, event):
        self._events.put(event)
        self._news.set()

    def send(self, task):
        self._tasks.put(pickle.loads(pickle.dumps(task)))

    def receive(self):
        return [self._events.get() for _ in range(self._events.qsize())]

    def end(self, patience=0.0):
        pass


def _die_before_change(number):
    changes = itertools.count()

    def counted(method):
        def change(*arguments, **options):
            if next(changes) == number:
                os.kill(os.getpid(), signal.SIGKILL)
            return method(*arguments, **options)

        return change

    Path.replace, Path.unlink = counted(Path.replace), counted(Path.unlink)


def start(function, *arguments, killed_at=None, **options):
    """Gives a function that waits for the call's result: its value, the `WdsprocError` that it raised, or None."""
    reading, writing = os.pipe()
    if (pid := os.fork()) == 0:
        try:
            os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
            wdsproc.engine.run.LocalPool, os.fsync = ThreadPool, lambda descriptor: None
            if killed_at is not None:
                _die_before_change(killed_at)
            result = function(*arguments, **options)
        except wdsproc.WdsprocError as error:
            result = wdsproc.WdsprocError(str(error))
        except BaseException:
            result = AssertionError(traceback.format_exc())
        try:
            with open(writing, "wb") as pipe:
                pickle.dump(result, pipe)
        finally:
            os._exit(0)
    os.close(writing)

    def wait():
        with open(reading, "rb") as pipe:
            data = pipe.read()
        os.waitpid(pid, 0)
        result = pickle.loads(data) if data else None
        if isinstance(result, AssertionError):
            raise result
        return result

    return wait
