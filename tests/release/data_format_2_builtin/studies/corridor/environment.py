from pathlib import Path

import gymnasium
import numpy as np


class Corridor(gymnasium.Env):
    """Walk from S to G. Each step costs 1, and slips the other way with chance `slip`."""

    def __init__(self, slip=0.1):
        self.cells = Path(__file__).with_name("layout.txt").read_text().strip()
        self.slip = slip
        self.observation_space = gymnasium.spaces.Box(0, 1, (1,))
        self.action_space = gymnasium.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position = self.cells.index("S")
        return self._observe(), {}

    def step(self, action):
        rightwards = (action == 1) != (self.np_random.random() < self.slip)
        self.position = min(max(self.position + (1 if rightwards else -1), 0), len(self.cells) - 1)
        return self._observe(), -1.0, self.cells[self.position] == "G", False, {}

    def _observe(self):
        return np.float32([self.position / len(self.cells)])
