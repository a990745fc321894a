"""The faults that ``loss.check`` looks for. Unlike a loss, these read values and may stall a device."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from rlcore.batch.entries import Read
from rlcore.batch.episodes import PADDING_MASK
from rlcore.batch.errors import show
from rlcore.batch.keys import Key, join, parts
from rlcore.batch.transitions import Transitions
from rlcore.check.findings import Finding
from rlcore.core.protocol import Loss, as_module
from rlcore.functional.shapes import action_index, all_to, any_to, shift_back
from rlcore.internals import listed_legal_actions
from rlcore.networks import calling
from rlcore.networks.calling import find_sampler, state_keys
from rlcore.networks.network import Network
from rlcore.networks.policies.distributions import Discrete, Gaussian, Head
from rlcore.networks.policies.specs import action_bounds, fit_bound


def _live(step: Transitions, like: Tensor) -> Tensor:
    return step.flowing.live(torch.empty(step.batch_size, device=like.device))


def _observations(loss: Loss, step: Transitions) -> tuple[Key, Tensor, Tensor]:
    """Return the first observation's key, and all observations as a row for each step, now and next."""
    modules = loss.network_modules()
    skipped = [key for module in modules for key in state_keys(module)] + loss.batch_reader.named("action")
    keys = [key for key in calling.reads(modules[0]) if key not in skipped and parts(key)[-1] != "is_init"]
    pairs = [(step.now[key], step.next[key]) for key in keys if step.entries.dense(key) is not None]
    now, ahead = (
        torch.cat([x.reshape(*step.batch_size, -1).float() for x in side], -1) for side in zip(*pairs, strict=True)
    )
    return keys[0], now, ahead


def all_masked(loss: Loss, step: Transitions, reads: list[Read]) -> Iterator[Finding]:
    if step.mask is not None and not step.mask.any():
        yield Finding(
            "all_masked",
            None,
            "Every step is masked, so the loss is zero.",
            "A mask is true on real steps: invert it.",
        )


def non_finite(loss: Loss, step: Transitions, reads: list[Read]) -> Iterator[Finding]:
    reward_keys = (
        [join("next", key) for key in step.flow_keys.candidates("reward")] if "reward" in step.flow_keys else []
    )
    for key in dict.fromkeys([*[key for _, key, _, _ in reads if key is not None], *loss.key_lists.in_keys]):
        is_state = parts(key)[0] == "next" and key not in reward_keys and "done" in step.flow_keys
        value = step.input(join(parts(key)[1:]), True) if is_state else step.input(key)
        if parts(key)[0] == "next" and not is_state and isinstance(value, Tensor):
            value = step.inputs.cleaned(join(parts(key)[1:]), value, False)
        if isinstance(value, Tensor) and value.is_floating_point():
            masks_actions = "logits" in parts(key)[-1] or "mask" in parts(key)[-1]
            bad = ~value.isfinite() & ~(value.isneginf() & masks_actions)
            if bad.any():
                problem = (
                    f"{show(key)} has {int(bad.sum())} NaN or infinite value(s) on live steps, first at "
                    f"{bad.nonzero()[0].tolist()}."
                )
                yield Finding("non_finite", key, problem, "Fix their source, or mask those steps.")


def _action_values(critic: Network, step: Transitions) -> Tensor:
    """Return a number for each action, also from a network that lists atoms or quantiles."""
    if critic.output == "quantiles" and step.key("action_value") in calling.writes(critic.module):
        values: Tensor = critic.written(critic.run(step.now), "action_value")
        return values
    values = critic(step.now)
    return values.amax(-2) if critic.output == "quantiles" or hasattr(critic.module, "support") else values


def illegal_actions(loss: Loss, step: Transitions, reads: list[Read]) -> Iterator[Finding]:
    actor, critics = loss.network_set.actor, loss.network_set.with_role("critic")
    heads: Mapping[Key, Head | None] = {}
    if actor is not None and find_sampler(actor.module) is not None and "action" in step.keys:
        heads = {key: head.closed_form() for key, head in actor.policy(step.now).heads.items()}
    elif actor is not None:
        heads = {
            key: None
            for key in calling.writes(actor.module)
            if step.lookup(key) is not None and parts(key)[-1] == "action"
        }
    elif "action_value" in step.keys and critics and not critics[0].ensemble:
        values = _action_values(critics[0], step)
        if getattr(loss, "action_space", "categorical") in ("categorical", "one_hot"):
            heads = {
                step.key("action"): Discrete(
                    torch.where(values > torch.finfo(values.dtype).min / 2, 0.0, -torch.inf), True
                )
            }
    for key, head in heads.items():
        action, why = step.now[key], "outside their spec"
        own = getattr(head, "distribution", None)
        if isinstance(head, Discrete):
            index = action_index(action, head.log_probs.shape, head.one_hot)
            inside = index.clamp(0, head.log_probs.shape[-1] - 1)
            bad, why = (
                (index != inside) | (head.log_probs.gather(-1, inside) < -1e7),
                "outside their spec or action mask",
            )
        elif isinstance(own, torch.distributions.Categorical) and listed_legal_actions(own) is None:
            # A subclass that scores in its own way says only by its support what is legal.
            bad = ~own.support.check(action)
        else:
            bounds = _bounds(loss, key, head)
            if bounds is None:
                continue
            low, high = (fit_bound(torch.as_tensor(x, device=action.device), action, step.ndim) for x in bounds)
            slack = 1e-5 * (high - low)
            bad = (action < low - slack) | (action > high + slack)
        count = int(step.keep(bad, False).sum())
        if count:
            fix = "Store the action that the policy chose, before any rescaling, with the mask of the same step."
            yield Finding("illegal_action", key, f"{count} value(s) of {show(key)} are {why}.", fix)


def _bounds(loss: Loss, key: Key, head: Head | None) -> tuple[Tensor | float, Tensor | float] | None:
    low, high = (getattr(loss, name, None) for name in ("min_action", "max_action"))
    if low is not None and high is not None:
        return low, high
    if isinstance(head, Gaussian) and head.bounds is not None:
        return head.bounds
    spec, actor = getattr(loss, "action_spec", None), loss.network_set.actor
    return action_bounds(getattr(actor and actor.module, "spec", None) if spec is None else spec, [key])


def log_prob_mismatch(loss: Loss, step: Transitions, reads: list[Read]) -> Iterator[Finding]:
    keys = [key for role, key, _, _ in reads if role == "sample_log_prob"]
    corrects_for_it = loss.learns == "action" or getattr(loss.value_estimator, "learns", None) is not None
    actor, critics = loss.network_set.actor, loss.network_set.with_role("critic")
    if not keys or actor is None or corrects_for_it or any(illegal_actions(loss, step, reads)):
        return
    policy = actor.policy(step.now, like=critics[0].value(step.now) if critics else None)
    gap = (policy.log_prob() - policy.behaviour_log_prob()).abs()
    # A few saturated actions cannot be scored exactly, so only a broad mismatch counts.
    if step.mean((gap > 0.01).float()) > 0.1:
        yield Finding(
            "log_prob_mismatch",
            keys[0],
            f"{show(keys[0])} differs from the policy's log-probability, by {float(step.mean(gap)):.3g} on average.",
            "On a fresh batch they are equal. Check that the collector has the current weights, that the action is "
            "stored as sampled, and that dropout and observation statistics are the same in both.",
        )


def time_limit_as_termination(loss: Loss, step: Transitions, reads: list[Read]) -> Iterator[Finding]:
    if "done" not in step.flow_keys or step.flow_keys.is_off("terminated"):
        return
    dim = step.time_dim
    live = _live(step, step.terminated)
    ended, terminated = (
        all_to(step.states.keep(flag, True), step.ndim) & live for flag in (step.done, step.terminated)
    )
    counts = step.lookup(("next", "step_count"))
    if counts is not None:
        age = counts.reshape(*step.batch_size, -1)[..., 0]
    else:
        ended, terminated, live = (x.movedim(dim, -1) for x in (ended, terminated, live))
        time = torch.arange(1, ended.shape[-1] + 1, device=ended.device)
        start = torch.nn.functional.pad((time * ended).cummax(-1).values[..., :-1], (1, 0))
        age = time - start
        if (terminated & (start > 0)).sum() >= 3:  # A row's first episode may have begun before the batch.
            terminated = terminated & (start > 0)
    limit, ages = age[live].max(), age[terminated]
    at_limit = int((ages == limit).sum())
    if (
        limit > 1
        and at_limit >= 2
        and at_limit >= 0.8 * len(ages)
        and not (ended & ~terminated & (age == limit) & (counts is not None)).any()
    ):
        yield Finding(
            "time_limit_as_termination",
            join("next", step.flow_keys.candidates("terminated")[-1]),
            f'{at_limit} of {len(ages)} episodes are "terminated" after exactly {int(limit)} steps, which '
            "looks like a time limit.",
            'To bootstrap there, set "truncated" and clear "terminated" at that step, or lift the task\'s own limit '
            "(max_steps in VMAS) and add StepCounter(n). If the limit is a rule of the game, the flags are right.",
        )


def reset_observation(loss: Loss, step: Transitions, reads: list[Read]) -> Iterator[Finding]:
    if "done" not in step.flow_keys or getattr(loss.value_estimator, "auto_reset_env", False):
        return
    key, now, ahead = _observations(loss, step)
    dim, live = step.time_dim, _live(step, now)
    ends = step.timeline.ends & live & shift_back(live, dim, 0)
    repeats = (ahead == shift_back(now, dim, ahead)).all(-1)[ends]
    if not (len(repeats) and repeats.float().mean() >= 0.9 and (now != ahead).any()):
        return
    after = step.timeline.preceding(ends, False)
    if "reward" in step.flow_keys and not (any_to(step.reward != 0, step.ndim) | step.timeline.ends)[after].any():
        yield Finding(
            "filler_step",
            PADDING_MASK,
            f"After {int(repeats.sum())} episode end(s) comes a step from the final observation with no reward, as "
            "Gymnasium's next-step autoreset makes one. It is no transition, and the loss counts it.",
            f"Set {show(PADDING_MASK)} to false on each step after one that is done. If those are an episode's real "
            "first steps, store the final observation from before the reset instead.",
        )
    else:
        yield Finding(
            "reset_observation",
            join("next", key),
            f"At {int(repeats.sum())} episode end(s), {show(join('next', key))} is the following "
            "episode's first observation.",
            "A time limit then bootstraps from the wrong state. Store the final observation from before the reset, "
            "or pass GAE(auto_reset_env=True).",
        )


def without_gradient(loss: Loss, total: Tensor) -> list[Finding]:
    """Report trainable parameters that the loss does not reach, and networks whose whole gradient is zero."""
    named = {name: p for name, p in as_module(loss).named_parameters() if p.requires_grad}
    grads = (
        torch.autograd.grad(total, list(named.values()), allow_unused=True)
        if total.requires_grad
        else [None] * len(named)
    )
    by_id = {id(p): grad for p, grad in zip(named.values(), grads, strict=True)}
    dead = {key for key, grad in by_id.items() if grad is None}
    for module in loss.network_modules():
        own = [id(p) for p in module.parameters() if id(p) in by_id]
        if not any(grad is not None and grad.any() for grad in map(by_id.get, own)):
            dead.update(own)
    names = [name for name, p in named.items() if id(p) in dead]
    if not names and (named or not list(as_module(loss).parameters())):
        return []
    listed = ", ".join(names[:6]) + (f" and {len(names) - 6} more" if len(names) > 6 else "")
    problem = f"No gradient reaches {listed}." if named else "Every parameter is frozen."
    fix = "Look for a detach, a no_grad, an unused output or a zero coefficient; or freeze them on purpose."
    return [Finding("no_gradient", None, problem, fix)]


IN_THE_DATA = (
    all_masked,
    non_finite,
    illegal_actions,
    log_prob_mismatch,
    time_limit_as_termination,
    reset_observation,
)
