"""Tiny networks of many kinds. Each trunk turns ``[runs, steps, inputs]`` into ``WIDTH`` features."""

import functools
import io
import warnings
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from tensordict import TensorDict
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.utils.checkpoint import checkpoint
from torchrl import modules as rl

WIDTH = 6


class Net(nn.Module):
    """Named parts, and a function of the module and its inputs."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, *inputs):
        return self.function(self, *inputs)


class Rows(nn.Sequential):
    """Gives its layers one batch dimension."""

    def forward(self, x):
        return super().forward(x.flatten(0, -2)).unflatten(0, x.shape[:-1])


def linear(n=WIDTH):
    return nn.Linear(n, WIDTH)


def around(n, *layers):
    return nn.Sequential(linear(n), *layers, nn.Tanh())


def tokens(n, layer):
    """Three tokens of two features in each step."""
    return Rows(linear(n), nn.Unflatten(1, (3, 2)), layer, nn.Flatten())


def outputs_of(rnn):
    return Net(lambda m, x: m.rnn(x)[0], rnn=rnn)


def encoder_layer(width):
    return nn.TransformerEncoderLayer(width, 2, 4, dropout=0.0, batch_first=True)


def cnn(n):
    layers = nn.Conv2d(1, 2, 2), nn.ReLU(), nn.MaxPool2d(2, 1), nn.Flatten(), linear(8)
    return Rows(nn.Linear(n, 16), nn.Unflatten(1, (1, 4, 4)), *layers)


def graph(n):
    def gather(m, x):
        return x.index_add(1, m.edges[1], m.message(x[:, m.edges[0]]).tanh())

    return tokens(n, Net(gather, message=nn.Linear(2, 2), edges=nn.Buffer(torch.randint(3, (2, 5)))))


def transformer(n):
    def attend(m, x):
        steps = x.shape[1]
        future = torch.ones(steps, steps, dtype=torch.bool).triu(1)
        return m.layer(x + m.places.weight[:steps], future)

    return around(n, Net(attend, layer=encoder_layer(WIDTH), places=nn.Embedding(12, WIDTH)))


def causal_convolution(n):
    return Net(lambda m, x: m.conv(F.pad(x.mT, (2, 0))).mT.tanh(), conv=nn.Conv1d(n, WIDTH, 3))


def cell_loop(n):
    def loop(m, x):
        states = [x.new_zeros(len(x), WIDTH)]
        for one in x.unbind(1):
            states.append(m.cell(one, states[-1]))
        return torch.stack(states[1:], 1)

    return Net(loop, cell=nn.GRUCell(n, WIDTH))


def reader(n, packed=False):
    """Adds what a GRU makes of an instruction, in which token 0 is padding."""

    def read(m, x, instruction):
        words = instruction.flatten(0, -2)
        embedded = m.table(words)
        if packed:
            embedded = nn.utils.rnn.pack_padded_sequence(embedded, (words > 0).sum(1), True, False)
        return m.body(x) + m.gru(embedded)[1][0].unflatten(0, x.shape[:-1])

    return Net(read, body=linear(n), table=nn.Embedding(5, 2), gru=nn.GRU(2, WIDTH, batch_first=True))


def reader_and_cell(n, key, packed=False):
    def remember(m, x, instruction, h):
        x = m.reader(x, instruction)
        h = torch.zeros_like(x) if h is None else h
        return (m.cell(x.flatten(0, -2), h.flatten(0, -2)).view_as(x),) * 2

    net = Net(remember, reader=reader(n, packed), cell=nn.GRUCell(WIDTH, WIDTH))
    return TensorDictModule(net, [key, "instruction", "h"], ["features", ("next", "h")])


def changed(change):
    """A trunk whose first layer went through ``change``."""

    def make(n):
        trunk = around(n)
        with warnings.catch_warnings(action="ignore"):  # Hook-based weight norm is deprecated, and widely used.
            change(trunk[0])
        return trunk

    return make


def hook(layer):
    layer.register_forward_pre_hook(lambda _, inputs: inputs[0].sin())
    layer.register_forward_hook(lambda module, _, output: output * module.bias)


def closure(n):
    net = Net(lambda m, x: m.f(x), body=around(n))
    net.f = lambda x: net.body(x)
    return net


def aliased(bind):
    """A trunk that reaches its weight through what ``bind`` makes of the tensor itself."""

    def make(n):
        net = Net(lambda m, x: m.use(m, x).tanh(), weight=nn.Parameter(torch.randn(WIDTH, n, dtype=torch.float64)))
        net.use = bind(net, net.weight)
        return net

    return make


def in_containers(net, weight):
    net.table = {"layers": [(weight, None)]}
    return lambda m, x: F.linear(x, *m.table["layers"][0])


def as_a_view(net, weight):
    net.transposed = weight.T
    return lambda m, x: x @ m.transposed


def in_a_hook(net, weight):
    net.register_forward_hook(lambda _, inputs, output: output + F.linear(inputs[0], weight))
    return lambda m, x: F.linear(x, m.weight)


@dataclass
class Holder:
    weight: torch.Tensor


def in_a_dataclass(net, weight):
    net.holder = Holder(weight)
    return lambda m, x: F.linear(x, m.holder.weight)


WEIGHTS = []


def in_a_global(net, weight):
    net.place = len(WEIGHTS)
    WEIGHTS.append(weight)
    return lambda m, x: F.linear(x, WEIGHTS[m.place])


def bound_method(n):
    net = Net(lambda m, x: m.encode(x), body=around(n))
    net.encode = net.body.forward
    return net


class Closing(nn.Sequential):
    """Releases a resource when it is deleted, as an environment does."""

    def __init__(self, *layers):
        super().__init__(*layers)
        self.resource = io.StringIO()

    def forward(self, x):
        assert not self.resource.closed
        return super().forward(x)

    def __del__(self):
        self.resource.close()


def fixed_transformer(n, length=None):
    """With a ``length`` its table of positions takes just that many steps. The formulas need any number."""

    def attend(m, x):
        x = x + (m.places if length else m.places[: x.shape[1]])
        return m.layer(x, torch.ones(x.shape[1], x.shape[1], dtype=torch.bool).triu(1))

    return around(n, Net(attend, layer=encoder_layer(WIDTH), places=nn.Parameter(torch.randn(length or 5, WIDTH))))


def faint_memory(n):
    return around(n, Net(lambda m, x: x + 1e-4 * m.rnn(x)[0], rnn=nn.GRU(WIDTH, WIDTH, batch_first=True)))


def lagged(n, lag):
    return Net(lambda m, x: m.conv(F.pad(x.mT, (lag, 0))).mT, conv=nn.Conv1d(n, WIDTH, 2, dilation=lag))


def mixing_hook(n):
    trunk = around(n)
    trunk[0].register_forward_hook(lambda *call: call[2].cumsum(-2))
    return trunk


def cell_with_state(n, key):
    """Takes any leading dimensions, and treats each row as one step from its own state."""

    def remember(m, x, h):
        h = m.cell(x.flatten(0, -2), None if h is None else h.flatten(0, -2)).unflatten(0, x.shape[:-1])
        return h, h

    return TensorDictModule(Net(remember, cell=nn.GRUCell(n, WIDTH)), [key, "h"], ["features", ("next", "h")])


def compiled_forward(n):
    net = Net(lambda m, x: m.body(x).tanh(), body=linear(n))
    net.forward = torch.compile(net.forward, backend="eager")
    return net


def scripted(n):
    with warnings.catch_warnings(action="ignore"):
        return torch.jit.script(around(n))


def checkpointed(n, reentrant=False):
    return around(n, Net(lambda m, x: checkpoint(m.body, x, use_reentrant=reentrant), body=around(WIDTH)))


def tied(n):
    trunk = around(n, linear(), nn.Tanh(), linear())
    trunk[3].weight = trunk[1].weight
    return trunk


def agents(**options):
    def make(n):
        team = rl.MultiAgentMLP(2, 2, 3, num_cells=[3], **options)
        return around(n, nn.Unflatten(-1, (3, 2)), team, nn.Flatten(-2))

    return make


def experts(n):
    def route(m, x):
        weight, chosen = m.gate(x).softmax(-1).max(-1, keepdim=True)
        return weight * torch.where(chosen == 0, m.experts[0](x), m.experts[1](x))

    return Net(route, gate=nn.Linear(n, 2), experts=nn.ModuleList([around(n), around(n)]))


def spectral(m, x):
    return torch.fft.irfft(torch.fft.rfft(x) * m.modes, WIDTH)


@dataclass
class Kind:
    """``make`` takes the number of inputs; with ``keyed`` also their key, and returns a TensorDict module."""

    make: Callable
    over_time: bool = False
    keyed: bool = False
    reads: tuple = ()

    def network(self, reads, outputs, writes, last=None):
        """Return a float64 network from "observation", and "action" if it ``reads`` that too, to ``writes``."""
        head = nn.Sequential(nn.Linear(WIDTH, outputs), *([] if last is None else [last]))
        n, key, before = 3, "observation", []
        if "action" in reads:
            n, key, before = 4, "pair", [TensorDictModule(rl.MLP(5, 4, num_cells=[]), reads, ["pair"])]
        if not (self.keyed or self.reads or before):
            return TensorDictModule(nn.Sequential(self.make(n), head), [key], writes).double()
        trunk = self.make(n, key) if self.keyed else TensorDictModule(self.make(n), [key, *self.reads], ["features"])
        return TensorDictSequential(*before, trunk, TensorDictModule(head, ["features"], writes)).double()


KINDS = {
    "mlp": Kind(lambda n: rl.MLP(n, WIDTH, num_cells=[4], activation_class=nn.ReLU)),
    "cnn": Kind(cnn),
    "attention": Kind(lambda n: tokens(n, encoder_layer(2))),
    "graph": Kind(graph),
    "experts": Kind(experts),
    "complex": Kind(lambda n: around(n, Net(spectral, modes=nn.Parameter(torch.randn(4, dtype=torch.complex128))))),
    "transformer over time": Kind(transformer, True),
    "convolution over time": Kind(causal_convolution, True),
    "lstm over time": Kind(lambda n: outputs_of(nn.LSTM(n, WIDTH, 2, batch_first=True)), True),
    "cell over time": Kind(cell_loop, True),
    "LSTMModule": Kind(lambda n, key: rl.LSTMModule(n, WIDTH, in_key=key, out_key="features"), True, True),
    "GRUModule": Kind(lambda n, key: rl.GRUModule(n, WIDTH, in_key=key, out_key="features"), True, True),
    "transformer with a short table": Kind(fixed_transformer, True),
    "faint memory": Kind(faint_memory, True),
    "lag": Kind(lambda n: lagged(n, 3), True),
    "memory in a hook": Kind(mixing_hook, True),
    "cell with a state": Kind(cell_with_state, True, True),
    "gru over tokens": Kind(reader, reads=("instruction",)),
    "gru over tokens, and a memory cell": Kind(reader_and_cell, True, True),
    "bidirectional": Kind(lambda n: tokens(n, outputs_of(nn.LSTM(2, 1, batch_first=True, bidirectional=True)))),
    "noisy weights": Kind(lambda n: around(n, rl.NoisyLinear(WIDTH, WIDTH, std_init=0.5))),
    "noisy features": Kind(lambda n: around(n, Net(lambda _, x: x + torch.randn_like(x)))),
    "batch norm": Kind(lambda n: Rows(linear(n), nn.BatchNorm1d(WIDTH), nn.Tanh())),
    "frozen batch norm": Kind(lambda n: Rows(linear(n), nn.BatchNorm1d(WIDTH).eval(), nn.Tanh())),
    "layer norm": Kind(lambda n: around(n, nn.LayerNorm(WIDTH))),
    "weight norm": Kind(changed(parametrizations.weight_norm)),
    "weight norm by hook": Kind(changed(nn.utils.weight_norm)),
    # In training each call moves the singular vectors, so the number of calls would matter.
    "spectral norm": Kind(changed(lambda layer: parametrizations.spectral_norm(layer).eval())),
    "spectral norm by hook": Kind(changed(lambda layer: nn.utils.spectral_norm(layer).eval())),
    "pruned": Kind(changed(lambda layer: prune.random_unstructured(layer, "weight", 0.4))),
    "hooked": Kind(changed(hook)),
    "closure": Kind(closure),
    "weight in containers": Kind(aliased(in_containers)),
    "method as an attribute": Kind(bound_method),
    "finaliser": Kind(lambda n: Closing(linear(n), nn.Tanh())),
    "compiled": Kind(lambda n: torch.compile(around(n), backend="eager")),
    "compiled forward": Kind(compiled_forward),
    "scripted": Kind(scripted),
    "checkpointed": Kind(checkpointed),
    "lazy": Kind(lambda n: nn.Sequential(nn.LazyLinear(WIDTH), nn.Tanh())),
    "tied weights": Kind(tied),
    "repeated layer": Kind(lambda n: around(n, *[linear(), nn.Tanh()] * 2)),
    "agents": Kind(agents(centralized=False, share_params=False)),
    "agents with plain parameters": Kind(agents(centralized=True, share_params=False, use_td_params=False)),
}
# These hold a weight itself, so they can have no target, twin or frozen call.
STRAYS = {
    "weight in a closure": Kind(aliased(lambda _, w: lambda m, x: F.linear(x, w))),
    "weight as a default": Kind(aliased(lambda _, w: lambda m, x, w=w: F.linear(x, w))),
    "weight in a partial": Kind(aliased(lambda _, w: functools.partial(lambda w, m, x: F.linear(x, w), w))),
    "weight as a view": Kind(aliased(as_a_view)),
    "weight in a hook": Kind(aliased(in_a_hook)),
    "weight in a dataclass": Kind(aliased(in_a_dataclass)),
    "weight in a global": Kind(aliased(in_a_global)),
}


def episodes(runs=2, steps=4, discrete=False):
    """One episode in each row. Odd rows end for good, and even ones at a time limit."""
    size, real = (runs, steps), {"dtype": torch.float64}
    visited, words = torch.randn(runs, steps + 1, 3, **real), torch.randint(1, 5, (runs, steps + 1, 3))
    place = torch.arange(steps).expand(size)[..., None]
    done = place == steps - 1
    now = {
        "observation": visited[:, :-1],
        "instruction": words[:, :-1],
        "action": torch.randint(4, size) if discrete else torch.rand(*size, 2, **real) * 1.6 - 0.8,
        "is_init": place == 0,
    }
    ahead = {
        "observation": visited[:, 1:],
        "instruction": words[:, 1:],
        "reward": torch.randn(*size, 1, **real),
        "done": done,
        "terminated": done & (torch.arange(runs) % 2 == 1)[:, None, None],
    }
    return TensorDict({**now, "next": ahead}, size).clone()


def call(network, entries):
    """The ordinary call on whole episodes. A network with a state "h" takes one step at a time."""
    data = entries.select("observation", "instruction", "action", strict=False)
    data["is_init"] = (torch.arange(data.shape[1]) == 0).expand(data.shape)[..., None]
    with rl.set_recurrent_mode(True):
        if "h" not in network.in_keys:
            return network(data)
        steps = []
        for one in data.unbind(1):
            steps.append(network(one.set("h", steps[-1]["next", "h"]) if steps else one))
        return torch.stack([one.exclude("h") for one in steps], 1)


def after(network, history, entries, ahead):
    """Call on each step of ``entries``, put in place of that step of ``history``, or ``ahead`` of it."""
    keys = [key for key in ("observation", "instruction", "action") if key in network.in_keys]
    history, entries = history.select(*keys), entries.select(*keys)
    runs = [torch.cat([history[:, : t + ahead], entries[:, t : t + 1]], 1) for t in range(history.shape[1])]
    return torch.stack([call(network, run)[:, -1] for run in runs], 1)
