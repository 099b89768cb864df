"""How a tensor looks in a notebook."""

from __future__ import annotations

from farhand._base.markup import element
from farhand._tensor import printing
from farhand_core.errors import FarhandError
from farhand_core.memory.sizes import format_size

# No colours for text or background, so that both light and dark themes work.
_FRAME = "display: inline-block; border: 1px solid #8886; border-radius: 6px; padding: 6px 12px"
_VALUES = "margin: 6px 0 0; background: none; white-space: pre-wrap"


def tensor(tensor: printing.Printable) -> str | None:
    """Returns the facts, above the values that `repr` would show. It fetches no others."""
    try:
        size = tensor.size
        facts = [f"shape {tensor.shape}", tensor.dtype.name]
        facts += [] if size is None else [format_size(size * tensor.dtype.itemsize)]
        facts.append(str(tensor.device))
    except FarhandError:
        return None
    layout, picture = printing.sketch(tensor, as_svg=True)
    facts += [f"layout {layout}"] if layout else []
    title = element("b", type(tensor).__name__)
    about = element("span", " · ".join(facts), "opacity: 0.7")
    values = element("pre", printing.values_or_error(tensor, prefix=""), _VALUES)
    return f'<div style="{_FRAME}">{title} {about}{picture}{values}</div>'
