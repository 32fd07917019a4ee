"""The Markdown pages, taken apart into examples, code spans, links and anchors."""

import re
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]
PAGES = [
    "README.md",
    "CONTRIBUTING.md",
    "examples/README.md",
    *sorted(f"docs/{page.name}" for page in ROOT.glob("docs/*.md")),
]


@dataclass(frozen=True)
class Example:
    language: str  # "sh" for one command, else that of a whole block
    text: str
    lead: str  # the paragraph before it


@cache
def _tokens(page):
    return MarkdownIt().enable("table").parse((ROOT / page).read_text(encoding="utf-8"))


def _inline(page):
    return [child for token in _tokens(page) for child in token.children or ()]


def examples(page):
    """In order. A block of `text`, or of no language, is a picture or some output, and no example."""
    found, lead = [], ""
    for token in _tokens(page):
        lead = token.content if token.type == "inline" else lead
        if token.type not in ("fence", "code_block"):
            continue
        text = token.content.replace("\\\n", "")
        patterns = {
            "sh": r"^([^#\n].*)",
            "console": r"^\$ (.+)",
            "yaml": r"\brun: (.+)",
            **dict.fromkeys(("text", ""), r"^(?:\$ )?(opvet [a-z-].*)"),
        }
        if token.info in patterns:
            found += [Example("sh", line, lead) for line in re.findall(patterns[token.info], text, re.M)]
        else:
            found.append(Example(token.info, token.content, lead))
    return found


def spans(page):
    return [child.content for child in _inline(page) if child.type == "code_inline"]


def links(page):
    found = [child.attrs.get("href") or child.attrs.get("src") for child in _inline(page)]
    markup = [token.content for token in (*_tokens(page), *_inline(page)) if token.type.startswith("html")]
    return [*filter(None, found), *re.findall(r'(?:src|href)="([^"]+)"', "".join(markup))]


def anchors(page):
    """As GitHub makes them."""
    tokens = _tokens(page)
    titles = (tokens[place + 1].content for place, token in enumerate(tokens) if token.type == "heading_open")
    return {re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles}
