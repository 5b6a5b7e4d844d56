"""Rendering of the Jinja templates in this package. Every interpolated value is escaped for HTML or Markdown."""

import re
from importlib.resources import files
from typing import Any

from jinja2 import Environment


def _format_number(value: object) -> str:
    """Format an int with thousands separators, a float with four significant digits, and anything else as ""."""
    if isinstance(value, int):
        return f"{value:,}"
    return f"{value:.4g}" if isinstance(value, float) else ""


def escape_markdown(value: object) -> str:
    """Collapse the whitespace in `value`, and escape its Markdown and HTML metacharacters."""
    return re.sub(r"[\\`*_\[\]<>|&~!#$]", r"\\\g<0>", " ".join(str(value).split()))


def render_template(filename: str, **variables: Any) -> str:
    """Render the template `filename` with `variables`: as HTML if its name ends in `.html`, and else as Markdown."""
    is_html = filename.endswith(".html")
    environment = Environment(
        autoescape=is_html, finalize=None if is_html else escape_markdown, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters["format_number"] = _format_number
    return environment.from_string(files(__package__).joinpath(filename).read_text()).render(variables) + "\n"
