"""Sphinx's settings, for ``make docs``. Nothing here reaches the network."""

from __future__ import annotations

from urllib.parse import urlsplit

from docutils import nodes
from sphinx import addnodes
from sphinx.application import Sphinx

import chainer_ub

project = "chainer_ub"
release = chainer_ub.__version__
extensions = ["sphinx.ext.autodoc", "sphinx.ext.napoleon"]
highlight_language = "none"
toc_object_entries_show_parents = "hide"

autodoc_default_options = {"members": True}
autodoc_inherit_docstrings = False  # Chainer's link to pages that are not here.
autodoc_mock_imports = ["torch"]
autodoc_member_order = "bysource"
autodoc_preserve_defaults = True
autodoc_typehints = "none"  # Most are Any, since Chainer has no types.
napoleon_use_ivar = True

html_show_copyright = False
html_theme_options = {"page_width": "1200px", "body_max_width": "none"}


def _link_pages(app: Sphinx, page: nodes.document) -> None:
    """Pages link to ``other.rst``, as GitHub needs. A link to a missing page becomes a warning."""
    for link in list(page.findall(nodes.reference)):
        target = link.get("refuri", "")
        address = urlsplit(target)
        if address.scheme or not address.path.endswith(".rst"):
            continue
        reference = addnodes.pending_xref(
            "",
            nodes.inline("", link.astext()),
            refdoc=app.env.docname,
            refdomain="std",
            reftype="doc",
            reftarget=target.removesuffix(".rst"),
            refexplicit=True,
            refwarn=True,
        )
        link.replace_self(reference)


def setup(app: Sphinx) -> None:
    app.connect("doctree-read", _link_pages)
