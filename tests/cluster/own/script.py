"""A training script that prints its rows, and that a test can hold up half way."""

import json
import random
import sys

from holding import check_in

generator = random.Random(int(sys.argv[1]))
for step in range(10):
    if step == 5:
        check_in("script")
    print(json.dumps({"step": step, "return": float(sys.argv[2]) * generator.random()}), flush=True)
