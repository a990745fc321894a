"""TorchRL has a module for each loss, such as ``torchrl.objectives.sac``. Those names work in rlcore too."""

from __future__ import annotations

import sys

_PACKAGE = "rlcore.objectives"
_FAMILIES = {
    "on_policy": ("a2c", "ppo", "reinforce"),
    "q_learning": ("dqn",),
    "actor_critic": ("crossq", "ddpg", "redq", "sac", "td3", "tqc"),
    "offline": ("cql", "iql"),
    "imitation": ("act", "bc", "decision_transformer", "diffusion_bc", "fql", "gail", "rnd", "transitive_q"),
    "world_models": ("dreamer", "dreamer_v3", "pilco", "tdmpc2", "world_model_loss"),
}


def add_module_names() -> None:
    """Give each loss's module, which must be imported, TorchRL's name as well."""
    homes = {name: f"{family}.{name}" for family, names in _FAMILIES.items() for name in names}
    for name, home in {**homes, "td3_bc": homes["td3"]}.items():
        module = sys.modules[f"{_PACKAGE}.{name}"] = sys.modules[f"{_PACKAGE}.{home}"]
        setattr(sys.modules[_PACKAGE], name, module)
