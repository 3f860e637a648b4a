"""Study files: loading them, validating them, and resolving them into plans."""
