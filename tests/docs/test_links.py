import posixpath
from urllib.parse import unquote, urlsplit

import pytest

from tests.docs.pages import PAGES, anchors, links
from tests.support import ROOT


def leads_somewhere(link, page):
    path = (ROOT / page).parent / unquote(link.path) if link.path else ROOT / page
    return path.exists() and (not link.fragment or link.fragment in anchors(path))


@pytest.mark.parametrize("page", PAGES)
def test_relative_links_lead_to_a_file_and_a_heading(page):
    relative = [link for link in map(urlsplit, links(page)) if not link.scheme]
    assert [link.geturl() for link in relative if not leads_somewhere(link, page)] == []


def test_the_index_leads_to_every_page():
    listed = {posixpath.normpath(f"docs/{link}") for link in links("docs/README.md")}
    assert set(PAGES) - listed - set(links("README.md")) == {"README.md"}
