"""A read-only page that shows the cluster: static files, and the JSON that they poll for."""

from __future__ import annotations

import json
from collections.abc import Callable
from importlib import resources

from farhand_core.daemon.web import Page


def pages(snapshot: Callable[[], object]) -> dict[str, Page]:
    return {
        "/": _static("index.html", "text/html"),
        "/dashboard.css": _static("dashboard.css", "text/css"),
        "/dashboard.js": _static("dashboard.js", "text/javascript"),
        "/icon.svg": _static("icon.svg", "image/svg+xml"),
        "/state": Page("application/json", lambda: json.dumps(snapshot()).encode()),
    }


def _static(name: str, content_type: str) -> Page:
    content = resources.files(__name__).joinpath("static", name).read_bytes()
    return Page(f"{content_type}; charset=utf-8", lambda: content, is_public=True)
