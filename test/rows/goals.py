"""Goal-conditioned losses, which read four records of an episode in place of a transition."""

import torch
from row import Row
from tensordict import TensorDict
from tensordict.nn import NormalParamExtractor, TensorDictModule, TensorDictSequential
from torchrl import modules as rl

# Both halves exact, each one alone, and neither.
OFFSETS = torch.tensor([[0, 2, 5, 3], [0, 1, 4, 9], [0, 3, 4, 1], [0, 0, 1, 2], [0, 0, 6, 6], [0, 1, 2, 1]])


def keys(group, *names):
    return [name if group is None else (group, name) for name in names]


def goal_actor(goals=3, kind=rl.IndependentNormal, group=None):
    hidden, loc, scale, action = keys(group, "hidden", "loc", "scale", "action")
    network = rl.MLP(3 + goals, 4, num_cells=[16])
    network[-1].bias.data[0] += 1  # Some actions are then clipped.
    trunk = TensorDictSequential(
        TensorDictModule(network, keys(group, "observation", "goal"), [hidden]),
        TensorDictModule(NormalParamExtractor(), [hidden], [loc, scale]),
    )
    return rl.ProbabilisticActor(trunk, [loc, scale], [action], distribution_class=kind)


def goal_critic(goals=3, group=None):
    reads = keys(group, "observation", "goal", "action")
    return TensorDictModule(rl.MLP(5 + goals, 1, num_cells=[16]), reads, keys(group, "state_action_value"))


def triplets(size, group=None):
    """Return records of a size that ends in 4. "position" is another form of the goal."""
    shape = size if group is None else (*size, 2)
    own = TensorDict(
        observation=torch.randn(*shape, 3),
        position=torch.randn(*shape, 2),
        action=torch.rand(*shape, 2) * 2 - 1,
        batch_size=shape,
    )
    batch = own if group is None else TensorDict({group: own}, size)
    return batch.set("step_offset", OFFSETS[torch.arange(batch.numel() // 4) % len(OFFSETS)].view(size))


def with_oracle(home, actor, critic, oracle, **options):
    return home.TransitiveQLoss(actor, critic, oracle_qvalue_network=oracle, **options)


COMMON = {
    "name": "TransitiveQLoss",
    "module": "transitive_q",
    "data": triplets,
    "steps": 4,
    "fixed_steps": True,
    "variants": (
        {"discount": 0.8, "expectile": 0.9, "distance_weight": 0.7, "num_qvalue_nets": 3},
        {"alpha": 0.3, "actor_action": "rsample"},
    ),
}
ROWS = [
    Row(networks=lambda: (goal_actor(), goal_critic()), inputs=("observation", "action", "step_offset"), **COMMON),
    Row(
        networks=lambda: (goal_actor(2), goal_critic(), goal_critic(2)),
        keys={"policy_goal": "position"},
        inputs=("position",),
        assemble=with_oracle,
        **COMMON,
    ),
]
