"""Finds a task by its name, in VMAS, PettingZoo or Gymnasium, and builds copies of it with their agents in groups."""

from __future__ import annotations

import contextlib
import importlib
import io
import os
import pkgutil
import re
import signal
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import gymnasium
import torch
from gymnasium import Space
from gymnasium.spaces import Box, Discrete
from harness.options import UsageError, choose_from, option
from pettingzoo import ParallelEnv
from PIL import Image
from players import TupleGame, ZooGame
from roster import Moves, Roster
from simulators import InProcesses, InTurn, InVmas, MakeGame, Rules, Simulators
from torch.utils._pytree import tree_leaves
from torchrl.envs import EnvBase, VmasEnv

with contextlib.redirect_stderr(io.StringIO()):  # VMAS imports the retired Gym, which prints a notice.
    import vmas
    from vmas.scenarios import load
    from vmas.simulator.environment import Environment
    from vmas.simulator.scenario import BaseScenario

SCENARIOS = vmas.scenarios + vmas.mpe_scenarios + vmas.debug_scenarios
DEFAULT_AGENTS, MOST_AGENTS = 3, 250  # VMAS loops in Python over all pairs of agents.
TAKEN = ("next", "state", "collector", "done", "terminated", "truncated", "step_count")
# For the ids of the standard benchmarks: the module that registers them, and the papers' time limit.
FAMILIES = {"Foraging": ("lbforaging", 50), "rware": ("rware", 500), "smaclite": ("smaclite", 150), "mpe2": ("", 25)}
SMACLITE = "git+https://github.com/uoe-agents/smaclite.git"
USUAL_STEPS = 100


@dataclass
class Options:
    """``scenario_name`` is one of VMAS's, the id of a Gymnasium task with tuple spaces, or an import path."""

    scenario_name: str = option()
    scenario: dict[str, Any] = field(default_factory=dict)  # Its own arguments.
    max_steps: int | None = option(low=1)  # None is the task's own limit, or the papers'.
    team_reward: str | None = option(None, choices=("own", "sum", "mean", None))  # None sums in Gymnasium's tasks.
    global_state: bool = option(
        True, earlier=False
    )  # A lone group's critics and mixers read the task's, if it has one.
    bootstrap_at_limit: bool = False  # For a task that reports its time limit as a termination.
    processes: int = option(1, 1, 1024)
    build_seconds: float = option(10.0, 1, 10**6)


@dataclass
class Wishes:
    """What a script asks of its task. ``continuous`` may be left open, and the task may not have that kind."""

    device: str
    continuous: bool | None
    one_team: bool
    separate_heads: bool
    renders: bool


@dataclass
class Found:
    """How to make copies of a task, from their number and a seed. VMAS also has its own form, for any device."""

    max_steps: int
    simulators: Callable[[int, int], Simulators]
    on_device: Callable[[int, int], EnvBase] | None = None


def grouped(spaces: Mapping[str, tuple[Space, Space]]) -> dict[str, list[str]]:
    """Group the agents that have the same spaces, and the same name but for its number. A lone group is "agents"."""
    groups: dict[str, list[str]] = {}
    for agent, own in spaces.items():
        name = re.sub(r"\W", "_", re.sub(r"[_ -]?\d+$", "", str(agent))) or "agents"
        if name in TAKEN or hasattr(torch.nn.ModuleDict(), name) or re.match(r"\d|loss|_", name):
            name = f"group_{name}"  # The name becomes a key of the batch, and names a module and its loss terms.
        while name in groups and spaces[groups[name][0]] != own:
            name += "_"
        groups.setdefault(name, []).append(agent)
    return groups if len(groups) > 1 else {"agents": list(spaces)}


@contextlib.contextmanager
def _building(task: str, seconds: float) -> Iterator[None]:
    """Name the task's arguments if they fail. With more agents than fit, VMAS looks for free places for ever."""

    def give_up(*_: object) -> None:
        raise UsageError(f"{task} took over {seconds:g} s to start. Make it smaller, or raise env.build_seconds.")

    if has_timer := hasattr(signal, "setitimer"):
        signal.signal(signal.SIGPROF, give_up)
        signal.setitimer(signal.ITIMER_PROF, seconds)
    try:
        yield
    except UsageError:
        raise
    except Exception as error:
        raise UsageError(f"{task} cannot be built: {error!r}") from None
    finally:
        if has_timer:
            signal.setitimer(signal.ITIMER_PROF, 0)


def _family(name: str) -> tuple[str, int]:
    return FAMILIES.get(re.split(r"[-/.]", name.rpartition(":")[2])[0], ("", USUAL_STEPS))


def _registered(name: str) -> Callable[..., gymnasium.Env]:
    """Return what makes the task with this Gymnasium id, which may begin with its module, as in module:Name-v0."""
    module, _, task = name.rpartition(":")
    module = module or _family(name)[0]
    sys.path.append(os.getcwd())
    try:
        if module:
            importlib.import_module(module)
        gymnasium.spec(task)
    except ImportError as error:
        fix = f" Run: pip install {SMACLITE if module == 'smaclite' else module}" if module == _family(name)[0] else ""
        raise UsageError(f"env.scenario_name is {name}, whose module cannot be imported: {error}.{fix}") from None
    except gymnasium.error.Error as error:
        raise UsageError(f"env.scenario_name is {name}: {error}") from None
    # With the module in its id, another process can make it too. The checker knows only one agent's reward.
    return partial(gymnasium.make, f"{module}:{task}" if module else task, disable_env_checker=True)


def _imported(name: str) -> Callable[..., object]:
    if not re.search("[.:]", name) and not os.path.isfile(f"{name}.py"):
        raise UsageError(f"env.scenario_name is {name}. {choose_from(name, [*SCENARIOS, 'or an import path'])}")
    sys.path.append(os.getcwd())
    try:
        found = pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise UsageError(f"env.scenario_name is {name}, which cannot be imported: {error}") from None
    maker = getattr(found, "parallel_env", getattr(found, "Scenario", found))
    if not callable(maker):
        raise UsageError(f"{name} has neither PettingZoo's parallel_env nor a VMAS Scenario. Name one as module:name.")
    return maker


def _flattening(scenario: BaseScenario) -> BaseScenario:
    """Make each observation one vector, also where the scenario gives a dict."""
    own = scenario.observation
    scenario.observation = lambda agent: torch.cat([x.reshape(len(x), -1) for x in tree_leaves(own(agent))], -1).float()
    return scenario


def _rules(options: Options, team_reward: str, own_limit: int | None = None) -> Rules:
    steps = options.max_steps or own_limit or _family(options.scenario_name)[1]
    return Rules(steps, options.team_reward or team_reward, options.bootstrap_at_limit)


def _vmas(kind: type[BaseScenario], options: Options, wishes: Wishes) -> Found:
    arguments = options.scenario
    if options.processes > 1:
        raise UsageError(f"env.processes is {options.processes}, and VMAS steps its copies as one batch. Valid: 1.")
    if "max_steps" in arguments:  # VMAS would report the time limit as a termination.
        raise UsageError("env.scenario.max_steps is no argument of a scenario. Set env.max_steps.")
    for name in ("device", "dict_spaces", "multidiscrete_actions", "terminated_truncated", "grad_enabled", "wrapper"):
        if name in arguments:
            raise UsageError(f"env.scenario.{name} is a setting of VMAS, which the script chooses. Leave it out.")
    agents = arguments.get("n_agents", 1)
    if not isinstance(agents, int) or not 1 <= agents <= MOST_AGENTS:
        raise UsageError(f"env.scenario.n_agents is {agents}. Valid: 1 to {MOST_AGENTS}.")
    defaults = {"n_agents": DEFAULT_AGENTS} if options.scenario_name in SCENARIOS else {}
    settings = {"continuous_actions": wishes.continuous is not False, **defaults, **arguments}
    with warnings.catch_warnings(record=True, action="always") as caught:
        one = vmas.make_env(_flattening(kind()), 1, seed=0, **settings)
    one.step(one.get_random_actions())
    unused = [name for name in arguments if any(f"'{name}':" in str(w.message) for w in caught)]
    if wrong := [name for name in unused if name != "n_agents"]:
        raise UsageError(f"env.scenario.{wrong[0]} is no argument of this scenario. Its make_world has the valid ones.")
    if unused and agents != one.n_agents:
        print(f"This scenario takes no env.scenario.n_agents, and has {one.n_agents} agents.")
    warnings.filterwarnings("ignore", "Scenario kwargs")
    spaces = zip(one.agents, one.observation_space, one.action_space, strict=True)
    spaces = {agent.name: (seen, moves) for agent, seen, moves in spaces}
    groups = {"agents": list(spaces)} if wishes.one_team else grouped(spaces)
    roster = Roster(
        {name: [list(spaces).index(agent) for agent in members] for name, members in groups.items()},
        [seen.shape[0] for seen in one.observation_space],
        [Moves(Discrete(x.n) if hasattr(x, "n") else Box(x.low, x.high), False) for x in one.action_space],  # Gym's.
    )

    def own_form(count: int, seed: int) -> Environment:
        return vmas.make_env(_flattening(kind()), count, seed=seed, **settings)

    def on_device(count: int, seed: int) -> EnvBase:
        scenario = _flattening(kind())
        return VmasEnv(scenario, num_envs=count, seed=seed, group_map=groups, device=wishes.device, **settings)

    rules = _rules(options, "own")
    is_plain = rules.team_reward == "own" and not (wishes.one_team or rules.bootstraps_at_limit)
    return Found(rules.max_steps, partial(InVmas, own_form, roster, rules), on_device if is_plain else None)


def _in_copies(make: MakeGame, roster: Roster, rules: Rules, options: Options, wishes: Wishes) -> Found:
    if not options.global_state or len(roster.groups) > 1:
        roster.state = 0
    tried = InTurn(make, roster, rules, 1, 0)
    tried.reset()
    if wishes.renders:  # Find out before training, not after it.
        try:
            Image.fromarray(tried.render())
        except (TypeError, AttributeError, NotImplementedError) as error:
            raise UsageError(f'The game gives no picture with render_mode="rgb_array": {error!r}') from None
    if options.processes == 1:
        return Found(rules.max_steps, partial(InTurn, make, roster, rules))
    return Found(rules.max_steps, partial(InProcesses, make, roster, rules, processes=options.processes))


def _pettingzoo(make: partial[ParallelEnv], game: ParallelEnv, options: Options, wishes: Wishes) -> Found:
    is_continuous = isinstance(game.action_space(game.possible_agents[0]), Box)
    if wishes.continuous not in (None, is_continuous) and "continuous_actions" not in make.keywords:
        with contextlib.suppress(TypeError):  # Not every game has both kinds.
            game, make = make(continuous_actions=wishes.continuous), partial(make, continuous_actions=wishes.continuous)
    if wishes.renders:
        try:
            game, make = make(render_mode="rgb_array"), partial(make, render_mode="rgb_array")
        except TypeError as error:
            raise UsageError(f'The game gives no picture with render_mode="rgb_array": {error!r}') from None
    spaces = {one: (game.observation_space(one), game.action_space(one)) for one in game.possible_agents}
    groups = {"agents": list(spaces)} if wishes.one_team else grouped(spaces)
    roster = ZooGame.describe(game, groups, wishes.separate_heads)
    return _in_copies(lambda *rest: ZooGame(make(), *rest), roster, _rules(options, "own"), options, wishes)


def _gymnasium(make: partial[gymnasium.Env], game: gymnasium.Env, options: Options, wishes: Wishes) -> Found:
    rules = _rules(options, "sum", game.spec and game.spec.max_episode_steps)
    roster = TupleGame.describe(game, wishes.separate_heads)
    return _in_copies(lambda *rest: TupleGame(make(), *rest), roster, rules, options, wishes)


def find(options: Options, wishes: Wishes) -> Found:
    """Try one copy of the task, and return how to make more."""
    name, arguments = options.scenario_name, options.scenario
    look_up = _registered if "-" in name else _imported
    maker = load(f"{name}.py").Scenario if name in SCENARIOS else look_up(name)
    is_vmas = isinstance(maker, type) and issubclass(maker, BaseScenario)
    if is_vmas and wishes.renders and sys.platform == "linux" and not os.environ.get("DISPLAY"):
        raise UsageError(
            "VMAS needs a display to render. Without one, install Xvfb (on Debian: apt-get install xvfb xauth "
            "libglu1-mesa libgl1-mesa-dri) and start the command with: xvfb-run -a"
        )
    task = " ".join([name, *[f"env.scenario.{key}={value}" for key, value in arguments.items()]])
    with _building(task, options.build_seconds):
        if is_vmas:
            return _vmas(maker, options, wishes)
        make = partial(maker, **arguments)
        if isinstance(game := make(), ParallelEnv):
            return _pettingzoo(make, game, options, wishes)
        if isinstance(game, gymnasium.Env):
            return _gymnasium(make, game, options, wishes)
        raise UsageError(
            f"env.scenario_name gives a {type(game).__name__}. Valid: PettingZoo's ParallelEnv, or Gymnasium's Env."
        )
