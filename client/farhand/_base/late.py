"""The one way up: the `farhand` module, which binds itself here once it has loaded.

A tensor's methods call functions that are built on tensors, and derivative rules take the whole
namespace. All other code imports what it needs. `late.pyi` tells type checkers what `xp` is.
"""

from types import ModuleType

xp: ModuleType
