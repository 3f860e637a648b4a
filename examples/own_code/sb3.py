"""Stable-Baselines3 as a function. It needs `pip install stable-baselines3`."""

from stable_baselines3 import PPO
from stable_baselines3.common.callbacks import BaseCallback


class LogEpisodes(BaseCallback):
    """Logs the return of each episode as it ends."""

    def __init__(self, run):
        super().__init__()
        self.run = run

    def _on_step(self):
        for info in self.locals["infos"]:
            if "episode" in info:
                self.run.log({"step": self.num_timesteps, "return": info["episode"]["r"]})
        return True


def train(run, *, net=(64, 64), **options):
    """Stable-Baselines3's PPO. Any other parameter goes to its constructor."""
    network = {"net_arch": list(net)}
    model = PPO("MlpPolicy", run.make_env(), seed=run.seed, policy_kwargs=network, **options)
    model.learn(run.total_steps, callback=LogEpisodes(run))
    model.save(run.folder / "model.zip")
