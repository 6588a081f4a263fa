"""Fill the templates. Every value passes through `_as_text`, and is then escaped."""

from __future__ import annotations

import functools
import re
from collections.abc import Sequence
from typing import Any

import jinja2
from markupsafe import Markup, escape

from samerun import __version__
from samerun.errors import SamerunError
from samerun.record import credentials
from samerun.report import text
from samerun.report.page import drawing
from samerun.report.page.content import Chart, PageSection

LARGEST_BYTES = 4_900_000
_COLUMNS, _FEWEST_COLUMNS = 800, 50
_POINTS = 100_000
"""The columns of all curves together, so that a page of many runs still opens at once."""
_CODE = re.compile(r"`([^`\n]+)`")


@functools.cache
def _as_text(value: str) -> str:
    """Secrets go first, since an escape within one would hide it from the search."""
    return text.visible(text.fit_to_share(value))


def _as_source(line: str) -> Markup:
    """Source loses its secrets by rules that spare the code."""
    return escape(text.visible(credentials.in_source(line)))


def _with_code(words: str) -> Markup:
    """Messages put code between backticks. Those stay in the page's text, but are not shown."""
    return Markup(_CODE.sub(r"<code><i hidden>`</i>\1<i hidden>`</i></code>", str(escape(_as_text(words)))))


@functools.cache
def _environment() -> jinja2.Environment:
    # Jinja does not apply a function that takes a context to the template's own constants.
    @jinja2.pass_context
    def finalize(_context: object, value: Any) -> Any:
        return _as_text(value) if isinstance(value, str) and not isinstance(value, Markup) else value

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        finalize=finalize,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals.update(draw=drawing.draw, size=drawing.SIZE, title_of=text.title, version=__version__)
    environment.filters.update(percent=lambda share: Markup(f"{share:.2%}"), without_secrets=text.without_secrets)
    environment.filters.update(as_source=_as_source, with_code=_with_code)
    return environment


def compile_templates() -> None:
    """`render` would do this too. It takes longer than drawing a page."""
    for name in _environment().list_templates():
        _environment().get_template(name)


def render(sections: Sequence[PageSection], template: str = "page.html") -> str:
    charts = [figure for section in sections for figure in section.figures if isinstance(figure, Chart)]
    columns = min(_COLUMNS, max(_FEWEST_COLUMNS, _POINTS // max(1, sum(len(chart.curves) for chart in charts))))
    _as_text.cache_clear()  # what is secret depends on the environment
    filled = _environment().get_template(template)
    while len((html := filled.render(sections=sections, columns=columns)).encode()) > LARGEST_BYTES:
        if columns == _FEWEST_COLUMNS:
            raise SamerunError("the page would be over 5 MB, even with coarse curves. Give fewer folders.")
        columns = max(_FEWEST_COLUMNS, columns // 4)
    return html
