"""The stated limits of coordination. Past each, a call gets a `LimitExceededError`."""

MAX_KEY_BYTES = 1024
"""A key, or the name of a barrier, in UTF-8."""

MAX_VALUE_BYTES = 1 << 20
"""One value. etcd takes little more in one transaction."""

MAX_KEYS = 100_000
"""Keys in the store."""

MAX_STORE_BYTES = 256 << 20
"""All keys and values together. The coordinator keeps them in memory."""

MAX_LIST_BYTES = 32 << 20
"""The keys and values that one `list` returns."""

MAX_MEMBERS = 8192
"""Live tasks. To make room, the coordinator forgets those that ended longest ago."""

MAX_MEMBER_BYTES = 4096
"""A task's registration, with its addresses and devices."""

MAX_ERROR_BYTES = 2048
"""A reported error's message. A longer one is cut short instead of refused."""

MAX_WAITING_CALLS = 1024
"""Calls that one agent may have blocked at once."""

MAX_WRITE_SECONDS = 1800
"""The timeout of a call that changes keys. Its receipt is kept for twice as long."""
