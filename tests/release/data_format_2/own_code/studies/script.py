import json
import random
import sys
from pathlib import Path

seed, rate, output_directory = sys.argv[1:]
offset = float(Path("offset.txt").read_text())
rng = random.Random(int(seed))
for step in (10, 20, 40):
    print(json.dumps({"step": step, "return": offset + float(rate) * step + rng.random()}))
Path(output_directory, "seed.txt").write_text(seed)
