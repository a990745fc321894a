"""The deterministic policy gradients."""

import torch
from formulas.harness import distance, formula
from formulas.settings import BESIDES_L2, BESIDES_SMOOTH_L1, REPLAY, SEPARATE
from torchrl.data import Bounded


@formula("DDPGLoss", *REPLAY, *BESIDES_L2, *SEPARATE, {"delay_value": False})
def ddpg(m, b, loss_function="l2", delay_actor=False, delay_value=True):
    mu, Q = m.net("actor_network"), m.net("value_network")
    target = Q.target(delay_value)
    q, y = Q(b.s, b.a), b.returns(target(b.next_s, mu.target(delay_actor)(b.next_s)), target(b.s, b.a))
    return {
        "loss_actor": b.reduce(-Q.frozen(b.s, mu(b.s))),
        "loss_value": b.reduce(distance(q, y, loss_function)),
        "td_error": (q - y) ** 2,
        "pred_value": q,
        "target_value": y,
        "pred_value_max": q.max(),
        "target_value_max": y.max(),
        "priority": (q - y).abs(),
    }


TD3 = (
    *REPLAY,
    *BESIDES_SMOOTH_L1,
    *SEPARATE,
    {"num_qvalue_nets": 1, "delay_qvalue": False},
    {"num_qvalue_nets": 3, "delay_actor": False},
    {"policy_noise": 0.6},
    {"policy_noise": 0.3, "noise_clip": 0.1},
    {"bounds": (-0.25, 0.125)},
    {"bounds": None, "action_spec": Bounded(torch.tensor([-0.25, 0.0]), torch.tensor([0.125, 0.5]))},
)


@formula("TD3Loss", *TD3)
def td3(
    m,
    b,
    bounds,
    action_spec=None,
    num_qvalue_nets=2,
    policy_noise=None,
    noise_clip=None,
    loss_function="smooth_l1",
    delay_actor=True,
    delay_qvalue=True,
):
    mu, Q = m.net("actor_network"), m.net("qvalue_network", num_qvalue_nets)
    target = Q.target(delay_qvalue)
    low, high = bounds or (action_spec.low, action_spec.high)
    half = torch.as_tensor(high - low, dtype=torch.float64) / 2
    policy_noise, noise_clip = policy_noise or 0.2 * half, noise_clip or 0.5 * half
    noise = (policy_noise * torch.randn_like(b.a)).clamp(-noise_clip, noise_clip)
    next_value = target(b.next_s, (mu.target(delay_actor)(b.next_s) + noise).clamp(low, high)).amin(0)
    q, y = Q(b.s, b.a), b.returns(next_value, target(b.s, b.a).amin(0))
    actor_values = Q.frozen(b.s, mu(b.s))
    return {
        "loss_actor": b.reduce(-actor_values[0]),
        "loss_qvalue": b.reduce(distance(q, y, loss_function).sum(0)),
        "state_action_value_actor": actor_values,
        "next_state_value": next_value,
        "pred_value": q,
        "target_value": y,
        "priority": (q - y).abs().amax(0),
    }


@formula("TD3BCLoss", *TD3)
def td3_bc(m, b, alpha=2.5, **options):
    out = td3(m, b, **options)
    q = out["state_action_value_actor"][0]
    lmbd = alpha / q.abs().mean().detach()
    cloning = ((m.net("actor_network")(b.s) - b.a) ** 2).mean()
    actor = {"loss_actor": b.reduce(-lmbd * q + cloning), "state_action_value_actor": q}
    return {**out, **actor, "bc_loss": cloning, "lmbd": lmbd}
