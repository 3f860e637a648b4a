"""`kernels/` and `studies/` run on a GPU if there is one, or else through `test_interpreter.py`.

Triton reads TRITON_INTERPRET when it is imported, so the variable is never set in this process.
"""

import importlib.util
import os
import sys
from pathlib import Path

import torch

sys.path.append(str(Path(__file__).parents[2]))  # for the references in other test modules

if importlib.util.find_spec("triton") is None:  # It exists only for Linux.
    collect_ignore_glob = ["*"]
elif os.environ.get("TRITON_INTERPRET") == "1":
    collect_ignore = [
        "test_interpreter.py",
        "test_compilation.py",
        "test_interface.py",
        "test_family.py",
    ]
elif torch.cuda.is_available():
    collect_ignore = ["test_interpreter.py"]
else:
    collect_ignore = ["kernels", "studies"]
