"""DreamerV3's three losses, and their sum."""

import torch
from row import Row

from rlcore import toy

VECTORS = {"pixels": "observation", "reco_pixels": "reco_observation"}
# Enough of each batch enters the range of returns to change the loss.
FAST = {"return_normalization_rate": 0.5, "return_normalization_min_scale": 0.01}
ROLLS_OUT = {"host": "torchrl's rollout reads the flags"}


def parts(*names):
    return lambda: [getattr(made, name) for made in [toy.dreamer_v3()] for name in names]


def real(size):
    batch = toy.dreamer_batch(size)
    batch["next", "done"][:2, 1] = batch["next", "terminated"][0, 1] = True
    return batch.set("first", batch["next", "done"].roll(1, 1))


def imagined(size):
    return toy.dreamer_batch(size).update({"lambda_target": 3 * torch.randn(*size, 1)})


def actor_loss(home, actor, critic, env, continuation, continues=True, **options):
    options = {"imagination_horizon": 2, **FAST, **options}
    return home.DreamerV3ActorLoss(
        actor, critic, env, continuation_model=continuation if continues else None, **options
    )


def whole(home, world_model, actor, critic, env, continuation, **options):
    model = home.DreamerV3ModelLoss(world_model, free_bits=0.01, lambda_continue=1.0, detach_output=False)
    model.set_keys(**VECTORS)
    acting = actor_loss(home, actor, critic, env, continuation, use_reinforce=True)
    value = home.DreamerV3ValueLoss(critic, "two_hot", actor_loss=acting, slow_critic_regularization=1.0)
    return home.DreamerV3Loss(model, acting, value, **options)


ROWS = [
    Row(
        "DreamerV3ModelLoss",
        parts("world_model"),
        module="dreamer_v3",
        data=real,
        options={"free_bits": 0.03, "lambda_continue": 1.0},
        keys=VECTORS,
        variants=(
            {"kl_mode": "separate", "unimix": 0.1, "lambda_kl": 2.0, "continue_target_scale": 0.9},
            {"reco_loss": "l1", "reco_symlog": False, "reward_two_hot": False, "global_average": True, "kl_alpha": 0.3},
        ),
        inputs=(("next", "observation"), ("next", "reward"), "action"),
        steps=4,
    ),
    Row(
        "DreamerV3ActorLoss",
        parts("actor", "critic", "env", "continuation"),
        module="dreamer_v3",
        data=toy.dreamer_batch,
        options={"entropy_bonus": 0.1},
        variants=(
            {"use_reinforce": True, "return_normalization_quantiles": (0.2, 0.7)},
            {"continues": False, "entropy_bonus": 0.0},
            {"discount_loss": False, "return_normalization": False},
        ),
        inputs=("state", "belief"),
        assemble=actor_loss,
        apart=ROLLS_OUT,
    ),
    Row(
        "DreamerV3ValueLoss",
        parts("critic"),
        module="dreamer_v3",
        data=imagined,
        options={"value_loss": "two_hot", "slow_critic_regularization": 0.5},
        variants=(
            {"value_loss": "symlog_mse", "gamma": 0.5, "reduction": "none"},
            {"discount_loss": False, "slow_critic_regularization": 0.0, "reduction": "sum"},
        ),
        inputs=("belief", "lambda_target"),
    ),
    Row(
        "DreamerV3Loss",
        parts("world_model", "actor", "critic", "env", "continuation"),
        module="dreamer_v3",
        data=real,
        variants=({"replay_value_loss_weight": 0.0}, {"continuation_horizon": 3.0, "lmbda": 0.5}),
        keys={"is_init": "first"},
        inputs=("first",),  # Any other is missed by one of the three, under its own name.
        steps=4,
        assemble=whole,
        apart=ROLLS_OUT,
    ),
]
