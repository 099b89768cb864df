"""Reaching a cluster through one login, with the system's OpenSSH and the user's configuration.

Each address gets a Unix socket in a private folder, which `ssh` forwards. So no byte passes through
Python, and no other user of this machine gets a way in.
"""

from __future__ import annotations

import contextlib
import logging
import os
import re
import shutil
import socket
import subprocess
import tempfile
import threading
import time
from collections.abc import Iterable
from pathlib import Path

from farhand_core.errors import FailedPreconditionError, InvalidArgumentError, UnavailableError
from farhand_core.mutexes import Lock
from farhand_core.net.addresses import Address

log = logging.getLogger("farhand")

_FIRST_PAUSE, _LONGEST_PAUSE = 0.1, 5.0
_PAUSE_AFTER_DENIAL = 60.0  # servers ban those who keep failing to log in
_KNOCK_SECONDS = 1.0
_FRESH_SECONDS = 0.1  # for which one knock serves everyone who asks

_SOCKET = re.compile(r"unix:(/\S*farhand-ssh-\w+)/(\d+)")
_FAILED_OPEN = re.compile(r"open failed: (.*)")

# `ssh` logs in, in the terminal if it has to ask, and then goes to the background, out of reach of
# Ctrl-C. It ends once nothing has been connected to it for a while, so also after this process.
_MASTER = [
    *("-f", "-N", "-oControlMaster=yes", "-oControlPersist=5", "-oLogLevel=INFO"),
    *("-oStreamLocalBindUnlink=yes", "-oServerAliveInterval=5", "-oServerAliveCountMax=3"),
]

_tunnels: dict[str, Tunnel] = {}  # by folder


def command(destination: str, *options: str) -> list[str]:
    """Returns how to run `ssh` without the parts of a configuration that are meant for a shell."""
    if not isinstance(destination, str) or not re.fullmatch(r"[^\s-]\S*", destination):
        raise InvalidArgumentError(
            f"an SSH host is written 'host', 'user@host' or 'ssh://host:port', not {destination!r}"
        )
    if not shutil.which("ssh"):
        raise FailedPreconditionError(f"reaching {destination} needs `ssh`: install OpenSSH")
    plain = ["-T", "-oRemoteCommand=none", "-oClearAllForwardings=yes", "-oConnectTimeout=15"]
    return ["ssh", *options, *plain, "--", destination]


class Tunnel:
    """One SSH connection, which is opened again whenever it drops, and its forwarded sockets."""

    def __init__(self, destination: str) -> None:
        self.destination = destination
        command(destination)  # which checks it
        # A socket's path has about a hundred bytes, which a temporary folder's own can use up.
        self._folder = Path(tempfile.mkdtemp(prefix="farhand-ssh-", dir="/tmp"))
        self._control, self._log = self._folder / "control", self._folder / "log"
        self._lock = Lock()
        self._addresses: list[Address] = []  # each one's socket is named by its place here
        self._ports: list[str] = []
        self._knocks: dict[Address, tuple[float, str | None]] = {}
        self._leash: socket.socket | None = None  # keeps `ssh` running, and breaks when it ends
        self._starting: subprocess.Popen[bytes] | None = None
        self._closed = threading.Event()
        self._pid = os.getpid()
        self._keeper = threading.Thread(target=self._keep_open, name="farhand-ssh", daemon=True)
        _tunnels[str(self._folder)] = self
        try:
            self._open()
            self._keeper.start()
        except BaseException:
            self.close()
            raise

    def socket_for(self, address: Address) -> str:
        """Returns the path that leads to `address`, as the host that is logged in to sees that."""
        with self._lock:
            if address not in self._addresses:
                self._addresses.append(address)
                self._forward([f"{self._path(address)}:{address}"])
        return self._path(address)

    def connect(self, address: Address, timeout: float) -> socket.socket:
        path = self.socket_for(address)
        sock = socket.socket(socket.AF_UNIX)
        try:
            sock.settimeout(timeout)
            sock.connect(path)
        except OSError:
            sock.close()
            raise ConnectionResetError(self._outage) from None
        return sock

    def publish(self, here: Address, there: Address) -> None:
        """Has a port of this machine lead `there`, for programs such as browsers."""
        with self._lock:
            if not self._tell("forward", f"-L{here}:{there}"):
                raise UnavailableError(f"ssh can't listen on {here}; the port may be taken")
            self._ports.append(f"{here}:{there}")

    def output(self, script: str) -> str:
        """Runs a command line on the host, and returns what it printed."""
        ssh = command(self.destination, "-S", str(self._control), "-oControlMaster=no")
        done = subprocess.run([*ssh, script], stdin=subprocess.DEVNULL, capture_output=True)
        return done.stdout.decode(errors="replace")

    def close(self) -> None:
        if self._closed.is_set() or os.getpid() != self._pid:
            return
        self._closed.set()
        if starting := self._starting:
            starting.kill()
        with self._lock:
            self._tell("exit")
            if self._leash:
                with contextlib.suppress(OSError):
                    self._leash.shutdown(socket.SHUT_RDWR)
        if self._keeper.is_alive():
            self._keeper.join()
        del _tunnels[str(self._folder)]
        shutil.rmtree(self._folder, ignore_errors=True)

    @property
    def _outage(self) -> str:
        return f"the SSH connection to {self.destination} is down"

    def _path(self, address: Address) -> str:
        return str(self._folder / str(self._addresses.index(address)))

    def _open(self) -> None:
        self._control.unlink(missing_ok=True)
        self._log.write_bytes(b"")
        ssh = command(self.destination, *_MASTER, "-S", str(self._control), "-E", str(self._log))
        with self._log.open("ab") as errors:
            self._starting = subprocess.Popen(
                ssh, stdin=subprocess.DEVNULL, stdout=errors, stderr=errors
            )
        try:
            if not self._closed.is_set():
                self._starting.wait()
        finally:
            self._starting.kill()
            self._starting.wait()
        leash = socket.socket(socket.AF_UNIX)
        if leash.connect_ex(str(self._control)):
            leash.close()
            said = self._logged().strip().splitlines() or ["ssh ended without a word"]
            raise UnavailableError(f"can't log in to {self.destination}: {said[-1]}")
        with self._lock:
            self._leash = leash
            self._forward([*self._ports, *(f"{self._path(a)}:{a}" for a in self._addresses)])

    def _keep_open(self) -> None:
        while leash := self._leash:
            with leash, contextlib.suppress(OSError):
                while not self._closed.is_set() and leash.recv(4096):
                    pass
            self._leash = None
            self._reopen()

    def _reopen(self) -> None:
        pause, problem = _FIRST_PAUSE, ""
        while not self._closed.wait(pause):
            try:
                self._open()
                log.info("the SSH connection to %s is open again", self.destination)
                return
            except (UnavailableError, OSError) as error:
                if str(error) != problem and not self._closed.is_set():
                    log.warning("%s. It will be tried again", problem := str(error))
                is_denied = "Permission denied" in problem
                pause = _PAUSE_AFTER_DENIAL if is_denied else min(2 * pause, _LONGEST_PAUSE)

    def _forward(self, forwards: Iterable[str]) -> None:
        """Does nothing while the connection is down, since opening it forwards them all."""
        if options := [f"-L{each}" for each in forwards]:
            self._tell("forward", *options)

    def _tell(self, order: str, *options: str) -> bool:
        ssh = ["ssh", "-F", os.devnull, "-S", str(self._control), "-O", order, *options, "host"]
        done = subprocess.run(ssh, input=b"", capture_output=True, start_new_session=True)
        return done.returncode == 0

    def _logged(self, offset: int = 0) -> str:
        with contextlib.suppress(FileNotFoundError), self._log.open("rb") as file:
            file.seek(offset)
            return file.read().decode(errors="replace")
        return ""

    def _obstacle(self, address: Address) -> str | None:
        when, found = self._knocks.get(address, (0.0, None))
        if time.monotonic() > when + _FRESH_SECONDS:
            found = self._knock(address)
            self._knocks[address] = time.monotonic(), found
        return found

    def _knock(self, address: Address) -> str | None:
        """Returns why `address` can't be reached just now, if that can be told.

        `ssh` hangs up whatever went wrong, and logs the reason without the address. So this counts
        on a reason only if it was hung up on, and no other was logged meanwhile.
        """
        try:
            offset = self._log.stat().st_size
            with self.connect(address, _KNOCK_SECONDS) as door:
                if door.recv(1):
                    return None
        except TimeoutError:
            return None
        except OSError:
            return self._outage
        reasons = {reason.strip() for reason in _FAILED_OPEN.findall(self._logged(offset))}
        if len(reasons) == 1:
            return f"{reasons.pop().removeprefix('connect failed: ')}, from {self.destination}"
        return None if reasons else self._outage


def interpret(details: str) -> str | None:
    """Returns the true reason for a failure of gRPC's, if that is about a tunnel's socket.

    There, a refused connection means only that `ssh` has gone, and a daemon's death is a hang-up.
    """
    if not (named := _SOCKET.search(details)):
        return None
    if not (tunnel := _tunnels.get(named[1])):
        return "the SSH connection is closed"
    if re.search("Connection refused|No such file", details):
        return tunnel._outage
    if "failed to connect" in details and not re.search("SSL|time(d )?out|closing", details):
        return tunnel._obstacle(tunnel._addresses[int(named[2])])
    return None
