"""`farhand authority` and `farhand view-key`: what other tools need in place of the token."""

from farhand._cli import flags
from farhand_core.errors import AuthenticationError
from farhand_core.net import auth, certificates
from farhand_core.net.addresses import Address


def authority(token: flags.Token = None, token_file: flags.TokenFile = None) -> None:
    """Print the certificate that the cluster's daemons are signed by.

    Tools such as grpcurl check daemons against it, under the name "farhand".

    \b
    Example:
      farhand authority
    """
    print(certificates.authority(_found(flags.token(token, token_file))), end="")


def view_key(token: flags.Token = None, token_file: flags.TokenFile = None) -> None:
    """Print the key that opens the dashboard and metrics, and nothing else.

    \b
    Example:
      farhand view-key
    """
    print(auth.view_key(_found(flags.token(token, token_file))))


def _found(configured: str | None) -> str:
    token = auth.caller_token(Address.parse(flags.COORDINATOR_ADDRESS), configured)
    if token is None:
        raise AuthenticationError("this needs the cluster's token: set FARHAND_TOKEN")
    return token
