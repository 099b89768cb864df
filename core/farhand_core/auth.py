"""Tokens: where they come from, how they are sent and how they are checked."""

from __future__ import annotations

import contextlib
import hmac
import os
import re
import secrets
import tempfile
from pathlib import Path

import grpc

from farhand_core.addresses import Address
from farhand_core.errors import AuthenticationError, InvalidArgumentError

REFUSAL = "missing or wrong token"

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


def server_token(listen: Address, configured: str | None, *, no_auth: bool = False) -> str | None:
    """Returns the token that a daemon on `listen` must require, or `None` under `no_auth`."""
    if no_auth:
        if configured:
            raise InvalidArgumentError("give a token or --no-auth, not both")
        return None
    if configured:
        return _checked(configured)
    if not listen.is_loopback:
        raise InvalidArgumentError(
            f"other machines can reach {listen}, so it needs a token: set FARHAND_TOKEN, "
            "or pass --no-auth to let anyone in"
        )
    return _read_user_token() or _create_user_token()


def call_metadata(address: Address, configured: str | None) -> tuple[tuple[str, str], ...]:
    """Returns the headers for a call to `address`. The user's own token goes to loopback only."""
    token = configured or os.environ.get("FARHAND_TOKEN")
    if not token and address.is_loopback:
        token = _read_user_token()
    return ((_HEADER, f"Bearer {_checked(token)}"),) if token else ()


def admits(token: str | None, call: grpc.HandlerCallDetails) -> bool:
    """Tells whether a daemon that requires `token` may serve `call`."""
    if token is None or call.method.startswith(_HEALTH_SERVICE):
        return True
    offered = dict(call.invocation_metadata).get(_HEADER, "")
    return hmac.compare_digest(str(offered).encode(errors="replace"), f"Bearer {token}".encode())


def refused(address: Address) -> AuthenticationError:
    return AuthenticationError(
        f"{address} refused the call: {REFUSAL}. Set FARHAND_TOKEN to the cluster's token, "
        "or pass it to connect as token="
    )


def _checked(token: str) -> str:
    if not isinstance(token, str) or not re.fullmatch(r"[!-~]{1,1024}", token.strip()):
        raise InvalidArgumentError(
            "a token is a string of 1 to 1024 printable ASCII characters, with no spaces"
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
        # A link appears whole or not at all, so daemons that start together agree on one token.
        with tempfile.NamedTemporaryFile("w", dir=path.parent) as draft:
            draft.write(new_token())
            draft.flush()
            with contextlib.suppress(FileExistsError):
                os.link(draft.name, path)
        return _checked(path.read_text())
    except OSError as error:
        raise AuthenticationError(
            f"can't create a token in {path}: {error}. Set FARHAND_TOKEN instead"
        ) from None
