"""The templates of the HTML report and the dashboard page. Whatever is put into one stays text."""

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from gguf_profile.text import printable


def _as_text(value: object) -> object:
    return value if isinstance(value, Markup) else printable(value)


def _with_code(text: str) -> Markup:
    """Sets what stands between backticks as code."""
    parts = printable(text).split("`")
    if len(parts) % 2 == 0:
        parts = ["`".join(parts)]
    return Markup().join(Markup("<code>%s</code>") % part if at % 2 else part for at, part in enumerate(parts))


templates = Environment(
    loader=PackageLoader(__name__, "."),
    autoescape=True,
    finalize=_as_text,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
templates.filters["with_code"] = _with_code
