"""What users see: sizes in words, HTML cards for notebooks, and progress bars."""

from collections.abc import Mapping
from html import escape
from typing import Any

from tqdm.auto import tqdm

# No colour or background is set, so that light and dark themes both work.
_CARD = "border-left:3px solid #8888;padding:2px 10px;margin:4px 0;max-width:52em;line-height:1.5"
_GRID = "display:grid;grid-template-columns:max-content auto;column-gap:1.2em;font-size:90%"


def card(heading: str, facts: Mapping[str, str | None]) -> str:
    """`heading` above a table of the facts that are not empty. All is escaped, since a model may have written it."""
    rows = "".join(
        f'<span style="opacity:.65">{escape(name)}</span><span style="white-space:pre-wrap">{escape(fact)}</span>'
        for name, fact in facts.items()
        if fact
    )
    # The classes keep MathJax from setting whatever lies between two dollar signs.
    return (
        f'<div class="tex2jax_ignore mathjax_ignore" style="{_CARD}">'
        f'<div style="white-space:pre-wrap;margin-bottom:4px">{escape(heading)}</div>'
        f'<div style="{_GRID}">{rows}</div></div>'
    )


def byte_size(count: int) -> str:
    if count >= 1e8:
        return f"{count / 1e9:.2f} GB"
    return f"{count / 1e6:.1f} MB" if count >= 1e5 else f"{count / 1e3:.1f} kB"


def progress_bar(description: str, shown: bool | None, **options: Any) -> tqdm:
    """`shown=None` shows it on terminals and in notebooks, but not in logs. The options are tqdm's."""
    return tqdm(desc=description, disable=None if shown is None else not shown, **{"leave": False, **options})


def byte_bar(description: str, total: int, shown: bool | None) -> tqdm:
    return progress_bar(description, shown, total=total, unit="B", unit_scale=True)
