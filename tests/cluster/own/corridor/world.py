import json
from pathlib import Path

import gymnasium
import numpy as np

from .control import check_in

LENGTH = json.loads(Path(__file__).with_name("layout.json").read_text())["length"]


class Corridor(gymnasium.Env):
    observation_space = gymnasium.spaces.Box(-20, 20, (1,), np.float32)
    action_space = gymnasium.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        check_in()
        self.place = int(self.np_random.integers(3))
        return np.float32([self.place]), {}

    def step(self, action):
        self.place += 1 if action else -1
        return np.float32([self.place]), -1.0, self.place >= LENGTH, False, {}
