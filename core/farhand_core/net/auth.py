"""Tokens: where they come from, how they are sent and how they are checked."""

from __future__ import annotations

import contextlib
import hmac
import os
import re
import secrets
from pathlib import Path

import grpc

from farhand_core.errors import AuthenticationError, InvalidArgumentError
from farhand_core.files.drafts import whole_file
from farhand_core.net.addresses import Address

REFUSAL = "missing or wrong token"
ADVICE = "Set FARHAND_TOKEN to the cluster's token, or pass it to connect as token="

NO_TOKEN = ""
"""Has a caller go without, where `None` has it look for one."""

# Whoever connects gets a certificate to try guesses against, at any speed. This is 128 bits in
# base64.
MIN_TOKEN_LENGTH = 22

_MAX_FILE_LENGTH = 4096
_HEADER = "authorization"
_HEALTH_SERVICE = "/grpc.health.v1.Health/"


def new_token() -> str:
    return secrets.token_hex(32)


def view_key(token: str) -> str:
    """Returns a secret that opens the dashboard and metrics only, so that links may hold it."""
    return hmac.new(_checked(token).encode(), b"view", "sha256").hexdigest()


def token_path() -> Path:
    """Returns the file that holds the token of this user's loopback daemons."""
    config = os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config"
    return Path(config, "farhand", "token")


def from_environment() -> str | None:
    path = os.environ.get("FARHAND_TOKEN_FILE")
    return os.environ.get("FARHAND_TOKEN") or (from_file(path) if path else None)


def from_file(path: str) -> str:
    try:
        with open(os.path.expanduser(path), encoding="utf-8-sig", errors="replace") as file:
            return _checked(file.read(_MAX_FILE_LENGTH))
    except (OSError, InvalidArgumentError) as error:
        reason = getattr(error, "strerror", error)
        raise InvalidArgumentError(f"can't use the token in {path}: {reason}") from None


def server_token(listen: Address, configured: str | None, *, no_auth: bool = False) -> str | None:
    """Returns the token that a daemon on `listen` must require, or `None` under `no_auth`."""
    if no_auth:
        if configured:
            raise InvalidArgumentError("give a token or --no-auth, not both")
        return None
    if configured:
        return check_length(configured)
    if not listen.is_loopback:
        raise InvalidArgumentError(
            f"other machines can reach {listen}, so it needs a token: set FARHAND_TOKEN, "
            "or pass --no-auth to let anyone in"
        )
    return check_length(_read_user_token() or _create_user_token(), f"the token in {token_path()}")


def check_length(token: str, what: str = "the token") -> str:
    """Returns `token` if a daemon may rely on it."""
    token = _checked(token)
    if len(token) < MIN_TOKEN_LENGTH:
        raise InvalidArgumentError(
            f"{what} is short enough to guess: it needs at least {MIN_TOKEN_LENGTH} characters. "
            "Make one with `openssl rand -hex 32`"
        )
    return token


def caller_token(address: Address, configured: str | None) -> str | None:
    """Returns the token for calls to `address`. The user's own is for loopback only."""
    if configured == NO_TOKEN:
        return None
    if token := configured or from_environment():
        return _checked(token)
    return _read_user_token() if address.is_loopback else None


def call_metadata(address: Address, configured: str | None) -> tuple[tuple[str, str], ...]:
    token = caller_token(address, configured)
    return ((_HEADER, f"Bearer {token}"),) if token else ()


def admits(token: str | None, call: grpc.HandlerCallDetails) -> bool:
    """Tells whether a daemon that requires `token` may serve `call`."""
    if token is None or call.method.startswith(_HEALTH_SERVICE):
        return True
    offered = dict(call.invocation_metadata).get(_HEADER, "")
    return hmac.compare_digest(str(offered).encode(errors="replace"), f"Bearer {token}".encode())


def refused(address: Address) -> AuthenticationError:
    return AuthenticationError(f"{address} refused the call: {REFUSAL}. {ADVICE}")


def _checked(token: str) -> str:
    if not isinstance(token, str) or not re.fullmatch(r"[!-~]{1,1024}", token.strip()):
        raise InvalidArgumentError(
            "a token is a string of up to 1024 printable ASCII characters, with no spaces"
        )
    return token.strip()


def _read_user_token() -> str | None:
    try:
        return _checked(token_path().read_text())
    except FileNotFoundError:
        return None
    except (OSError, ValueError) as error:
        raise AuthenticationError(f"can't use the token in {token_path()}: {error}") from None


def _create_user_token() -> str:
    path = token_path()
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        # Of daemons that start together, one makes the file and the others take its token.
        draft = whole_file(path, mode=0o600, replace=False)
        with contextlib.suppress(FileExistsError), draft as file:
            file.write(new_token().encode())
        return _checked(path.read_text())
    except OSError as error:
        raise AuthenticationError(
            f"can't create a token in {path}: {error}. Set FARHAND_TOKEN instead"
        ) from None
