"""What the arguments mean that several losses have. A class's own docstring comes first."""

_ACCEPTED = "accepted for TorchRL's sake; it changes nothing."

SHARED_ARGUMENTS = {
    "actor_network": "the policy: a TensorDict module that writes the action.",
    "critic_network": "V(s): a TensorDict module that writes the key ``value``.",
    "qvalue_network": (
        "Q(s, a): one TensorDict module, which leads ``num_qvalue_nets - 1`` shuffled twins, or a list of them all."
    ),
    "actor": "an older name of ``actor_network``.",
    "critic": "an older name of ``critic_network``.",
    "num_qvalue_nets": "how many critics there are.",
    "loss_function": 'the distance ``d``: "l1", "l2" or "smooth_l1".',
    "loss_critic_type": 'the distance between value and target: "l1", "l2" or "smooth_l1".',
    "reduction": 'how a loss for each step becomes the output: "mean" (the default), "sum" or "none".',
    "use_prioritized_weights": 'weigh steps by the batch\'s ``priority_weight``: "auto" if it has one, or a bool.',
    "delay_actor": "keep a target of the actor.",
    "delay_value": "bootstrap from a target of the value network.",
    "delay_qvalue": "bootstrap from targets of the critics.",
    "double_dqn": "the trained network picks the next action, and the target values it (van Hasselt et al., 2015).",
    "action_space": '"categorical", "one_hot", "mult_one_hot", "binary", or a spec; by default the network\'s.',
    "encoder_trained_by": 'whose losses train a shared encoder: "actor", "critics" or "both" (the default).',
    "separate_losses": 'TorchRL\'s name for ``encoder_trained_by="actor"``.',
    "entropy_bonus": "reward the policy's entropy, as ``loss_entropy``.",
    "entropy_coeff": "the weight of the entropy, 0.01 by default.",
    "samples_mc_entropy": "how many draws estimate an entropy that has no closed form.",
    "clip_value": "keep the value this close to the stored one, which the batch then needs.",
    "advantage_norm": "a torchrl ``ValueNorm`` of the returns, whose scale divides the advantage.",
    "value_norm": "a torchrl ``ValueNorm``. Value and target are compared on its running scale.",
    "alpha_init": "the entropy's first weight, ``alpha``.",
    "min_alpha": "the lowest ``alpha``.",
    "max_alpha": "the highest ``alpha``.",
    "fixed_alpha": "do not learn ``alpha``.",
    "target_entropy": 'the entropy that ``alpha`` steers to; "auto" is minus the size of one agent\'s action.',
    "action_spec": "the spec of the action; by default the actor's.",
    "skip_done_states": "never show the networks a terminal state. A time limit still bootstraps.",
    "scalar_output_mode": (
        'with ``reduction="none"``, leave out ``alpha`` and ``entropy`` ("exclude", the default), or keep them as '
        '"non_tensor" data.'
    ),
    "reward_aggregation": (
        '"sum" or "mean" makes the team\'s reward from its agents\'. The mean is over those that act or are rewarded.'
    ),
    "joint_value_network": "an unrestricted Q: reads the one-hot ``action``, and writes the team's ``joint_value``.",
    "delay_local_value": "a target of the agents' network picks the next action. Without one it is double Q-learning.",
    "gumbel_temperature": "of the softmax whose gradient a categorical actor's hard samples have.",
    "lmbda": "the weight of longer returns, in [0, 1]. It takes the forms that ``gamma`` takes.",
    "average_rewards": "standardise the rewards in each batch.",
    "functional": _ACCEPTED,
    "deactivate_vmap": _ACCEPTED,
    "vectorized": _ACCEPTED,
}
