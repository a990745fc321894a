"""A decision transformer (Chen et al., 2021): it imitates a Minari dataset, told what return is still to come.

python examples/decision_transformer.py [dataset=<id of a local Minari dataset> ...]
python examples/runs.py evaluate RUN target_return=-800

With no dataset it records one into the run folder: Pendulum, under a scripted controller that is often random.
"""

import math
from dataclasses import dataclass

import recordings
import torch
import torch.nn.functional as F
from harness import Options, Run, Trial, launch, option, parts
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torch import Tensor, nn
from torchrl.data import Bounded, Unbounded
from torchrl.envs import Compose, StepCounter, TargetReturn, TensorDictPrimer, TransformedEnv

import rlcore
from rlcore.modules import Standardizer
from rlcore.objectives import DTLoss

INPUTS = ["step_count", "return_to_go", "observation"]
HEADS = 2


@dataclass
class Config(Options):
    dataset: str | None = None
    episodes: int = option(200, 1, 10_000)  # to record, where there is no dataset
    target_return: float | None = option(None, -math.inf)  # By default what a tenth of the data's episodes exceed.
    context: int = option(5, 1, 200)  # steps
    width: int = option(32, 1, 1024)
    layers: int = option(2, 1, 24)
    batch_size: int = option(64, 1, 4096)
    iterations: int = option(10, 1)
    updates: int = option(300, 1)
    lr: float = option(3e-3, 0)
    eval_interval: int = option(5, 0)
    eval_episodes: int = option(100, 1, 1024)


class Block(nn.Module):
    """Causal self-attention, and then an MLP."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.project, self.merge = (
            nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width)),
            nn.Linear(width, width),
        )
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 2 * width), nn.ReLU(), nn.Linear(2 * width, width)
        )

    def forward(self, x: Tensor) -> Tensor:
        query, key, value = (one.transpose(-2, -3) for one in self.project(x).unflatten(-1, (3, HEADS, -1)).unbind(-3))
        x = x + self.merge(
            F.scaled_dot_product_attention(query, key, value, is_causal=True).transpose(-2, -3).flatten(-2)
        )
        return x + self.mlp(x)


class Transformer(nn.Module):
    """Reads windows of steps, each as three tokens: return to go, observation and action. It predicts each action."""

    def __init__(self, data: TensorDict, actions: Bounded, config: Config) -> None:
        super().__init__()
        self.embed = nn.ModuleList()
        for key in (*INPUTS, "action"):
            normalizer = Standardizer(data[key].shape[-1])
            normalizer.update(data[key])
            self.embed.append(nn.Sequential(normalizer, nn.Linear(data[key].shape[-1], config.width)))
        self.position = nn.Parameter(0.1 * torch.randn(3 * config.context, config.width))
        self.blocks = nn.Sequential(*[Block(config.width) for _ in range(config.layers)])
        self.head = nn.Sequential(nn.LayerNorm(config.width), nn.Linear(config.width, actions.shape[-1]), nn.Sigmoid())
        self.low, self.high = nn.Buffer(actions.space.low), nn.Buffer(actions.space.high)

    def forward(self, *window: Tensor) -> Tensor:
        time, *tokens = (embed(x) for embed, x in zip(self.embed, window, strict=True))
        x = self.blocks(torch.stack([token + time for token in tokens], -2).flatten(-3, -2) + self.position)
        # An observation's token has seen neither that step's action nor anything later.
        return self.low.lerp(self.high, self.head(x[..., 1::3, :]))


class Player(nn.Module):
    """Acts on one step at a time. Its ``history`` holds the latest steps, the newest last."""

    def __init__(self, transformer: Transformer) -> None:
        super().__init__()
        self.transformer = transformer

    def forward(self, step_count: Tensor, to_go: Tensor, observation: Tensor, history: Tensor) -> tuple[Tensor, Tensor]:
        context, sizes = history.shape[-2], [1, 1, observation.shape[-1], len(self.transformer.low)]
        now = torch.cat([step_count.float(), to_go, observation], -1)
        window = torch.cat([history[:, 1:], F.pad(now, (0, sizes[-1]))[:, None]], 1)
        # Early in an episode, the empty places go last, where padding is in training.
        newest = step_count.clamp(max=context - 1)[..., None]
        order = (torch.arange(context)[:, None] - newest - 1) % context
        actions = self.transformer(*window.gather(1, order.expand_as(window)).split(sizes, -1))
        action = actions.gather(1, newest.expand(-1, 1, sizes[-1]))[:, 0]
        return action, torch.cat([history[:, 1:], torch.cat([now, action], -1)[:, None]], 1)


def with_returns(episode: TensorDict) -> TensorDict:
    to_go, count = episode["next", "reward"].flip(0).cumsum(0).flip(0), torch.arange(len(episode))[:, None]
    return episode.select("observation", "action").update({"return_to_go": to_go, "step_count": count})


def windows(data: TensorDict, count: int, context: int) -> TensorDict:
    """Return a batch of shape ``[count, context]``. What follows the end of a window's episode is padding."""
    batch = data[(torch.randint(len(data), (count, 1)) + torch.arange(context)) % len(data)]
    steps = batch["step_count"][..., 0]
    return batch.set(("collector", "mask"), steps == steps[:, :1] + torch.arange(context))


def train(config: Config) -> None:
    dataset, episodes = recordings.load(config.dataset, config.episodes, config.seed)
    data = torch.cat([with_returns(episode) for episode in episodes])
    returns = data["return_to_go"][data["step_count"] == 0]
    target = float(returns.quantile(0.9)) if config.target_return is None else config.target_return
    print(f"Asking for a return of {target:.0f}")

    env = recordings.copies(dataset, config.eval_episodes, config.seed + 1000)
    transformer = Transformer(data, env.action_spec_unbatched, config)
    loss = DTLoss(TensorDictModule(transformer, [*INPUTS, "action"], ["action"]))
    learner = rlcore.Learner(loss, lr=config.lr, max_grad_norm=1.0, compile=config.compile)

    policy = TensorDictModule(Player(transformer), [*INPUTS, "history"], ["action", ("next", "history")])
    history = Unbounded((config.context, sum(x.shape[-1] for x in data.values())))
    primer = TensorDictPrimer(history=history, expand_specs=True)
    told = TransformedEnv(env, Compose(StepCounter(), TargetReturn(target, out_keys=["return_to_go"]), primer))
    run = Run(config, learner, config.iterations, Trial(told, policy, env.time_limit or 1000))

    run.check(windows(data, config.batch_size, config.context))
    for iteration in run:
        learner.optimizer.param_groups[0]["lr"] = parts.annealed(config.lr, 0.0, iteration, config.iterations)
        for _ in range(config.updates):
            metrics = learner.step(windows(data, config.batch_size, config.context))
        run.log(0, metrics, **run.evaluate(config.eval_interval))


if __name__ == "__main__":
    launch(Config, train)
