"""The estimator protocol."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar, Self, TypeAlias, TypedDict, TypeVar

import torch
from tensordict import TensorDictBase
from tensordict.nn import InteractionType, TensorDictModuleBase
from tensordict.nn import skip_existing as skip_existing_mode
from torch import Tensor, nn

from rlcore.batch.keys import BatchKeys, Key, Setting, each, join
from rlcore.batch.transitions import Transitions
from rlcore.compat import members, overrides
from rlcore.compat.estimators import ask_value_estimate, what_was_asked
from rlcore.compat.originals import restore_original
from rlcore.core.arguments import check_constructor
from rlcore.core.coefficients import CoefficientSet, Factor, FactorCoefficient
from rlcore.core.forwarded import Forwarded
from rlcore.core.key_lists import IN_KEYS, OUT_KEYS, KeyLists
from rlcore.core.placement import Placement
from rlcore.core.protocol import Learns
from rlcore.core.reader import BatchReader, default_log_prob_key
from rlcore.functional.shapes import InputError, expand, widen
from rlcore.internals import convert_tensors
from rlcore.networks.calling import reads
from rlcore.networks.declared import NetworkDeclarations
from rlcore.networks.network import Network
from rlcore.networks.weights.members import Members
from rlcore.objectives.value.critic import Params, in_chunks, next_values, same_tensors
from rlcore.objectives.value.trace import Supplier, Trace

T = TypeVar("T")
Estimate: TypeAlias = Tensor | tuple[Tensor, Tensor]
_NETWORKS = ("value_network", "actor_network")


class EstimatorOptions(TypedDict, total=False):
    """The options that every estimator takes."""

    differentiable: bool
    skip_existing: bool | None
    time_dim: int | None
    device: torch.device | str | None
    value_chunk_size: int | None
    num_chunks: int | None
    num_chunk: int | None
    value_chunk_dim: int
    group_key: Key | None
    shifted: bool
    deactivate_vmap: bool
    shifted_budget: int


class ValueEstimatorBase(TensorDictModuleBase):
    """Turns rewards and values into value targets and advantages.

    A subclass writes ``estimate``. Keys, groups, masks, episode boundaries and critic calls are done for it.

    Reads the critic's inputs, now and under "next", and ``("next", reward)``, ``done`` and ``terminated``.
    Writes ``advantage``, ``value_target``, and the critic's ``value`` now and under "next".

    >>> from rlcore import toy
    >>> class Myopic(ValueEstimatorBase):
    ...     def estimate(self, trace):
    ...         return trace.reward
    >>> batch = Myopic(value_network=toy.state_critic())(toy.batch())
    >>> torch.equal(batch["value_target"], batch["next", "reward"])
    True

    Args:
        gamma: the discount: a number, a tensor with a value for each step, or a tuple with one for each reward stream.
        value_network: the critic, or ``None`` to read values from the batch.
        differentiable: let gradients flow to the batch's entries. The critic's parameters get none.
        skip_existing: use values that the batch already has.
        time_dim: the batch dimension of time; by default the one named "time", else the last.
        device: where the coefficients start. They follow the critic, or else the data.
        value_chunk_size: call the critic on parts of the batch that are this long.
        num_chunks: call the critic on this many parts of the batch.
        num_chunk: another name of ``num_chunks``.
        value_chunk_dim: the batch dimension that those parts divide.
        group_key: an entry of ids; normalisation is then done within each id.
        shifted: also inside a loss, reuse V(s) as the previous step's V(s'). A direct call always does.
        deactivate_vmap: accepted for TorchRL's sake; it changes nothing.
        shifted_budget: accepted for TorchRL's sake; it changes nothing.
    """

    @dataclass
    class _AcceptedKeys(BatchKeys):
        advantage: Key = "advantage"
        value_target: Key = "value_target"
        value: Key = "state_value"
        reward: Key = "reward"
        done: Key = "done"
        terminated: Key = "terminated"
        steps_to_next_obs: Key = "steps_to_next_obs"
        sample_log_prob: Key = field(default_factory=default_log_prob_key)
        valid: Key | None = None

    #: "state" or "action" if the estimate only makes sense for V(s), or for Q(s, a).
    learns: ClassVar[Learns | None] = None
    #: Whether the estimate follows the steps through time.
    follows_time: ClassVar[bool] = False
    #: Whether it is one for teams.
    expects_agents: ClassVar[bool] = False
    deterministic_sampling_mode: InteractionType = InteractionType.DETERMINISTIC
    #: Its loss's critic of V(s), if that has a target. A direct call bootstraps from it too.
    delayed_critic: Network | None = None
    gamma: FactorCoefficient
    lmbda: FactorCoefficient  # in those that have one
    value_network: TensorDictModuleBase | None

    in_keys, out_keys = IN_KEYS, OUT_KEYS  # type: ignore[override]
    loss_mask_key = Forwarded[Key | None, Key | None]("batch_reader", BatchReader.MASK_KEY_DOC)
    burn_in = Forwarded[int, int]("batch_reader", "How many first steps of each slice only warm a recurrent state.")

    # For programs that were written for TorchRL.
    default_keys: ClassVar[type] = _AcceptedKeys
    advantage_key, value_target_key, value_key = members.RoleKey(), members.RoleKey(), members.RoleKey()
    reward_key, done_key, terminated_key = members.RoleKey(), members.RoleKey(), members.RoleKey()
    steps_to_next_obs_key, sample_log_prob_key, valid_key = members.RoleKey(), members.RoleKey(), members.RoleKey()
    set_vmap_randomness = members.set_vmap_randomness

    def __init_subclass__(cls, **kwargs: object) -> None:
        super().__init_subclass__(**kwargs)
        cls.default_keys = cls._AcceptedKeys
        KeyLists.take_from_class(cls)
        check_constructor(cls)

    def __init__(
        self,
        *,
        gamma: Factor = 0.99,
        value_network: TensorDictModuleBase | None = None,
        differentiable: bool = False,
        skip_existing: bool | None = None,
        time_dim: int | None = None,
        device: torch.device | str | None = None,
        value_chunk_size: int | None = None,
        num_chunks: int | None = None,
        num_chunk: int | None = None,
        value_chunk_dim: int = 0,
        group_key: Key | None = None,
        shifted: bool = False,
        deactivate_vmap: bool = False,
        shifted_budget: int = 1,
    ) -> None:
        super().__init__()
        overrides.refuse_private_overrides(type(self), ValueEstimatorBase)
        given = [size for size in (value_chunk_size, *{num_chunks, num_chunk}) if size is not None]
        if len(given) > 1 or any(size < 1 for size in given):
            raise InputError(f"the chunk settings are {given}. Pass one of value_chunk_size and num_chunks, 1 or more.")
        self.differentiable = differentiable
        self.skip_existing = skip_existing
        self.shifted = shifted
        self.time_dim = time_dim
        self.group_key = group_key
        self.value_chunk_size = value_chunk_size
        self.num_chunks = num_chunks or num_chunk
        self.value_chunk_dim = value_chunk_dim
        self.held_networks: dict[str, Network] = {}
        self.batch_reader = BatchReader(type(self), self._AcceptedKeys, self.follows_time, self.expects_agents)
        self.key_lists = KeyLists(type(self), self.list_inputs, self.list_outputs)
        self.coefficient_set = CoefficientSet(self)
        self.tensor_placement = Placement(self, self.coefficient_set, self.network_modules)
        self.add_coefficients(gamma=gamma)
        if device is not None:
            self.to(device)
        self.value_network = value_network

    if not TYPE_CHECKING:  # A type checker should go on refusing the names that it does not know.

        def __getattr__(self, name: str) -> object:
            held = self.__dict__.get("coefficient_set")
            return held.get(name) if held is not None and name in held.names else members.member(self, name)

        def __setattr__(self, name: str, value: object) -> None:
            held = self.__dict__.get("coefficient_set")
            if name in _NETWORKS and held is not None:
                self._hold(name, value)
            elif held is None or not held.take(name, value):
                super().__setattr__(name, value)

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "batch_reader" in state:
            super().__setstate__(state)  # type: ignore[no-untyped-call]
        else:
            restore_original(self, state)

    def _hold(self, name: str, module: object) -> None:
        # Not a submodule: a loss that holds this estimator would list its parameters a second time.
        if module is None:
            self.held_networks.pop(name, None)
        else:
            self.held_networks[name] = Network(
                name, Members(Network.checked_modules(name, [module]), 1, False), "value"
            )
        vars(self)[name] = module
        if name == "value_network":
            self.delayed_critic = None
        self.tensor_placement.follow_weights()

    # What a subclass writes.

    def estimate(self, trace: Trace) -> Estimate:
        """Return the value target, or ``(advantage, target)`` if the advantage is not target less value."""
        raise NotImplementedError(f"{type(self).__name__}: write estimate(self, trace).")

    def prepare(self, trace: Trace) -> None:
        """Change the trace before it is estimated."""

    def finish_advantage(self, step: Transitions, advantage: Tensor) -> Tensor:
        """Return the advantage as it is given out, for example standardised."""
        return advantage

    def critic_values(self, step: Transitions, ahead: bool, params: Params, current: Tensor | None = None) -> Tensor:
        """Return the values of the current or the next states. Those of ``current`` may be reused as next ones."""
        if self.has_stored_values(step, ahead):
            return widen(step.entries.result(step.find("value", ahead)[1]))
        network = self.held_networks["value_network"].frozen.holding(params)
        if ahead and params is None and self.delayed_critic is not None:
            network, current = self.delayed_critic.target, None
        evaluate = in_chunks(network, self.value_chunk_size, self.num_chunks, self.value_chunk_dim)
        with torch.set_grad_enabled(self.keeps_graph() and not ahead):
            if current is not None:
                return next_values(network, evaluate, step, current)
            return evaluate(step.next if ahead else step.now)

    def list_inputs(self) -> list[Key]:
        """Return ``in_keys``."""
        reader = self.batch_reader
        inputs = reader.named("value") if self.value_network is None else reads(self.value_network)
        flow, ahead = reader.named_ahead("reward", "done", "terminated"), [join("next", key) for key in inputs]
        return [*inputs, *flow, *ahead, *each(self.group_key), *reader.named("valid")]

    def list_outputs(self) -> list[Key]:
        """Return ``out_keys``."""
        return self.batch_reader.named("advantage", "value_target")

    # What a subclass calls.

    def add_coefficients(self, **values: Factor | None) -> None:
        """Register each number as an attribute that can be annealed, and that the state dict holds."""
        self.coefficient_set.add(values)

    def keeps_graph(self) -> bool:
        """Say whether the results carry gradients."""
        return self.differentiable and torch.is_grad_enabled()

    def has_stored_values(self, step: Transitions, ahead: bool) -> bool:
        """Say whether the values of the current or the next states come from the batch."""
        if self.value_network is None:
            return True
        skip = skip_existing_mode() if self.skip_existing is None else self.skip_existing
        return bool(skip) and step.lookup(self.tensor_keys.value, ahead) is not None

    # What a user calls.

    @classmethod
    def for_loss(cls, loss_module: nn.Module, **hyperparams: Any) -> Self:
        """Return an estimator on the critic of a loss, which may be one of TorchRL's."""
        return cls(**{"value_network": members.critic_of(loss_module), **hyperparams})

    def forward(
        self,
        tensordict: TensorDictBase | Tensor | None = None,
        *args: Tensor,
        params: Params = None,
        target_params: Params = None,
        time_dim: int | None = None,
        **tensors: Tensor,
    ) -> Any:
        """Write advantage and value target into the batch, and return it.

        ``params`` and ``target_params`` stand in for the critic's own, on current and next states.
        """
        if tensordict is None or isinstance(tensordict, Tensor):
            given, also = () if tensordict is None else (tensordict, *args), reads(*self.network_modules())
            batch = self.batch_reader.from_keywords(given, tensors, self.in_keys, also)
            batch = self.forward(batch, params=params, target_params=target_params, time_dim=time_dim)
            return self.key_lists.as_tuple(batch, self.out_keys)
        next_params = params if target_params is None else target_params
        outputs = self._run(lambda step: self._outputs(step, params, next_params), tensordict, time_dim)
        dropped = [key for key in self.list_outputs() if key not in self.out_keys]
        for key, value in outputs.items():
            if key not in dropped:
                tensordict.set(key, value)
        return tensordict

    def value_estimate(
        self,
        tensordict: TensorDictBase,
        target_params: Params = None,
        next_value: Tensor | None = None,
        *,
        params: Params = None,
        time_dim: int | None = None,
    ) -> Tensor:
        """Return the value target, and leave the batch as it is."""

        def target_of(step: Transitions) -> Tensor:
            next_params = params if target_params is None else target_params
            ahead = self.critic_values(step, True, next_params) if next_value is None else next_value
            numbers = partial(step.layout.numbers, self.tensor_keys.value)
            with torch.set_grad_enabled(self.keeps_graph()):
                value = lambda: numbers(self.critic_values(step, False, params))  # noqa: E731
                result = self.estimate(self._trace(step, numbers(widen(ahead)), asked.value or value, asked.log_ratio))
            return step.flowing.keep(result[1] if isinstance(result, tuple) else result).reshape(ahead.shape)

        asked = what_was_asked()
        return self._run(target_of, tensordict, asked.time_dim if time_dim is None else time_dim)

    @property
    def tensor_keys(self) -> Any:
        """The key of each role: an instance of the class's ``_AcceptedKeys``."""
        return self.batch_reader.keys.names

    def set_keys(self, **keys: Setting) -> None:
        """Say which entries play which roles, as ``LossModule.set_keys`` does."""
        self.batch_reader.keys.set(**keys)

    def set_group(self, group: Key) -> None:
        """Read one group of agents, as ``LossModule.set_group`` does."""
        self.batch_reader.set_group(group, self.network_modules())

    def select_out_keys(self, *keys: Key) -> Self:
        """Keep only these outputs."""
        self.key_lists.select(keys)
        return self

    def reset_out_keys(self) -> Self:
        """Undo ``select_out_keys``."""
        self.key_lists.selected = None
        return self

    def train(self, mode: bool = True) -> Self:
        """Set the mode of the estimator and of its networks."""
        for module in self.network_modules():
            module.train(mode)
        return super().train(mode)

    # What a loss calls.

    def target(
        self,
        step: Transitions,
        next_value: Tensor,
        value: Supplier = None,
        log_ratio: Supplier = None,
        reward: Tensor | None = None,
        outcomes: bool = False,
        bonus: Tensor | None = None,
    ) -> Tensor:
        """Return the value target for a loss, which supplies the values. The callables run only if needed.

        ``outcomes`` says that the values' last dimension lists a distribution's atoms or quantiles. ``bonus`` has the
        values' shape, and is added to the reward after ``average_rewards`` has standardised that.
        """
        if outcomes:
            step.layout.observe(next_value)
            if step.layout.streams:
                raise step.layout.ambiguous(*step.find("reward", ahead=True))
            if next_value.ndim == step.ndim + 1 and step.layout.agent_dims:  # A team's, not one for each agent.
                lifted = None if value is None else lambda: value().unsqueeze(-2)
                bonus = None if bonus is None else bonus.unsqueeze(-2)
                return self.target(step, next_value.unsqueeze(-2), lifted, log_ratio, reward, bonus=bonus).squeeze(-2)
        with torch.set_grad_enabled(self.keeps_graph()):
            if self._has_own_value_estimate():
                if bonus is not None:
                    reward = expand(step.reward if reward is None else reward, bonus.shape, "the reward") + bonus
                return ask_value_estimate(self, step, next_value, value, log_ratio, reward)
            trace = self._trace(step, next_value, value, log_ratio, reward, self.learns != "state")
            if bonus is not None:
                trace.own_reward = trace.reward + bonus
            result = self.estimate(trace)
        return result[1] if isinstance(result, tuple) else result

    def advantage(self, step: Transitions, value: Tensor, next_value: Tensor) -> tuple[Tensor, Tensor]:
        """Return advantage and value target for a loss, which supplies the values."""
        with torch.set_grad_enabled(self.keeps_graph()):
            trace, is_own = self._trace(step, next_value, lambda: value), self._has_own_value_estimate()
            result = None if is_own and type(self).estimate is ValueEstimatorBase.estimate else self.estimate(trace)
            if result is None or (is_own and isinstance(result, Tensor)):  # As in TorchRL, GAE and V-trace do not ask.
                result = ask_value_estimate(self, step, next_value, lambda: value)
            advantage, target = result if isinstance(result, tuple) else (result - trace.value, result)
            if not self.keeps_graph():  # An estimate may hand back one of its inputs.
                advantage, target = advantage.detach(), target.detach()
            return step.flowing.keep(self.finish_advantage(step, advantage)), step.flowing.keep(target)

    def sync_networks(self) -> None:
        """Follow whatever was done to the user's modules."""
        for network in self.held_networks.values():
            if not network.members.is_current():
                network.renew()
                self.tensor_placement.follow_weights()

    def network_modules(self) -> list[TensorDictModuleBase]:
        """Return the user's modules."""
        return [network.module for network in self.held_networks.values()]

    def _run(self, work: Callable[[Transitions], T], batch: TensorDictBase, time_dim: int | None) -> T:
        def on_step() -> T:
            if not torch.compiler.is_compiling():
                self.sync_networks()
            reader = self.batch_reader
            declared = NetworkDeclarations(self.network_modules, partial(reader.named, "action"), self.parameters)
            step = reader.read(batch, declared, None, self.time_dim if time_dim is None else time_dim)
            self.tensor_placement.follow_data(step)
            return work(step)

        return self.batch_reader.run(on_step, self.deterministic_sampling_mode)

    def _outputs(self, step: Transitions, params: Params, next_params: Params) -> dict[Key, Tensor]:
        keys, value = self.tensor_keys, self.critic_values(step, False, params)
        # Telling which next states are known already reads values, which makes a device wait.
        reuse = (value.is_cpu or self.shifted) and not self.has_stored_values(step, False)
        ahead = self.critic_values(
            step, True, next_params, value if reuse and same_tensors(params, next_params) else None
        )
        advantage, target = self.advantage(step, *[step.layout.numbers(keys.value, x) for x in (value, ahead)])
        # The outputs look like the values, with the last dimension of size 1 that a TensorDict entry has.
        shape = value.shape if value.ndim > step.ndim else (*value.shape, 1)
        outputs = {keys.advantage: advantage.reshape(shape), keys.value_target: target.reshape(shape)}
        return (
            outputs if self.value_network is None else {keys.value: value, join("next", keys.value): ahead, **outputs}
        )

    def _trace(
        self,
        step: Transitions,
        next_value: Tensor,
        value: Supplier,
        log_ratio: Supplier = None,
        reward: Tensor | None = None,
        of_actions: bool = False,
    ) -> Trace:
        trace = Trace(step, self.gamma, next_value, value, log_ratio, reward)
        trace.of_actions = of_actions or self.learns == "action"
        trace.for_each_stream = [getattr(self, name) for name in self.coefficient_set.for_each_stream]
        self.prepare(trace)
        return trace

    def _has_own_value_estimate(self) -> bool:
        return type(self).value_estimate is not ValueEstimatorBase.value_estimate

    def _load_from_state_dict(self, state: dict[str, Tensor], prefix: str, *rest: Any) -> None:
        for name in [prefix + name for name in self.coefficient_set.names if prefix + name in state]:
            state[name] = torch.atleast_1d(state[name])  # TorchRL saves a number with no dimension.
        super()._load_from_state_dict(state, prefix, *rest)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        for module in self.network_modules():
            convert_tensors(module, fn, as_overridden=True)
        self.tensor_placement.convert(fn, recurse)
        return self


check_constructor(ValueEstimatorBase)
