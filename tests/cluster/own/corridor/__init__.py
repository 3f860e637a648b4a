import gymnasium

gymnasium.register("Corridor-v0", entry_point="corridor.world:Corridor", max_episode_steps=10)
