"""Each private name of another library still does what rlcore uses it for, and no other file uses one."""

import ast
import copy
import importlib
import re
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule, TensorDictParams, TensorDictSequential
from torch import nn
from torch.autograd import forward_ad
from torch.nn.utils import parametrizations, parametrize
from torchrl import modules as rl
from torchrl.data import Bounded, LazyTensorStorage, ReplayBuffer, TensorDictReplayBuffer

import rlcore
from rlcore import internals as I
from rlcore.versions import COMPILED_STEP

PACKAGE = Path(rlcore.__file__).parent
FENCED = [*PACKAGE.glob("networks/direct/*.py"), *PACKAGE.glob("training/compiled/*.py")]


def test_a_module_keeps_its_parts_in_three_dicts():
    layer = nn.BatchNorm1d(2)
    twice = nn.Sequential(layer, layer)
    assert I.children(twice) is vars(twice)[I.CHILDREN] and list(I.children(twice).values()) == [layer, layer]
    assert I.parameters_of(layer) is vars(layer)[I.PARAMETERS] and I.parameters_of(layer)["bias"] is layer.bias
    assert I.buffers_of(layer) is vars(layer)[I.BUFFERS] and I.buffers_of(layer)["running_var"] is layer.running_var


@pytest.mark.parametrize("kind", ["forward_hook", "forward_pre_hook", "full_backward_hook", "full_backward_pre_hook"])
def test_hooks(kind):
    layer = nn.Linear(1, 1)
    assert I.is_untouched(layer)
    getattr(layer, f"register_{kind}")(print)
    assert not I.is_untouched(layer)
    assert [hook for name in I.CALL_HOOKS for hook in vars(layer)[name].values()] == [print]
    assert I.forward_hooks(layer) == ([print] if "forward" in kind else [])
    assert I.has_backward_hooks(layer) == ("backward" in kind)


def test_compiled_modules():
    layer = nn.Linear(1, 1)
    assert getattr(torch.compile(layer), I.UNCOMPILED) is layer
    layer.compile()
    assert I.COMPILED_CALL in vars(layer) and not I.is_untouched(layer)


def test_torchrls_modules():
    team = rl.MultiAgentMLP(3, 2, 2, centralized=False, share_params=False)
    assert isinstance(I.children(team)[I.TEAM_TEMPLATE], rl.MLP)
    assert isinstance(vars(TensorDictParams(TensorDict(a=torch.ones(1))))[I.PARAMS_ENTRIES], TensorDict)
    safe = rl.Actor(nn.Identity(), spec=Bounded(-1, 1, (1,)), safe=True)
    assert [hook.__name__ for hook in I.forward_hooks(safe)] == [I.PROJECTING_HOOK]


def test_base_classes():
    assert all(issubclass(one, I.BatchNorm) for one in (nn.BatchNorm3d, nn.SyncBatchNorm, nn.LazyBatchNorm1d))
    assert all(issubclass(one, I.Dropout) for one in (nn.Dropout, nn.Dropout2d, nn.AlphaDropout))


def test_converting_tensors():
    layer = nn.Linear(1, 1)
    I.convert_tensors(layer, torch.Tensor.double)
    assert layer.weight.dtype is torch.float64


def test_parametrizations():
    with parametrize.cached():
        assert I.caches_weights()
    assert not I.caches_weights()
    layer = parametrizations.spectral_norm(nn.Linear(3, 2))
    assert [len(x) for x in I.spectral_vectors(layer.parametrizations.weight[0])] == [2, 3]
    assert I.spectral_vectors(layer) is None


def test_a_copy_of_a_scripted_module_takes_other_tensors():
    layer = torch.jit.script(nn.Linear(1, 1))
    other = I.shallow_script_copy(layer)
    other.weight, other.bias = torch.tensor([[2.0]]), torch.ones(1)
    assert other(torch.ones(1)) == 3 and layer.weight != 2


def test_an_rnn_lists_its_present_weights():
    layer = nn.GRU(1, 1)
    for name, weight in I.parameters_of(layer).items():
        I.parameters_of(layer)[name] = torch.zeros_like(weight)
    I.relist_rnn_weights(layer)
    assert not any(vars(layer)[I.RNN_REFERENCES]) and layer(torch.ones(2, 1))[0].eq(0).all()


def test_a_copy_of_a_lazy_layer_loads_by_itself():
    original = nn.LazyLinear(2)
    other = copy.copy(original)
    vars(other).update({name: copy.copy(x) for name, x in vars(original).items() if isinstance(x, dict)})
    I.parameters_of(other).update(weight=nn.UninitializedParameter(), bias=nn.UninitializedParameter())
    I.own_lazy_loading(other)
    other.load_state_dict(nn.Linear(3, 2).state_dict())
    assert other.weight.shape == (2, 3) and original.has_uninitialized_params()


def test_operators():
    x, d = torch.zeros(1), torch.tensor([1.0, 3.0])
    I.copy_all([x], [torch.ones(1)])
    I.lerp_all([x], [torch.full((1,), 5.0)], 0.25)
    I.multiply_all([x], 3.0)
    assert x == 6
    assert I.mse_kernel(d, 0 * d, 0).tolist() == [1, 9] and I.smooth_l1_kernel(d, 0 * d, 0).tolist() == [0.5, 2.5]
    with pytest.raises(RuntimeError, match="the cause"):
        I.assert_on_device(torch.tensor(False), "the cause")


def test_modes():
    seen = []

    class Watch(I.DispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            seen.append(operator)
            return operator(*args, **kwargs)

    assert not (I.is_autocasting() or I.is_under_functorch() or I.count_dispatch_modes() or I.has_tangents())
    with torch.autocast("cpu"), forward_ad.dual_level():
        assert I.is_autocasting() and I.has_tangents()
    assert torch.vmap(lambda x: x * I.is_under_functorch())(torch.ones(1)) == 1
    with Watch():
        assert I.count_dispatch_modes() == 1
        with I.unobserved():
            torch.zeros(1)
        torch.ones(1)
    assert seen == [torch.ops.aten.ones.default]


def test_tensors():
    x = torch.zeros(2)
    assert I.version_of(x) + 1 == I.version_of(x.add_(1))
    assert I.base_of(x) is None and I.base_of(x[1:]) is x
    assert I.memory_of(x) == I.memory_of(x[1:].detach()) != I.memory_of(x.clone())
    assert I.pytree.tree_map_only(int, str, {"a": [1, 2.0]}) == {"a": ["1", 2.0]}


def test_backward():
    x, order = torch.ones(1, requires_grad=True), []
    assert not I.has_gradient_hooks(x)
    y = x * 2
    y.register_hook(lambda _: I.after_this_backward(lambda: order.append("end")))
    x.register_hook(lambda _: order.append("leaf"))
    y.backward()
    assert order == ["leaf", "end"] and I.has_gradient_hooks(x)


def test_tensordicts():
    x = torch.zeros(2, 3)
    data = I.unchecked_tensordict({"x": x}, torch.Size([2]), x.device, ["time"])
    assert data.get("x") is x and (data.batch_size, data.names, data.device) == ((2,), ["time"], x.device)
    assert I.has_names(data) and I.dimension_names(data) == ("time",)
    assert not I.has_names(TensorDict(batch_size=[2])) and I.dimension_names(TensorDict(batch_size=[2])) is None
    I.entries_of(data)["y"] = x
    assert data.get("y") is x


def test_options_of_wrappers_and_sequences():
    plain = TensorDictModule(nn.Identity(), ["x"], ["y"])
    assert I.passes_keys_in_order(plain)
    assert not I.passes_keys_in_order(TensorDictModule(nn.Identity(), {"x": "input"}, ["y"], out_to_in_map=False))
    assert not I.passes_keys_in_order(TensorDictModule(nn.Identity(), ["x"], ["y"], get_kwargs={"as_list": True}))
    assert not I.selects_outputs(TensorDictSequential(plain))
    assert I.selects_outputs(TensorDictSequential(plain, selected_out_keys=["y"]))


def test_listed_legal_actions():
    logits = torch.zeros(3)
    assert I.listed_legal_actions(rl.MaskedCategorical(logits, indices=torch.tensor([0, 2]))).tolist() == [0, 2]
    assert I.listed_legal_actions(rl.MaskedCategorical(logits, mask=logits == 0)) is None


def test_gives_rows_as_stored():
    def buffer(**options):
        return TensorDictReplayBuffer(storage=LazyTensorStorage(4), batch_size=2, **options)

    assert I.gives_rows_as_stored(buffer()) and I.gives_rows_as_stored(ReplayBuffer(storage=LazyTensorStorage(4)))
    others = [{"prefetch": 1}, {"collate_fn": lambda x: x}, {"transform": lambda x: x}]
    assert not any(I.gives_rows_as_stored(buffer(**options)) for options in others)


def test_every_name_has_a_test():
    source = ast.parse(Path(I.__file__).read_text()).body
    names = {node.name for node in source if isinstance(node, ast.FunctionDef)}
    names |= set(re.findall(r"^([A-Za-z]\w*)(?:: Final)? = ", Path(I.__file__).read_text(), re.MULTILINE))
    assert not names - set(re.findall(r"\bI\.(\w+)", Path(__file__).read_text()))


def foreign_names(path):
    """Return the private attributes and imports in a file that it does not define itself."""
    nodes = list(ast.walk(ast.parse(path.read_text())))
    attributes = [node for node in nodes if isinstance(node, ast.Attribute)]
    own = {node.name for node in nodes if isinstance(node, ast.FunctionDef | ast.ClassDef)}
    own |= {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    own |= {node.attr for node in attributes if isinstance(node.ctx, ast.Store)}
    used = {node.attr for node in attributes if not ast.unparse(node.value).startswith("super(")}
    for node in nodes:
        if isinstance(node, ast.Import | ast.ImportFrom):
            used |= {part for alias in node.names for part in f"{getattr(node, 'module', '')}.{alias.name}".split(".")}
    # A subclass writes _AcceptedKeys, and the other two are public in the standard library.
    return {name for name in used - own if re.match(r"_[^_]", name)} - {"_AcceptedKeys", "_replace", "_getframe"}


def test_no_other_file_uses_a_private_name():
    others = set(PACKAGE.rglob("*.py")) - {*FENCED, Path(I.__file__)}
    assert not {path: foreign_names(path) for path in others if foreign_names(path)}


def owners():
    """Return the private names in direct/ and compiled/, each with an object that has it."""
    importlib.import_module("torch._inductor")
    aten, every_optimizer = torch.ops.aten, importlib.import_module("torch.optim.optimizer")
    hooks = [f"_global_{way}_{kind}" for way in ("forward", "backward") for kind in ("hooks", "pre_hooks")]
    optimizer = torch.optim.Adam(nn.Linear(1, 1).parameters())
    torch.optim.lr_scheduler.StepLR(optimizer, 1)
    optimizer.step()
    listed = [
        (torch, "_C _fused_adam_ _fused_adamw_ _foreach_add_ _inductor _functorch _ops"),
        (torch._C, "_DisableAutocast _is_any_autocast_enabled _dispatch_tls_is_dispatch_key_excluded _dynamo"),
        (torch.utils, "_pytree _python_dispatch"),
        (torch.utils._python_dispatch, "_disable_current_modes"),
        (aten, "_index_put_impl_ _cudnn_rnn"),
        (aten.add.Tensor, "_schema"),
        (torch.ones(1), "_version _backward_hooks _post_accumulate_grad_hooks"),
        (nn.GRU(1, 1), "_modules _parameters _buffers _call_impl _flat_weights _flat_weight_refs"),
        (nn.modules.module, " ".join(hooks)),
        (optimizer, "_optimizer_step_pre_hooks _optimizer_step_post_hooks _opt_called"),
        (every_optimizer, "_global_optimizer_pre_hooks _global_optimizer_post_hooks"),
        (rl.MLP(1, 1), "_reshape_out"),
        (rl.MultiAgentMLP(1, 1, 2, centralized=False, share_params=True), "_empty_net"),
        (TensorDict(), "_tensordict _cache"),
        (
            SimpleNamespace(**dict.fromkeys(nn.parallel.DistributedDataParallel.__init__.__code__.co_names)),
            "_comm_hooks",
        ),
    ]
    return {name: owner for owner, names in listed for name in names.split()}


@pytest.mark.skipif(not COMPILED_STEP.is_present, reason=f"needs {COMPILED_STEP.needs}")
def test_the_names_in_direct_and_compiled_exist():
    """What they do is tested by comparing the short cuts and the graphs with the ordinary calls."""
    known, used = owners(), {name for path in FENCED for name in foreign_names(path)}
    assert not used - known.keys()
    assert not [name for name, owner in known.items() if not hasattr(owner, name)]
