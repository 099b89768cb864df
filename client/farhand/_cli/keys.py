"""`farhand authority` and `farhand view-key`: what other tools need in place of the token."""

from farhand._cli import flags
from farhand._cli.groups import Secret
from farhand_core.errors import AuthenticationError
from farhand_core.net import auth, certificates
from farhand_core.net.addresses import Address


def authority(secret: Secret) -> None:
    """Print the certificate that the cluster's daemons are signed by.

    Tools such as grpcurl check daemons against it, under the name "farhand".

    \b
    Example:
      farhand authority
    """
    print(certificates.authority(_found(secret)), end="")


def view_key(secret: Secret) -> None:
    """Print the key that opens the dashboard and metrics, and nothing else.

    \b
    Example:
      farhand view-key
    """
    print(auth.view_key(_found(secret)))


def _found(secret: Secret) -> str:
    token = auth.caller_token(Address.parse(flags.COORDINATOR_ADDRESS), secret.read())
    if token is None:
        raise AuthenticationError("this needs the cluster's token: set FARHAND_TOKEN")
    return token
