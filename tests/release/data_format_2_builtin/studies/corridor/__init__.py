"""An environment of one's own, as a package with several modules and an asset."""

import gymnasium

gymnasium.register("Corridor-v0", "corridor.environment:Corridor", max_episode_steps=40)
