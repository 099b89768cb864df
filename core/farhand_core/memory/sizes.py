"""Amounts of memory, as people write and read them."""

from __future__ import annotations

import re

from farhand_core.errors import InvalidArgumentError

_SIZE = re.compile(r"([0-9]{1,19}(?:\.[0-9]+)?) *(?:([kmgt])(i?))?b?", re.IGNORECASE | re.ASCII)
_ZERO = re.compile(r"0+(\.0+)? *([kmgt]i?)?b?", re.IGNORECASE | re.ASCII)


def parse_size(size: int | float | str) -> int:
    """Reads a number of bytes, or text like "512MiB". "GB" is 1000³ and "GiB" is 1024³."""
    if match := _SIZE.fullmatch(f"{size:.0f}" if isinstance(size, float) else str(size).strip()):
        number, prefix, binary = match.groups()
        power = "kmgt".index(prefix.lower()) + 1 if prefix else 0
        nbytes = int(float(number) * (1024 if binary else 1000) ** power)
        if 0 < nbytes < 1 << 63:
            return nbytes
    raise InvalidArgumentError(
        f"{size!r} is not an amount of memory; write it like '512MiB' or '4GB'"
    )


def parse_budget(size: int | float | str) -> int:
    """Like `parse_size`, for what 0 turns off."""
    return 0 if size == 0 or _ZERO.fullmatch(str(size).strip()) else parse_size(size)


def format_size(nbytes: int) -> str:
    for power, unit in ((4, "TiB"), (3, "GiB"), (2, "MiB"), (1, "KiB")):
        if nbytes >= 1024**power:
            return f"{nbytes / 1024**power:.1f} {unit}"
    return f"{nbytes} B"
