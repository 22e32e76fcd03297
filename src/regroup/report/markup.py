"""HTML in which every string is text unless it is `Markup`."""

import html

from regroup.core.text import plain


class Markup(str):
    __slots__ = ()


def tag(name: str, *children: str, **attributes: str) -> Markup:
    """`name` may carry classes, as in `div.bar.down`."""
    name, _, classes = name.partition(".")
    opening = f'{name} class="{classes.replace(".", " ")}"' if classes else name
    for key, value in attributes.items():
        opening += f' {key.replace("_", "-")}="{_escape(value)}"'
    inside = "".join([c if isinstance(c, Markup) else _escape(c) for c in children])
    return Markup(f"<{opening}>{inside}</{name}>")


def _escape(text: str) -> str:
    return html.escape(plain(text))
