"""What losses and estimators share: accepted keys, groups, masks, and ways to be called."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Self, TypeVar

import torch
from tensordict import TensorDictBase
from tensordict.nn import InteractionType, composite_lp_aggregate
from torch import Tensor
from torchrl.modules import set_recurrent_mode

from rlcore.batch.entries import Read
from rlcore.batch.errors import MissingEntryError, UnknownNameError, name_owner, nearest, show
from rlcore.batch.keys import OPTIONAL_ROLES, BatchKeys, Key, KeyMap, Setting, each, is_under, join, normalise, parts
from rlcore.batch.keywords import batch_from_keywords
from rlcore.batch.masks import AUTO_LOSS_MASK_KEYS
from rlcore.batch.transitions import Transitions
from rlcore.core.arguments import checked_constructor
from rlcore.core.coefficients import Coefficients
from rlcore.functional.shapes import InputError
from rlcore.networks.call import interaction
from rlcore.networks.declared import NetworkDeclarations

T = TypeVar("T")
_CRITIC_ROLES = ("value", "state_action_value", "global_value")


def default_log_prob_key() -> Key:
    """The key under which tensordict's probabilistic modules store a log-probability."""
    return "sample_log_prob" if composite_lp_aggregate(nowarn=True) else "action_log_prob"


class KeyedModule(Coefficients):
    """A module that reads a batch through accepted keys.

    Attributes:
        loss_mask_key: "auto" for ``("collector", "mask")`` and "shifted_valid"; another key, which marks padding or,
            with a dimension of agents, the agents that count; or ``None`` for no mask, not even the group's.
        burn_in: how many first steps of each slice only warm a recurrent state.
    """

    @dataclass
    class _AcceptedKeys(BatchKeys):
        pass

    default_keys: ClassVar[Any] = _AcceptedKeys
    # Whether an estimate follows the steps through time, and whether it is one for teams.
    _follows_time: ClassVar[bool] = False
    _expects_agents: ClassVar[bool] = False
    deterministic_sampling_mode: InteractionType = InteractionType.DETERMINISTIC

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        cls.default_keys = cls._AcceptedKeys
        if "__init__" in cls.__dict__:
            cls.__init__ = checked_constructor(cls)  # type: ignore[method-assign]

    def __init__(self) -> None:
        super().__init__()
        self._keys = KeyMap(self._AcceptedKeys, type(self).__name__)
        self._selected: list[Key] | None = None
        self._declared: dict[str, list[Key]] = {}
        self._stranger: Key | None = None
        self._log: list[Read] | None = None
        self._distributed = False
        self._has_no_weights = True
        self.loss_mask_key: Key | None = "auto"
        self.burn_in = 0

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "loss_mask_key" and value is not None:
            value = normalise(value, f"{type(self).__name__}: loss_mask_key")
        if name == "burn_in" and (not isinstance(value, int) or value < 0):
            raise ValueError(f"{type(self).__name__}: burn_in is {value!r}. Pass a number of steps, 0 or more.")
        super().__setattr__(name, value)

    @property
    def tensor_keys(self) -> Any:
        """The key of each role."""
        return self._keys.names

    def set_keys(self, **keys: Setting) -> None:
        """Say which entries play which roles. Reward and flags omit "next".

        ``None`` restores a default. ``False`` turns off a flag, ``traj_ids`` or ``loss_weight``.
        """
        self._keys.set(**keys)

    def set_group(self, group: Key) -> None:
        """Read one group of agents, such as "agents".

        Per-agent entries move under the group. Reward and flags come from the group where the batch has them
        there, and else from the team. ``(group, "mask")`` says which agents act, when present.
        """
        group = normalise(group, f"{type(self).__name__}: the group")
        modules = self._modules_in_use()
        written = [key for module in modules for key in module.out_keys]
        critics = [self._keys.defaults[role] for role in _CRITIC_ROLES if role in self._keys]
        team = any(key in written and join(group, key) not in written for key in critics)
        self._keys.set_group(group, written, team or "global_value" in self._keys)
        nested = [key for key in written if len(parts(key)) > 1 and parts(key)[0] != "next"]
        reads = [key for module in modules for key in module.in_keys]
        ours = any(is_under(key, group) for key in written + reads)
        others = [key for key in reads if any(parts(key)[0] == parts(one)[0] for one in nested)]
        self._stranger = others[0] if others and not ours else None

    def _keep_up(self) -> None:
        """Follow whatever was done to the user's modules since the last call."""

    def _follow_the_networks(self) -> None:
        """Go where the networks' weights are."""
        weights = (p for module in self._modules_in_use() for p in module.parameters() if p.is_floating_point())
        like = next(weights, None)
        self._has_no_weights = like is None
        if like is not None:
            self._follow(like.device, like.dtype)

    def _follow_the_data(self, step: Transitions) -> None:
        """Go where the batch is, for want of weights."""
        found = step.entries.peek("reward", ahead=True)
        like = None if found is None else found[1]
        self._follow(*((like.device, like.dtype) if isinstance(like, Tensor) else (step.entries.device, torch.float32)))

    def _modules_in_use(self) -> list[Any]:
        """The user's modules."""
        raise NotImplementedError

    def _input_keys(self) -> list[Key]:
        raise NotImplementedError

    def _output_keys(self) -> list[Key]:
        raise NotImplementedError

    def _next_keys(self, *roles: str) -> list[Key]:
        return [join("next", key) for role in roles for key in each(getattr(self.tensor_keys, role, None))]

    def _action_keys(self) -> list[Key]:
        """The entries that hold a policy's action."""
        return each(getattr(self.tensor_keys, "action", None))

    @property
    def in_keys(self) -> list[Key]:
        """The entries that are read."""
        return self._declared.get("in") or list(dict.fromkeys(self._input_keys()))

    @in_keys.setter
    def in_keys(self, keys: Sequence[Key] | None) -> None:
        self._declared["in"] = list(keys or ())

    @property
    def out_keys(self) -> list[Key]:
        """The outputs, in the order in which a call with keywords returns them."""
        return self._selected or self._declared.get("out") or self._output_keys()

    @out_keys.setter
    def out_keys(self, keys: Sequence[Key] | None) -> None:
        self._declared["out"] = list(keys or ())

    def select_out_keys(self, *keys: Key) -> Self:
        """Keep only these outputs."""
        self._selected = None
        for key in keys:
            if key not in self.out_keys:
                valid = map(str, self.out_keys)
                raise UnknownNameError(f"{type(self).__name__}: {key!r} is not an output. {nearest(str(key), valid)}")
        self._selected = list(keys)
        return self

    def reset_out_keys(self) -> Self:
        """Undo ``select_out_keys``."""
        self._selected = None
        return self

    def _transitions(self, batch: TensorDictBase, flow: KeyedModule, **options: Any) -> Transitions:
        """Read a batch. ``flow`` owns the keys of reward, flags and valid steps."""
        step = Transitions(
            batch,
            self._keys,
            flow._keys,
            self.loss_mask_key,
            getattr(flow._keys.names, "valid", None),
            declared=NetworkDeclarations(self._modules_in_use, self._action_keys, self.parameters),
            in_sequence=flow._follows_time,
            expects_agents=flow._expects_agents,
            distributed=self._distributed,
            burn_in=self.burn_in,
            log=self._log,
            **options,
        )
        if self._has_no_weights and not torch.compiler.is_compiling():
            self._follow_the_data(step)
        if flow._keys.is_required("traj_ids") and step.timeline.ids is None:
            raise step.missing(flow._keys.names.traj_ids, "traj_ids")
        if self._stranger is not None:
            raise self._wrong_group(step, self._stranger)
        return step

    def _wrong_group(self, step: Transitions, key: Key) -> InputError:
        twin = join(self._keys.group or (), parts(key)[-1])
        own, other = (getattr(step.lookup(one), "shape", None) for one in (key, twin))
        return InputError(
            f"its networks read {show(key)}, of shape {own and list(own)}, and nothing of this group, whose "
            f"{show(twin)} has shape {other and list(other)}. Call set_group({show(parts(key)[0])})."
        )

    def _evaluate(self, run: Callable[[], T]) -> T:
        """Run with deterministic exploration and recurrent mode on, and sign any error with this class's name."""
        try:
            if not torch.compiler.is_compiling():
                self._keep_up()
            with interaction(self.deterministic_sampling_mode), set_recurrent_mode(True):
                return run()
        except (InputError, MissingEntryError) as error:
            group = self._keys.group
            name_owner(error, type(self).__name__ + ("" if group is None else f" (group {show(group)})"))
            raise

    def _from_keywords(self, args: Sequence[Any], tensors: Mapping[str, Any]) -> TensorDictBase:
        keys = [key for role in self._keys for key in each(getattr(self.tensor_keys, role))]
        keys += [
            key
            for role in self._keys
            if role in OPTIONAL_ROLES or role == "reward"
            for key in self._keys.candidates(role)
        ]
        keys += [key for module in self._modules_in_use() for key in module.in_keys]
        keys += ["truncated", "steps_to_next_obs", *AUTO_LOSS_MASK_KEYS]
        keys += each(None if self.loss_mask_key == "auto" else self.loss_mask_key)
        keys += [] if self._keys.group is None else [join(self._keys.group, "mask")]
        positional = {"_".join(parts(key)): arg for key, arg in zip(self.in_keys, args, strict=False)}
        known = [*self.in_keys, *keys, *[join("next", key) for key in keys]]
        return batch_from_keywords(type(self).__name__, {**positional, **tensors}, known)

    def _as_tuple(self, out: TensorDictBase) -> Any:
        values: list[Tensor] = [out.get(key) for key in self.out_keys]
        return values[0] if len(values) == 1 else tuple(values)
