"""Python processes that start with torch and Lightning imported, which saves five seconds each.

They are forked from a server that has imported only those libraries. Their workers are forked from them.
"""

import atexit
import multiprocessing
import os
import runpy
import subprocess
import sys
import threading
from multiprocessing.reduction import DupFd
from pathlib import Path
from unittest import mock

import torch
from emulation import inherited_cards

from tdtrain import processes

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(
    ["lightning", "pandas", "matplotlib.figure", "scipy.stats", "torch._dynamo", "hydra"]
)


class Sent:
    """A file descriptor that arrives as one of the child's own."""

    def __init__(self, number):
        self.number = number

    def __reduce__(self):
        return _received, (DupFd(self.number),)


def _received(handle):
    return handle.detach()


class WarmPopen(subprocess.Popen):
    """For `python SCRIPT ARGS`, `python -m MODULE ARGS`, and a worker's `python -P -c PROGRAM FD`."""

    def _execute_child(self, words, executable, preexec, close_fds, pass_fds, cwd, env, *rest):
        stdin, _, _, stdout, _, stderr = pipes = rest[3:9]
        streams = [
            Sent(number if each == -1 else each) for number, each in enumerate((stdin, stdout, stderr))
        ]
        words = [Sent(int(each)) if each in map(str, pass_fds) else str(each) for each in words[1:]]
        arguments = words, streams, dict(env or os.environ), cwd or Path.cwd()
        self.forked = CONTEXT.Process(target=_run, args=arguments)
        self.forked.start()
        self.pid = self.forked.pid
        self._close_pipe_fds(*pipes)

    def poll(self):
        self.returncode = self.forked.exitcode
        return self.returncode

    def _wait(self, timeout):
        self.forked.join(timeout)
        if self.poll() is None:
            raise subprocess.TimeoutExpired(self.args, timeout)
        return self.returncode


class ForkedPopen(subprocess.Popen):
    """A worker of a warm process, which has trained nothing itself. It is a true child, in the same group."""

    def _execute_child(self, words, executable, preexec, close_fds, pass_fds, cwd, env, *rest):
        self.pid = os.fork()
        if self.pid:
            self._child_created = True
            self._close_pipe_fds(*rest[3:9])
            return
        try:
            os.dup2(rest[3], 0)
            os.closerange(3, pass_fds[0])
            os.closerange(pass_fds[0] + 1, 1024)
            _execute(words[1:], env)
        finally:
            os._exit(0)


if torch.cuda.device_count():  # CUDA cannot be used after a fork
    WarmPopen = subprocess.Popen


def _run(words, streams, env, cwd):
    os.setsid()
    os.chdir(cwd)
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
        os.close(stream)
    _execute(words, env)


def _execute(words, env):
    os.environ.clear()
    os.environ.update(env)
    processes.Popen = ForkedPopen
    cards = inherited_cards()
    cards.__enter__()  # for the life of the process, and so for what runs at its exit
    try:
        if words[0] == "-P":
            sys.argv = ["-c", str(words[3])]
            exec(words[2], {})
        elif words[0] == "-m":
            sys.argv = words[1:]
            runpy.run_module(words[1], run_name="__main__")
        else:
            sys.argv = words
            runpy.run_path(words[0], run_name="__main__")
    finally:
        threading._shutdown()  # in the interpreter's order; joblib stops its workers here
        atexit._run_exitfuncs()


def cold_workers():
    """Forked workers all hash strings alike, which hides collectives that follow the order of a set."""
    return mock.patch("tdtrain.processes.Popen", subprocess.Popen)
