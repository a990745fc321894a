"""Builds a batch of copies of any VMAS scenario or PettingZoo parallel environment, with its agents in groups."""

from __future__ import annotations

import contextlib
import io
import os
import pkgutil
import re
import signal
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping
from functools import partial

import torch
from gymnasium import Space
from gymnasium.spaces import Box
from harness.options import UsageError, choose_from
from parallel_games import ParallelGames
from pettingzoo import ParallelEnv
from PIL import Image
from torch.utils._pytree import tree_leaves
from torchrl.envs import EnvBase, VmasEnv

with contextlib.redirect_stderr(io.StringIO()):  # VMAS imports the retired Gym, which prints a notice.
    import vmas
    from vmas.scenarios import load
    from vmas.simulator.scenario import BaseScenario

SCENARIOS = vmas.scenarios + vmas.mpe_scenarios + vmas.debug_scenarios
DEFAULT_AGENTS, MOST_AGENTS = 3, 250  # VMAS loops in Python over all pairs of agents.
TAKEN = ("next", "collector", "done", "terminated", "truncated", "step_count")
MakeEnv = Callable[[int, int], EnvBase]  # From the number of copies and a seed.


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


def _vmas(
    kind: type[BaseScenario], defaults: dict[str, int], arguments: dict[str, object], device: str, continuous: bool
) -> MakeEnv:
    if "max_steps" in arguments:  # VMAS would report the time limit as a termination.
        raise UsageError("env.scenario.max_steps is no argument of a scenario. Set env.max_steps.")
    for name in ("device", "dict_spaces", "multidiscrete_actions", "terminated_truncated", "grad_enabled", "wrapper"):
        if name in arguments:
            raise UsageError(f"env.scenario.{name} is a setting of VMAS, which the script chooses. Leave it out.")
    agents = arguments.get("n_agents", 1)
    if not isinstance(agents, int) or not 1 <= agents <= MOST_AGENTS:
        raise UsageError(f"env.scenario.n_agents is {agents}. Valid: 1 to {MOST_AGENTS}.")
    settings = {"device": device, "continuous_actions": continuous, **defaults, **arguments}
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
    groups = grouped({agent.name: (seen, moves) for agent, seen, moves in spaces})
    return lambda count, seed: VmasEnv(_flattening(kind()), num_envs=count, seed=seed, group_map=groups, **settings)


def _pettingzoo(make: partial[ParallelEnv], device: str, continuous: bool | None, renders: bool) -> MakeEnv:
    game = make()
    if not isinstance(game, ParallelEnv):
        raise UsageError(f"env.scenario_name gives a {type(game).__name__}. Valid: PettingZoo's ParallelEnv.")
    is_continuous = isinstance(game.action_space(game.possible_agents[0]), Box)
    if continuous not in (None, is_continuous) and "continuous_actions" not in make.keywords:
        with contextlib.suppress(TypeError):  # Not every game has both kinds.
            game, make = make(continuous_actions=continuous), partial(make, continuous_actions=continuous)
    groups = grouped({one: (game.observation_space(one), game.action_space(one)) for one in game.possible_agents})
    ParallelGames([game], groups, 0, device).reset()
    shown = {"render_mode": "rgb_array"} if renders else {}
    if renders:  # Find out before training, not after it.
        try:
            (game := make(**shown)).reset()
            Image.fromarray(game.render())
        except (TypeError, AttributeError, NotImplementedError) as error:
            raise UsageError(f'The game gives no picture with render_mode="rgb_array": {error!r}') from None
    return lambda count, seed: ParallelGames([make(**shown), *[make() for _ in range(count - 1)]], groups, seed, device)


def find(
    name: str, arguments: dict[str, object], *, device: str, continuous: bool | None, renders: bool, seconds: float
) -> MakeEnv:
    """Try one copy of the task, and return how to make more. ``continuous`` is a wish, and None leaves it open."""
    maker = load(f"{name}.py").Scenario if name in SCENARIOS else _imported(name)
    is_vmas = isinstance(maker, type) and issubclass(maker, BaseScenario)
    if is_vmas and renders and sys.platform == "linux" and not os.environ.get("DISPLAY"):
        raise UsageError(
            "VMAS needs a display to render. Without one, install Xvfb (on Debian: apt-get install xvfb xauth "
            "libglu1-mesa libgl1-mesa-dri) and start the command with: xvfb-run -a"
        )
    with _building(" ".join([name, *[f"env.scenario.{key}={value}" for key, value in arguments.items()]]), seconds):
        if is_vmas:
            return _vmas(
                maker,
                {"n_agents": DEFAULT_AGENTS} if name in SCENARIOS else {},
                arguments,
                device,
                continuous is not False,
            )
        return _pettingzoo(partial(maker, **arguments), device, continuous, renders)
