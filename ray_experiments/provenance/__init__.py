"""The one loader of users' code and data, for rules, tasks, environments and functions.

Before a study runs:
- `importing` runs a user's files anew and apart from each other.
- `collecting` chooses the files that are known to be needed, and `bundle` packs them for workers.
- `objects` and `fingerprints` send and identify what a script or notebook defined.

While it runs:
- `observer` runs the code in a `working_copy`, and receives reports of its accesses from
  `startup/sitecustomize` and `syscalls`.
- `recorder` turns those into `inputs`, which the driver stores (see `execution/invalidation.py`).
"""

from ray_experiments.provenance.bundle import Bundle, read_files, write_copy
from ray_experiments.provenance.collecting import gather
from ray_experiments.provenance.fingerprints import Fingerprint, compute_fingerprint
from ray_experiments.provenance.importing import load, open_reference
from ray_experiments.provenance.objects import receive, send
from ray_experiments.provenance.observer import open_working_copy

__all__ = [
    "Bundle",
    "Fingerprint",
    "compute_fingerprint",
    "gather",
    "load",
    "open_reference",
    "open_working_copy",
    "read_files",
    "receive",
    "send",
    "write_copy",
]
