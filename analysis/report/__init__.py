"""Results as text: sentences, tables, LaTeX, and a self-contained HTML page.

`contents` defines the page's input, and `page` renders it. The `.js` files run in the browser.
"""
