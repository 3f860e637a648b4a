"""Users' own training code: Python functions, and unchanged scripts."""
