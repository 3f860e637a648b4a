"""The one truncated SHA-256, for keys and file names."""

import hashlib


def compute_digest(content: str | bytes, length: int = 16) -> str:
    """Return the first `length` hexadecimal digits of the SHA-256 of `content`."""
    data = content.encode(errors="backslashreplace") if isinstance(content, str) else content
    return hashlib.sha256(data).hexdigest()[:length]
