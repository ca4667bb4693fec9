"""Bundles the dashboard into one HTML file."""

import base64
import hashlib
import json
import re
from collections.abc import Mapping
from importlib.resources import files

# In dependency order. The modules are concatenated, so top-level names must be unique.
SCRIPT_MODULES = (
    *("dom", "format", "widgets", "charts", "login"),
    *("verdicts", "defence", "confusion", "series", "quality", "models", "audit"),
    *("devices", "job", "study", "tables", "overview", "app"),
)
STYLESHEETS = ("frame", "widgets", "views", "narrow")

_IMPORT_PATTERN = re.compile(r"^import .*?;\n", re.DOTALL | re.MULTILINE)


def render_page(report: Mapping[str, object] | None = None) -> str:
    """Return the live dashboard or, with the views in `report` embedded, a standalone report.

    The content security policy permits only the inline script, and forbids it to parse HTML.
    """
    script = "".join(_IMPORT_PATTERN.sub("", _read_asset(f"{name}.js")) for name in SCRIPT_MODULES)
    style = "".join(_read_asset(f"{name}.css") for name in STYLESHEETS)
    connect_source = "'self'" if report is None else "'none'"
    policy = (
        f"default-src 'none'; script-src {_hash_source(script)}; style-src {_hash_source(style)}; "
        f"connect-src {connect_source}; img-src data:; "
        "base-uri 'none'; form-action 'none'; require-trusted-types-for 'script'"
    )
    report_json = json.dumps(report, separators=(",", ":")).replace("<", "\\u003c")
    values = {"policy": policy, "style": style, "script": script, "report": report_json}
    return re.sub(r"\{\{(\w+)\}\}", lambda match: values[match[1]], _read_asset("index.html"))


def _read_asset(name: str) -> str:
    return (files(__package__) / "static" / name).read_text("utf-8")


def _hash_source(text: str) -> str:
    """Return the content security policy's hash source for an inline element."""
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"
