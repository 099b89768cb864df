"""Which releases can work together: those that speak one revision of the protocol."""

from farhand_core.errors import FailedPreconditionError
from farhand_protos.v1.common_pb2 import Version

OWN = Version(release="0.2.0", protocol=2)

_FIRST = Version(release="0.1.0", protocol=1)  # which states none
_RELEASE_LENGTH = 40


def of(stated: Version) -> Version:
    return stated if stated.protocol else _FIRST


def describe(stated: Version) -> str:
    version = of(stated)
    return f"Farhand {version.release[:_RELEASE_LENGTH]} (protocol {version.protocol})"


def mismatch(stated: Version, them: str, us: str) -> FailedPreconditionError | None:
    """Returns why `us`, which is this process, can't work with `them`, if it can't."""
    if of(stated).protocol == OWN.protocol:
        return None
    return FailedPreconditionError(
        f"{them} has {describe(stated)} and {us} has {describe(OWN)}, which can't work together. "
        "Install one version on both"
    )
