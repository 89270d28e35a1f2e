"""Signals as a flag, and child processes that take calls and end with their parent.

Lightning's launcher runs the user's script again and multiprocessing imports it again, which neither a
notebook nor a sweep survives. So a child is a fresh interpreter, and is sent its work by cloudpickle.
"""

import ctypes
import gc
import os
import platform
import signal
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from subprocess import PIPE, Popen, TimeoutExpired
from types import FrameType
from typing import Any, Self

import cloudpickle

from tdtrain.errors import Interrupted, UsageError
from tdtrain.terminal import is_printing, printing

INSIST_SECONDS = 2.0  # a launcher and a terminal may both pass on one Ctrl-C
GRACE_SECONDS = 5  # for the others to end by themselves once one has failed, and then for each to exit
OWN_THRESHOLD = 50_000  # of the collector. At Python's default, collecting takes a fifth of the start-up
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
REQUEUE_SIGNALS = (signal.SIGUSR1, signal.SIGUSR2)  # submitit's warnings of a time limit


class SignalFlag:
    """While entered, `signal` is the number of the signal received, or 0. A later Ctrl-C ends at once.

    A scheduler's warning is held back until the exit, and then goes to the handler that requeues the job.
    Only the main thread can handle signals; in another, the flag stays 0.
    """

    def __init__(self) -> None:
        self.signal, self._since = 0, 0.0
        self._previous: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            warnings = [number for number in REQUEUE_SIGNALS if callable(signal.getsignal(number))]
            self._previous = {number: signal.getsignal(number) for number in (*STOP_SIGNALS, *warnings)}
        self.install()
        return self

    def __exit__(self, *exception: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)
        if self.signal in REQUEUE_SIGNALS:
            signal.raise_signal(self.signal)

    def install(self) -> None:
        for number in self._previous:
            signal.signal(number, self._note)

    def _note(self, number: int, frame: FrameType | None) -> None:
        if not self.signal:
            self.signal, self._since = number, time.monotonic()
        elif number == signal.SIGINT and time.monotonic() > self._since + INSIST_SECONDS:
            raise KeyboardInterrupt


class Killed(OSError):
    """A child process ended without an answer."""

    def __init__(self, code: int) -> None:
        cause = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"ended with status {code}"
        super().__init__(f"a process {cause}.")
        self.status = 128 - code if code < 0 else code or 1

    def __reduce__(self) -> tuple[Any, ...]:
        return Killed, (128 - self.status if self.status > 128 else self.status,)


class Worker:
    """A child process that makes one call at a time."""

    def __init__(self, env: dict[str, str] | None = None) -> None:
        self.connection, theirs = Pipe()
        search = [str(Path(__file__).parent.parent), *map(os.path.abspath, sys.path)]
        program = f"import sys; sys.path[:] = {search!r}; from tdtrain.processes import serve; serve()"
        self.process = Popen(
            [sys.executable, "-P", "-c", program, str(theirs.fileno())],
            stdin=PIPE,  # closes when this process dies, even by SIGKILL
            pass_fds=[theirs.fileno()],
            env=os.environ | (env or {}),
        )
        theirs.close()

    def submit(self, call: bytes) -> None:
        with suppress(BrokenPipeError, ConnectionResetError):  # `result` reports its death
            self.connection.send_bytes(call)

    def done(self) -> bool:
        return self.connection.poll() or self.process.poll() is not None

    def result(self) -> Any:
        """What the call returned, or the exception that ended it."""
        try:
            if self.connection.poll():
                return self.connection.recv()
        except (EOFError, ConnectionResetError):
            pass
        code = self.process.wait()
        number = -code if code < 0 else code - 128
        return Interrupted(number) if number in STOP_SIGNALS else Killed(code)

    def close(self) -> None:
        self.connection.close()
        try:
            self.process.wait(GRACE_SECONDS)
        except TimeoutExpired:
            self.process.kill()
        self.process.communicate()


def pack(call: Callable[[], Any], prints: bool = True) -> bytes:
    try:
        return cloudpickle.dumps((call, prints and is_printing()))
    except Exception as error:  # whatever a user's object raises
        raise UsageError(
            f"Other processes need a copy of each object, and pickling failed: {error}"
        ) from error


def serve() -> None:
    """A worker's life."""

    def follow_parent() -> None:
        os.read(0, 1)
        os._exit(128 + signal.SIGKILL)

    own_process()
    for number in REQUEUE_SIGNALS:  # the parent passes these on as SIGTERM
        signal.signal(number, signal.SIG_IGN)
    threading.Thread(target=follow_parent, daemon=True).start()
    connection = Connection(int(sys.argv[1]))
    with suppress(EOFError, ConnectionError):
        while message := connection.recv_bytes():
            connection.send_bytes(_answer(message))
    gc.freeze()  # spares a last collection at exit


def _answer(message: bytes) -> bytes:
    try:
        call, prints = cloudpickle.loads(message)
        with printing(prints):
            return cloudpickle.dumps(call())
    except KeyboardInterrupt:
        return cloudpickle.dumps(Interrupted(signal.SIGINT))
    except Exception as error:
        if not isinstance(error, UsageError | Interrupted):
            error.add_note(f"In another process:\n{traceback.format_exc()}")
        try:
            cloudpickle.loads(answer := cloudpickle.dumps(error))
        except Exception:  # not every exception can be copied
            return cloudpickle.dumps(RuntimeError(traceback.format_exc()))
        return answer
    finally:
        sys.stdout.flush()


def call_in_workers(call: Callable[[], Any], environments: Sequence[dict[str, str]]) -> Any:
    """Make the call in a fresh process for each environment, and return what the first one returns.

    A signal is passed on. One failure ends all, and the earliest is raised: the others are its echoes.
    """
    message, results = pack(call), dict[int, Any]()
    with SignalFlag() as flag:
        workers, deadline, passed_on = [Worker(env) for env in environments], float("inf"), False
        try:
            for worker in workers:
                worker.submit(message)
            while len(results) < len(workers) and time.monotonic() < deadline:
                time.sleep(0.01)
                if flag.signal and not passed_on:
                    passed_on = True
                    for worker in workers:
                        worker.process.send_signal(
                            flag.signal if flag.signal in STOP_SIGNALS else signal.SIGTERM
                        )
                for index, worker in enumerate(workers):
                    if index not in results and worker.done():
                        results[index] = worker.result()
                        if isinstance(results[index], Exception):
                            deadline = min(deadline, time.monotonic() + GRACE_SECONDS)
        finally:
            for index, worker in enumerate(workers):
                if index not in results:
                    worker.process.kill()
                worker.connection.close()
            for worker in workers:
                worker.close()
    failures = [result for result in results.values() if isinstance(result, Exception)]
    for failure in sorted(failures, key=lambda error: not isinstance(error, Killed)):
        raise failure
    return results[0]


def call_on_devices(call: Callable[[], Any], per_node: int, nodes: int) -> Any:
    """One process for each of this node's devices, with the environment that torchrun would give it."""
    shared = _meeting_place(nodes) | {"WORLD_SIZE": str(per_node * nodes), "LOCAL_WORLD_SIZE": str(per_node)}
    shared["OMP_NUM_THREADS"] = str(threads_each(per_node))
    first = int(shared["GROUP_RANK"]) * per_node
    return call_in_workers(
        call, [shared | {"RANK": str(first + i), "LOCAL_RANK": str(i)} for i in range(per_node)]
    )


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def threads_each(processes: int) -> int:
    given = os.environ.get("OMP_NUM_THREADS", "")
    return int(given) if given.isdigit() and int(given) else max(usable_cores() // processes, 1)


def own_process() -> None:
    """Set up a process that tdtrain has to itself: a command, or a worker."""
    # Until there is work to save, a signal just ends it. An exception could be swallowed by an import.
    for number in STOP_SIGNALS:
        signal.signal(number, lambda received, frame: os._exit(128 + received))
    gc.set_threshold(OWN_THRESHOLD)
    keep_freed_memory()


@contextmanager
def lasting_imports(library: str) -> Iterator[None]:
    """In a process of tdtrain's own, the collector never searches what a library's first import makes."""
    if library in sys.modules or gc.get_threshold()[0] != OWN_THRESHOLD:
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def keep_freed_memory() -> None:
    """glibc gives a step's activations back to the system, and the next step pays to map them again."""
    if platform.libc_ver()[0] == "glibc":
        mallopt, trim_threshold, mmap_threshold = ctypes.CDLL(None).mallopt, -1, -3
        mallopt(trim_threshold, 2**30)
        mallopt(mmap_threshold, 2**25)  # the most that it allows


def _meeting_place(nodes: int) -> dict[str, str]:
    if nodes > 1:
        if not {"MASTER_ADDR", "MASTER_PORT", "NODE_RANK"} <= os.environ.keys():
            raise UsageError(
                f"trainer.num_nodes={nodes} needs a launcher. Start it with torchrun or srun, "
                "or set MASTER_ADDR, MASTER_PORT and NODE_RANK on each node."
            )
        return {"GROUP_RANK": os.environ["NODE_RANK"]}
    with socket.create_server(("127.0.0.1", 0)) as probe:
        place = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1]), "GROUP_RANK": "0"}
    loopback = "lo" if sys.platform == "linux" else "lo0"
    return place | {"GLOO_SOCKET_IFNAME": os.environ.get("GLOO_SOCKET_IFNAME", loopback)}
