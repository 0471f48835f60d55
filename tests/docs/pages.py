"""The project's Markdown pages, as GitHub reads them."""

import functools
import re
from typing import NamedTuple

from markdown_it import MarkdownIt

from tests.support import ROOT

_PATTERNS = "*.md", "docs/*.md", "models/**/*.md", "tests/**/*.md", "caffe_facade/**/*.md"
PAGES = [
    path.relative_to(ROOT).as_posix()
    for pattern in _PATTERNS
    for path in sorted(ROOT.glob(pattern))
    if path.name != "gpu-report.md"
]


class Block(NamedTuple):
    place: str  # The page and the heading above it, as in a link.
    text: str
    language: str


def text_of(page):
    return (ROOT / page).read_text("utf-8")


@functools.cache
def _tokens(page):
    return MarkdownIt().enable("table").parse(text_of(page))


def _sections(page):
    """Each token, with the anchor of the last heading."""
    anchor, is_heading = "", False
    for token in _tokens(page):
        if is_heading:
            title = "".join(child.content for child in token.children)
            anchor = re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-")
        is_heading = token.type == "heading_open"
        yield anchor, token


def anchors(page):
    return {anchor for anchor, _ in _sections(page)}


def links(page):
    inline = (child for token in _tokens(page) for child in token.children or ())
    return [target for child in inline if (target := child.attrGet("href") or child.attrGet("src"))]


def blocks(*languages):
    return [
        Block(f"{page}#{anchor}", token.content, token.info)
        for page in PAGES
        for anchor, token in _sections(page)
        if token.type == "fence" and token.info in languages
    ]
