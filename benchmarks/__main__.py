"""python -m benchmarks [NAME...]. Each runs in a process of its own. Keep the machine idle."""

import subprocess
import sys

NAMES = (
    *("td", "studies", "policy_gradient", "actors", "ppo", "off_policy", "own_code", "interfaces"),
    *("report", "scaling", "evaluation", "checkpoints", "status", "many_runs"),
    *("vectorized", "search_scheduling"),
    # These measure learning, not time.
    *("races", "ppo_learning", "off_policy_learning", "search_quality"),
)

if unknown := set(sys.argv[1:]) - set(NAMES):
    sys.exit(f"No benchmark {', '.join(unknown)}. There are: {', '.join(NAMES)}")
for name in sys.argv[1:] or NAMES:
    subprocess.run([sys.executable, "-m", f"benchmarks.{name}"], check=True)
