"""Child processes that stop with their parent: one per device, or one per job of a sweep."""

import os
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import tdtrain
from tdtrain.errors import UsageError
from tdtrain.training.interrupts import Interrupts

LIFELINE, SPEAKING_TOKEN = "TDTRAIN_LIFELINE", "TDTRAIN_SPEAKING_TOKEN"
GRACE_SECONDS = 10  # for the others to end by themselves, once one has failed


def start(
    arguments: Sequence[str], env: dict[str, str] | None = None, **options: Any
) -> subprocess.Popen[bytes]:
    """`tdtrain ARGUMENTS` as a child. It holds a pipe from this process, and ends when that closes."""
    root = str(Path(tdtrain.__file__).parent.parent)  # a checkout need not be installed
    search = {"PYTHONPATH": os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), root]))}
    environment = (
        os.environ | (search if Path(root, "train.py").is_file() else {}) | {LIFELINE: "1"} | (env or {})
    )
    command = [sys.executable, "-P", "-m", "tdtrain", *arguments]
    return subprocess.Popen(command, stdin=subprocess.PIPE, env=environment, **options)


def follow_parent() -> None:
    """In a child: die when the parent does, even by SIGKILL."""

    def wait() -> None:
        os.read(0, 1)
        os._exit(128 + signal.SIGKILL)

    if os.environ.pop(LIFELINE, None):
        threading.Thread(target=wait, daemon=True).start()


def first_to_fail() -> bool:
    """One failure makes all processes fail. Only the first gets the token, and reports."""
    token = os.environ.pop(SPEAKING_TOKEN, None)
    return token is None or bool(os.read(int(token), 1))


def wait(children: Sequence[subprocess.Popen[bytes]], interrupts: Interrupts) -> int:
    """Pass on any signal, and end all once one has failed. Returns the exit status of the whole."""
    status, passed_on, deadline = 0, False, float("inf")
    while True:
        codes = [child.poll() for child in children]
        if not status and (failed := [code for code in codes if code]):
            code = max(failed, key=lambda code: (code < 0, code))  # the cause, rather than an echo of it
            status, deadline = code if code > 0 else 128 - code, time.monotonic() + GRACE_SECONDS
            if code < 0:
                print(f"Error: a process was killed by {signal.Signals(-code).name}.", file=sys.stderr)
        if None not in codes:
            break
        late = time.monotonic() > deadline
        if late or (interrupts.signal and not passed_on):
            passed_on = True
            for child in children:
                child.send_signal(signal.SIGKILL if late else interrupts.signal)
        time.sleep(0.02)
    for child in children:
        child.communicate()  # closes its pipe
    return 128 + interrupts.signal if status and interrupts.signal else status


def run_on_devices(arguments: Sequence[str], per_node: int, nodes: int) -> int:
    """One process for each of this node's devices, with the environment that torchrun would give it."""
    shared = _meeting_place(nodes) | {"WORLD_SIZE": str(per_node * nodes), "LOCAL_WORLD_SIZE": str(per_node)}
    shared["OMP_NUM_THREADS"] = os.environ.get("OMP_NUM_THREADS", str(max(usable_cores() // per_node, 1)))
    token, writer = os.pipe()
    os.write(writer, b"!")
    os.close(writer)
    with Interrupts() as interrupts:
        children = []
        for local in range(per_node):
            rank = int(shared["GROUP_RANK"]) * per_node + local
            own = {"RANK": str(rank), "LOCAL_RANK": str(local), SPEAKING_TOKEN: str(token)}
            children.append(start(arguments, shared | own, pass_fds=[token]))
        os.close(token)
        return wait(children, interrupts)


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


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
