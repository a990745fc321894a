"""How a loss or an estimator reads a batch: its keys, its group and its masks."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Literal, TypeAlias, TypeVar, get_args

from tensordict import TensorDictBase
from tensordict.nn import InteractionType, TensorDictModuleBase, composite_lp_aggregate
from torch import Tensor
from torchrl.modules import set_recurrent_mode

from rlcore.batch.entries import Declarations, Read
from rlcore.batch.errors import MissingEntryError, check_choice, name_owner, show
from rlcore.batch.keys import OPTIONAL_ROLES, Key, KeyMap, each, is_under, join, normalise, parts
from rlcore.batch.keywords import batch_from_keywords
from rlcore.batch.masks import AUTO_LOSS_MASK_KEYS
from rlcore.batch.transitions import Transitions
from rlcore.functional.reduction import Reducer, Reduction
from rlcore.functional.shapes import InputError
from rlcore.networks.calling import reads, writes
from rlcore.networks.exploration import interaction

T = TypeVar("T")
Prioritized: TypeAlias = Literal["auto"] | bool
_CRITIC_ROLES = ("value", "state_action_value", "global_value")
_SETTINGS = {"loss_mask_key": "auto", "burn_in": 0, "reduction": "mean", "distributed": False, "log": None}


def default_log_prob_key() -> Key:
    """The key under which tensordict's probabilistic modules store a log-probability."""
    return "sample_log_prob" if composite_lp_aggregate(nowarn=True) else "action_log_prob"


class BatchReader:
    """Turns a TensorDict into ``Transitions``. A setting that is assigned reaches the ``followers`` too.

    Args:
        follows_time: whether the owner's estimate follows the steps through time.
        expects_agents: whether it is one for teams.

    Attributes:
        loss_mask_key, burn_in, reduction: the owner's attributes of those names.
        distributed: whether statistics span all ranks.
        real_steps: if they do, how many steps of the latest batch were no padding.
        log: a list that receives everything that is read, or ``None``.
        followers: the readers of the owner's estimator, or of the losses that it combines.
    """

    MASK_KEY_DOC = (
        '"auto" for ``("collector", "mask")`` and "shifted_valid"; another key, which marks padding or, with a '
        "dimension of agents, the agents that count; or ``None`` for no mask, not even the group's."
    )
    loss_mask_key: Key | None
    burn_in: int
    reduction: Reduction
    distributed: bool
    real_steps: Tensor | int = 0
    log: list[Read] | None

    def __init__(self, owner: type, accepted: type, follows_time: bool = False, expects_agents: bool = False) -> None:
        vars(self).update(_SETTINGS)
        self.owner = owner.__name__
        self.keys = KeyMap(accepted, owner.__name__)
        self.follows_time = follows_time
        self.expects_agents = expects_agents
        self.followers: list[BatchReader] = []
        self._input_of_another_group: Key | None = None

    def __setattr__(self, name: str, value: object) -> None:
        if name == "loss_mask_key" and value is not None:
            value = normalise(value, f"{self.owner}: loss_mask_key")
        if name == "burn_in" and (not isinstance(value, int) or value < 0):
            raise ValueError(f"{self.owner}: burn_in is {value!r}. Pass a number of steps, 0 or more.")
        if name == "reduction":
            value = value or "mean"
            check_choice(name, value, get_args(Reduction))
        super().__setattr__(name, value)
        for follower in self.followers if name in _SETTINGS else ():
            setattr(follower, name, value)

    def lead(self, followers: Sequence[BatchReader]) -> None:
        """Give other readers the settings that this one was given, and those that it gets from now on."""
        self.followers = list(followers)
        for name, default in _SETTINGS.items():
            if getattr(self, name) != default:
                setattr(self, name, getattr(self, name))

    def set_group(self, group: Key, modules: Sequence[TensorDictModuleBase]) -> None:
        """Move the keys under a group, as far as the outputs of the networks lie there."""
        group, keys = normalise(group, f"{self.owner}: the group"), self.keys
        written, read = writes(*modules), reads(*modules)
        critics = [keys.defaults[role] for role in _CRITIC_ROLES if role in keys]
        team = any(key in written and join(group, key) not in written for key in critics)
        keys.set_group(group, written, team or "global_value" in keys)
        nested = [key for key in written if len(parts(key)) > 1 and parts(key)[0] != "next"]
        ours = any(is_under(key, group) for key in written + read)
        others = [key for key in read if any(parts(key)[0] == parts(one)[0] for one in nested)]
        self._input_of_another_group = others[0] if others and not ours else None

    def named(self, *roles: str) -> list[Key]:
        """Return the keys of those of these roles that are accepted."""
        return [key for role in roles for key in each(getattr(self.keys.names, role, None))]

    def named_ahead(self, *roles: str) -> list[Key]:
        """``named``, under "next"."""
        return [join("next", key) for key in self.named(*roles)]

    def steps(self, mask: Tensor | None = None, loss_weights: Tensor | None = None) -> Reducer:
        """Return the statistics of steps that no batch holds."""
        return Reducer(mask, None, self.reduction, self.distributed, loss_weights)

    def read_own(self, made: TensorDictBase, flow: BatchReader) -> Transitions:
        """Read steps that the loss has made itself, whose last dimension is time."""
        return Transitions(
            made, self.keys, flow.keys, "auto", reduction=self.reduction, distributed=self.distributed, time_dim=-1
        )

    def read(
        self,
        batch: TensorDictBase,
        declared: Declarations,
        flow: BatchReader | None = None,
        time_dim: int | None = None,
    ) -> Transitions:
        """Read a batch. ``flow`` has the keys of reward, flags and valid steps, if those are an estimator's."""
        flow = flow or self
        step = Transitions(
            batch,
            self.keys,
            flow.keys,
            self.loss_mask_key,
            getattr(flow.keys.names, "valid", None),
            declared=declared,
            reduction=self.reduction,
            distributed=self.distributed,
            time_dim=time_dim,
            burn_in=self.burn_in,
            in_sequence=flow.follows_time,
            expects_agents=flow.expects_agents,
            log=self.log,
        )
        if self.distributed:
            self.real_steps = batch.numel() if step.masks.real is None else step.masks.real.sum()
        if flow.keys.is_required("traj_ids") and step.timeline.ids is None:
            raise step.missing(flow.keys.names.traj_ids, "traj_ids")
        if self._input_of_another_group is not None:
            raise self._wrong_group(step, self._input_of_another_group)
        return step

    def _wrong_group(self, step: Transitions, key: Key) -> InputError:
        twin = join(self.keys.group or (), parts(key)[-1])
        own, other = (getattr(step.lookup(one), "shape", None) for one in (key, twin))
        return InputError(
            f"its networks read {show(key)}, of shape {own and list(own)}, and nothing of this group, whose "
            f"{show(twin)} has shape {other and list(other)}. Call set_group({show(parts(key)[0])})."
        )

    def run(self, work: Callable[[], T], exploration: InteractionType) -> T:
        """Run with recurrent mode on and this exploration, and sign any error with the owner's name."""
        try:
            with interaction(exploration), set_recurrent_mode(True):
                return work()
        except (InputError, MissingEntryError) as error:
            group = self.keys.group
            name_owner(error, self.owner + ("" if group is None else f" (group {show(group)})"))
            raise

    def from_keywords(
        self, args: Sequence[Tensor], tensors: Mapping[str, Tensor], inputs: Sequence[Key], also: Sequence[Key]
    ) -> TensorDictBase:
        """Make a batch of tensors that were passed by name, or in the order of ``inputs``."""
        placed = [role for role in self.keys if role in OPTIONAL_ROLES or role == "reward"]
        keys = [*self.named(*self.keys), *[key for role in placed for key in self.keys.candidates(role)], *also]
        keys += ["truncated", "steps_to_next_obs", *AUTO_LOSS_MASK_KEYS]
        keys += each(None if self.loss_mask_key == "auto" else self.loss_mask_key)
        keys += [] if self.keys.group is None else [join(self.keys.group, "mask")]
        positional = {"_".join(parts(key)): arg for key, arg in zip(inputs, args, strict=False)}
        known = [*inputs, *keys, *[join("next", key) for key in keys]]
        return batch_from_keywords(self.owner, {**positional, **tensors}, known)
