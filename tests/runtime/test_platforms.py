"""A client on Windows, as far as taking away what Windows lacks can show."""

import subprocess
import sys

from tests.support import W0, W1

WITHOUT_POSIX = """
import mmap, os, select, signal, socket, sys
# Libraries have their own ways for Windows, which taking names away doesn't make them choose.
import asyncio, random, threading, grpc, numpy as np, psutil, typer

LACKS = {
    os: "fork register_at_fork getuid geteuid killpg setsid sched_getaffinity sysconf uname fchmod "
    "fchown pread preadv pwrite posix_fadvise O_DIRECTORY O_NOFOLLOW O_NONBLOCK O_PATH O_CLOEXEC",
    signal: "SIGKILL SIGHUP SIGSTOP SIGCONT SIGUSR1 SIGALRM SIGPIPE SIGQUIT alarm pthread_sigmask",
    select: "poll epoll POLLIN",
    socket: "AF_UNIX MSG_DONTWAIT SO_REUSEPORT",
    mmap: "MAP_PRIVATE MAP_ANONYMOUS MADV_HUGEPAGE",
}
import concurrent.futures.thread
for module, names in LACKS.items():
    for name in names.split():
        vars(module).pop(name, None)
sys.modules.update(dict.fromkeys(["fcntl", "resource", "pwd", "grp", "termios"]))
"""

CLIENT = """
import farhand as fh
from farhand._cli import main

[getattr(fh, name) for name in fh.__all__]
address, token, w0, w1, folder = sys.argv[1:]
with fh.connect(address, token=token) as session:
    x = fh.asarray(np.arange(1 << 20), device=w0)
    print(fh.function(lambda x: x + 1)(x).to_device(w1).numpy()[-1], fh.grad(fh.sum)(fh.ones(1)))
    session.manager.coordination_agent.try_get("key")
    with fh.Scheduler() as scheduler:
        print(scheduler.submit(fh.sum, np.ones(3)).result())

for use in (fh.LocalCluster, lambda: fh.io.save(folder + "/x.npy", fh.ones(1))):
    try:
        use()
    except fh.errors.UnsupportedError as error:
        print("On Windows" in str(error))
sys.argv[1:] = ["worker", "--listen", "127.0.0.1:0"]
main()
"""


def test_a_client_works_without_posix_and_the_rest_says_that_it_cannot(cluster, tmp_path):
    arguments = [cluster.address, cluster.token, W0, W1, tmp_path]
    command = [sys.executable, "-c", WITHOUT_POSIX + CLIENT, *arguments]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    first, *rest = done.stdout.splitlines() or [""]
    assert first.startswith(f"{1 << 20} "), done.stderr
    assert rest == ["3.0", "True", "True"], done.stderr
    assert "needs Linux or macOS" in done.stderr
    assert "Traceback" not in done.stderr
