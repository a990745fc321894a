"""The losses that learn from demonstrations, and RND."""

import torch
import torchrl.modules as rl
from peers import require
from row import Row
from tensordict.nn import TensorDictModule
from torch import nn
from torchrl.data import Bounded

from rlcore import toy

SUMS = ({"reduction": "sum"}, {"reduction": "none"})
CHUNK = ("vla_action", "chunk")


def discriminator(group=(), inputs=5, reads=("observation", "action")):
    network = rl.MLP(inputs, 1, num_cells=[16]).append(nn.Sigmoid())
    return TensorDictModule(network, [(*group, name) for name in reads], [(*group, "d_logits")])


def both_sides(size, group=None):
    batch = toy.batch(group, size=size).exclude("next")
    own = batch if group is None else batch[group]
    own["collector_observation"] = torch.randn_like(own["observation"])
    own["collector_action"] = torch.rand_like(own["action"])
    return batch


class ChunkModel(nn.Module):
    """A variational autoencoder of chunks of five actions."""

    def __init__(self):
        super().__init__()
        self.encoder, self.decoder = rl.MLP(13, 8, num_cells=[16]), rl.MLP(7, 10, num_cells=[32])

    def forward(self, observation, chunk):
        mu, log_var = self.encoder(observation, chunk.flatten(-2)).chunk(2, -1)
        latent = mu + (log_var / 2).exp() * torch.randn_like(mu)
        return self.decoder(observation, latent).unflatten(-1, (5, 2)), mu, log_var


def chunk_actor(group=()):
    keys = [(*group, name) for name in ("observation", "action_chunk", "action_pred", "mu", "log_var")]
    return TensorDictModule(ChunkModel(), keys[:2], keys[2:])


def chunks(size):
    return toy.batch(size=size).select("observation").set(CHUNK, torch.randn(*size, 5, 2))


def diffusion_actor(**options):
    require("torchrl 0.15", "DiffusionActor")
    score = options.pop("score_network", None) or rl.MLP(6, 2, num_cells=[16])
    return rl.DiffusionActor(action_dim=2, score_network=score, **{"num_steps": 10, **options})


def bounded_actor():
    trunk = toy.gaussian_actor()[0]
    return rl.ProbabilisticActor(trunk, ["loc", "scale"], distribution_class=rl.TanhNormal, spec=Bounded(-1, 1, (2,)))


def steps(size):
    return toy.batch(size=size)


ROWS = [
    Row(
        "GAILLoss",
        lambda: [discriminator()],
        module="gail",
        data=both_sides,
        options={"use_grad_penalty": True},
        variants=(*SUMS, {"use_grad_penalty": False}, {"gp_lambda": 0.5}),
        inputs=("observation", "action", "collector_observation", "collector_action"),
    ),
    Row(
        "DTLoss",
        lambda: [toy.deterministic_actor()],
        module="decision_transformer",
        data=steps,
        variants=(*SUMS, {"loss_function": "l1", "device": "cpu"}),
        inputs=("observation", "action"),
    ),
    Row(
        "OnlineDTLoss",
        lambda: [bounded_actor()],
        module="decision_transformer",
        data=steps,
        variants=(
            *SUMS,
            {"alpha_init": 0.3, "fixed_alpha": True, "samples_mc_entropy": 3},
            {"alpha_init": 3.0, "min_alpha": 0.5, "max_alpha": 2.0, "target_entropy": 0.5},
        ),
        inputs=("observation", "action"),
    ),
    Row(
        "ACTLoss",
        lambda: [chunk_actor()],
        module="act",
        data=chunks,
        variants=(*SUMS, {"kl_weight": 0.5}),
        inputs=("observation", CHUNK),
    ),
    Row(
        "DiffusionBCLoss",
        lambda: [diffusion_actor()],
        module="diffusion_bc",
        data=steps,
        variants=SUMS,
        inputs=("observation", "action"),
    ),
    Row(
        "RNDLoss",
        lambda: [rl.MLP(3, 4, num_cells=[16]) for _ in range(2)],
        module="rnd",
        data=steps,
        options={"update_fraction": 0.8},
        variants=(*SUMS, {"update_fraction": 1.0}),
        inputs=(("next", "observation"),),
    ),
]
