"""Self-play on PettingZoo's tic-tac-toe, where players take turns and only free squares are legal.

python examples/multiagent/tictactoe.py [algorithm=dqn|ppo ...]

One network plays both sides. The reward for a defeat arrives while the loser waits, which takes care in either
algorithm: DQN joins each move to the same player's next, and PPO lets returns run on through the wait.
"""

import random
import warnings
from dataclasses import dataclass

import torch
from pettingzoo.classic import tictactoe_v3
from team import Options, Run, Trial, launch, option, parts
from tensordict import TensorDict
from tensordict.nn import TensorDictModule, TensorDictModuleBase, TensorDictSequential
from torch import Tensor, nn
from torchrl.envs import EnvBase, ExplorationType, PettingZooWrapper, set_exploration_type
from torchrl.modules import EGreedyModule, MaskedCategorical, ProbabilisticActor, QValueModule
from tqdm import tqdm

import rlcore
from rlcore.objectives import ClipPPOLoss, DQNLoss, SoftUpdate

GROUP, PLAYERS = "players", ["player_1", "player_2"]
BOARD, TURN = (GROUP, "observation", "observation"), (GROUP, "mask")
LEGAL, ACTION = (GROUP, "action_mask"), (GROUP, "action")


@dataclass
class Config(Options):
    algorithm: str = option("dqn", choices=("dqn", "ppo"))
    iterations: int = option(50, 1)
    frames_per_batch: int = option(500, 10, 100_000)
    updates: int = option(40, 1)
    lr: float = option(2e-3, 0)
    eval_games: int = option(1000, 1, 100_000)


class BoardNetwork(nn.Module):
    """Reads a player's own marks and the opponent's, and whether it is to move, which the marks do not always tell."""

    def __init__(self, outputs: int) -> None:
        super().__init__()
        self.layers = parts.mlp(3 * 3 * 2 + 1, outputs, 128)

    def forward(self, board: Tensor, turn: Tensor) -> Tensor:
        return self.layers(torch.cat([board.flatten(-3), turn.unsqueeze(-1)], -1).float())


def reads_board(outputs: int, name: str) -> TensorDictModule:
    return TensorDictModule(BoardNetwork(outputs), [BOARD, TURN], [(GROUP, name)])


@torch.no_grad()
def against_random(policy: TensorDictModuleBase, side: str, count: int, chance: random.Random) -> Tensor:
    """Return the policy's reward in each of ``count`` games against uniformly random legal moves."""
    # For speed the games skip the wrapper and advance together, so that one network call moves in all of them.
    playing = games = [tictactoe_v3.raw_env() for _ in range(count)]
    for game in games:
        game.reset()
    while playing := [game for game in playing if not game.terminations[side]]:
        views = [game.observe(game.agent_selection) for game in playing]
        if playing[0].agent_selection == side:
            board, legal = (torch.stack([torch.tensor(view[key]) for view in views]) for key in (BOARD[-1], LEGAL[-1]))
            seen = TensorDict({BOARD: board, LEGAL: legal.bool(), TURN: legal.bool().any(-1)}, [len(views)])
            with set_exploration_type(ExplorationType.DETERMINISTIC):
                moves = policy(seen)[ACTION].tolist()
        else:
            moves = [chance.choice(view["action_mask"].nonzero()[0]) for view in views]
        for game, move in zip(playing, moves, strict=True):
            game.step(move)
    return torch.tensor([float(game.rewards[side]) for game in games])


class Tournament(Trial):
    """Scores against a random player, since self-play's own return is always zero."""

    def __init__(self, config: Config, env: EnvBase, policy: TensorDictModuleBase) -> None:
        super().__init__(env, policy, steps=9, episodes=config.eval_games)
        self.chance = random.Random(config.seed)

    def outcomes(self) -> dict[str, list[float]]:
        rewards = torch.stack([against_random(self.policy, side, self.episodes, self.chance) for side in PLAYERS])
        shares = {"wins_first": rewards[0] > 0, "wins_second": rewards[1] > 0, "defeats": rewards < 0}
        tqdm.write(" ".join(f"{name}={games.float().mean():.1%}" for name, games in shares.items()))
        return {name: games.float().flatten().tolist() for name, games in {"eval_return": rewards, **shares}.items()}


def train_dqn(config: Config, env: EnvBase) -> None:
    spec = env.full_action_spec[ACTION]
    greedy = QValueModule(
        "categorical",
        action_value_key=(GROUP, "action_value"),
        action_mask_key=LEGAL,
        out_keys=[ACTION, (GROUP, "action_value"), (GROUP, "chosen_action_value")],
    )
    policy = TensorDictSequential(reads_board(9, "action_value"), greedy)
    # Exploration stays high: a random opponent reaches positions that good play never would.
    exploration = EGreedyModule(spec.clone(), eps_init=0.5, eps_end=0.5, action_key=ACTION, action_mask_key=LEGAL)

    loss = DQNLoss(policy, double_dqn=True)
    loss.set_group(GROUP)
    loss.make_value_estimator(gamma=0.9)
    learner = rlcore.Learner(loss, lr=config.lr, target_updater=SoftUpdate(loss, tau=0.05), compile=config.compile)

    buffer = parts.replay(50_000, 256)
    run = Run(config, learner, config.iterations, Tournament(config, env, policy), buffer)
    for batch in run.batches(parts.collect(env, TensorDictSequential(policy, exploration), config.frames_per_batch)):
        # One step after a move it is the opponent's turn, so a one-step target needs the reply joined on.
        moves = rlcore.join_turns(batch, GROUP)
        run.check(moves)
        buffer.extend(moves)
        metrics = learner.replay(buffer, config.updates)
        run.log(batch.numel(), metrics, **run.evaluate(every=10))


def train_ppo(config: Config, env: EnvBase) -> None:
    policy = ProbabilisticActor(
        reads_board(9, "logits"),
        in_keys={"logits": (GROUP, "logits"), "mask": LEGAL},
        out_keys=[ACTION],
        distribution_class=MaskedCategorical,
        return_log_prob=True,
    )
    # The large entropy bonus keeps the games varied, as DQN's exploration does.
    loss = ClipPPOLoss(policy, reads_board(1, "state_value"), entropy_coeff=0.1, normalize_advantage=True)
    loss.set_group(GROUP)
    loss.make_value_estimator(gamma=0.95, lmbda=0.8)
    learner = rlcore.Learner(loss, lr=config.lr, max_grad_norm=1.0, compile=config.compile)

    run = Run(config, learner, config.iterations, Tournament(config, env, policy))
    for batch in run.batches(parts.collect(env, policy, config.frames_per_batch)):
        # Nothing is joined: the waiting player's value is learnt, and the action that it did not play is ignored.
        run.check(batch)
        loss.value_estimator(batch)
        for _ in range(config.updates):
            metrics = learner.step(batch[torch.randperm(len(batch))[:128]])
        run.log(batch.numel(), metrics, **run.evaluate(every=10))


def train(config: Config) -> None:
    warnings.filterwarnings("ignore", "PettingZoo in TorchRL is tested")
    game = tictactoe_v3.env(render_mode="rgb_array" if config.command == "render" else None)
    env = PettingZooWrapper(game, use_mask=True, group_map={GROUP: PLAYERS}, seed=config.seed)
    (train_dqn if config.algorithm == "dqn" else train_ppo)(config, env)


if __name__ == "__main__":
    launch(Config, train)
