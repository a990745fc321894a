"""The one-step world model, PILCO's cost and TD-MPC2."""

import torch
from peers import require
from row import Row
from tensordict import TensorDict
from tensordict.nn import TensorDictModule, TensorDictSequential
from torchrl.modules import MLP

from rlcore import toy

ALL_TERMS = ["reward", "done", "reconstruction", "latent"]


def layer(inputs, outputs, reads, writes, **options):
    return TensorDictModule(MLP(inputs, outputs, num_cells=[8], **options), reads, [writes])


def one_step_model(group=(), **options):
    """It predicts all that ``WorldModelLoss`` can fit, for ``toy.batch``."""
    observation, action, latent, predicted = (
        (*group, name) for name in ("observation", "action", "latent", "predicted_latent")
    )
    return TensorDictSequential(
        layer(3, 4, [observation], latent, **options),
        layer(3, 4, [("next", *observation)], (*group, "target_latent")),
        layer(6, 4, [latent, action], predicted),
        layer(4, 1, [predicted], ("next", *group, "reward")),
        layer(4, 1, [predicted], ("next", *group, "done")),
        layer(4, 3, [latent], (*group, "reconstructed_observation")),
    )


def beliefs(size=(6,), dims=3):
    root = torch.randn(*size, dims, dims) / 2
    return TensorDict({"observation": {"mean": torch.randn(*size, dims), "var": root @ root.mT}}, size)


def tdmpc2_networks(observations=3, actions=2, width=8, dropout=0.0, spread=0.7, group=(), bins=11):
    """What torchrl's configurations build. Their last layers start at zero, and ``spread`` moves every weight."""
    require("torchrl 0.15", "TD-MPC2")
    from hydra.utils import instantiate
    from torchrl.trainers.algorithms import configs

    sizes = {"action_dim": actions, "latent_dim": 8, "mlp_dim": width}
    keys = {"observation_key": [*group, "observation"], "action_key": [*group, "action"]} if group else {}
    networks = (
        instantiate(
            configs.TdMpc2WorldModelConfig(
                observation_dim=observations, encoder_dim=width, simnorm_dim=4, num_bins=bins, **sizes, **keys
            )
        ),
        instantiate(configs.TdMpc2PolicyPriorConfig(log_std_min=-3.0, log_std_max=0.0, **sizes)),
        instantiate(configs.TdMpc2QEnsembleConfig(num_q=3, num_bins=bins, vmin=-4, vmax=4, dropout=dropout, **sizes)),
    )
    with torch.no_grad():
        for parameter in [p for network in networks for p in network.parameters()]:
            parameter.add_(spread * torch.randn(parameter.shape))
        if spread:  # Large values that depend much on the state, so that their scale moves.
            for weight in (networks[0].encoder.module[0].weight, networks[2].q_params["0", "weight"]):
                weight.mul_(5)
            networks[0].encoder.module[-2].weight.fill_(3)
            last = networks[2].q_params[str(8 if dropout else 6)]
            last["weight"].mul_(0.3).add_(torch.linspace(-1, 1, bins)[:, None] * torch.randn(width))
            last["bias"].add_(torch.linspace(0, 3, bins))
        for target in networks[2].target_q_params.values(True, True):
            target.add_(spread * torch.randn(target.shape))
    return networks


def sequences(size=(8, 3), group=None):
    """Steps in order, of which the last of every other sequence terminates."""
    batch = toy.batch(group, size=size)
    for flag in ("done", "terminated"):
        batch["next", flag].view(-1, size[-1])[::2, -1] = True
    return batch


def with_one_end(size):
    """One episode ends. Several of one length would look like a time limit."""
    batch = toy.batch(size=size)
    for flag in ("done", "terminated"):
        batch["next", flag][0, -1] = True
    return batch


TDMPC2 = {
    "name": "TdMpc2Loss",
    "module": "tdmpc2",
    "networks": tdmpc2_networks,
    "data": with_one_end,
    "inputs": ("observation", "action", ("next", "observation"), ("next", "reward")),
    "steps": 3,
    "fixed_steps": True,
}
ROWS = [
    Row(
        "WorldModelLoss",
        lambda: (one_step_model(),),
        module="world_model_loss",
        data=with_one_end,
        options={"losses": ALL_TERMS},
        variants=(
            {"losses": ["reward"], "reward_loss": "l1", "reward_weight": 2.0},
            {"done_loss": "smooth_l1", "reconstruction_loss": "l1", "latent_loss": "l1", "latent_weight": 0.3},
        ),
        inputs=("observation", "action", ("next", "observation"), ("next", "reward")),
    ),
    Row(
        "ExponentialQuadraticCost",
        lambda: (torch.ones(3), torch.tensor([[1.0, 0.3, 0.0], [0.3, 0.5, 0.0], [0.0, 0.0, 0.0]])),
        module="pilco",
        data=beliefs,
        variants=({"reduction": "none"}, {"reduction": "sum"}),
        inputs=(("observation", "mean"), ("observation", "var")),
        apart=dict.fromkeys(("parameters", "compiled", "ranks"), "it has no parameters"),
    ),
    Row(
        variants=({"discount": 0.5, "rho": 0.9, "consistency_coef": 2.0, "reward_coef": 0.7, "value_coef": 1.3},),
        **TDMPC2,
    ),
    Row(options={"with_actor": True, "scale_tau": 0.5}, apart={"peer": "TorchRL's call has no actor"}, **TDMPC2),
]
