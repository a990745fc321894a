"""MPO on sequences, fed by slow actor processes through torchrl's rate-limited replay buffer.

python examples/mpo_async.py [actors=2 startup_seconds=3 step_seconds=0.002 samples_per_insert=64 ...]

The learner waits for the minimum fill, and then for its share of data. The actors wait when they are ahead.
"""

import math
import multiprocessing
import pickle
import signal
import sys
import time
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait

import torch
from harness import Run, Trial, UsageError, episode_return, launch, option, parts
from mpo import Shared, make_learner, sequences
from torchrl.data import LazyTensorStorage, RateLimitedReplayBuffer


@dataclass
class Config(Shared):
    actors: int = option(2, 1, 64)
    startup_seconds: float = option(3.0, 0)
    step_seconds: float = option(0.002, 0)
    frames_per_message: int = option(100, 1, 100_000)
    min_sequences: int = option(200, 1, 10**6)
    samples_per_insert: float = option(128.0, 0.01)
    iterations: int = option(60, 1)
    updates: int = option(200, 1)


def act(config: Config, index: int, pipe: Connection) -> None:
    """Answer each set of weights with a batch. A closed pipe, as when the learner dies, ends the process."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The learner decides when to stop.
    torch.set_num_threads(1)
    torch.manual_seed(config.seed + 2 + index)
    time.sleep(config.startup_seconds)
    env = parts.gym_env(config.env, config.seed + 2 + index)
    policy = parts.squashed_gaussian_actor(env, 64)
    batches = iter(parts.collect(env, policy, config.frames_per_message))
    try:
        while True:
            policy.load_state_dict(pickle.loads(pipe.recv_bytes()))
            time.sleep(config.step_seconds * config.frames_per_message)
            pipe.send_bytes(pickle.dumps(next(batches).clone()))
    except (EOFError, ConnectionError):
        pass


class Actors:
    """Each actor has a pipe of its own, and no lock is shared, so a killed one cannot block the others."""

    def __init__(self, config: Config, policy: torch.nn.Module) -> None:
        context, self.policy, self.members = multiprocessing.get_context("spawn"), policy, {}
        for index in range(config.actors):
            ours, theirs = context.Pipe()
            process = context.Process(target=act, args=(config, index, theirs), name=f"actor {index}", daemon=True)
            process.start()
            theirs.close()
            self.members[ours] = process
            print(f"Started {process.name} (pid {process.pid}).", flush=True)
        self.idle = list(self.members)

    def receive(self, timeout: float) -> list:
        """Return at most one batch, and set idle actors to work with the present weights."""
        self.check()
        pipe = None
        try:
            while self.idle:
                pipe = self.idle.pop()
                pipe.send_bytes(pickle.dumps(self.policy.state_dict()))
            ready = wait(list(self.members), timeout)
            if not ready:
                return []
            pipe = ready[0]
            self.members[pipe] = self.members.pop(pipe)  # To the back, so that the actors take turns.
            self.idle.append(pipe)
            return [pickle.loads(pipe.recv_bytes())]
        except (EOFError, ConnectionError):
            self.members[pipe].join(5)
            self.check()
            raise

    def check(self) -> None:
        for process in self.members.values():
            if not process.is_alive():
                raise ChildProcessError(f"{process.name} (pid {process.pid}) died with exit code {process.exitcode}")

    def stop(self) -> None:
        for process in self.members.values():
            process.kill()
            process.join()


def train(config: Config) -> None:
    if config.frames_per_message < config.sequence_length:
        raise UsageError(f"frames_per_message is {config.frames_per_message}. Valid: sequence_length or more.")
    env = parts.gym_env(config.env, config.seed + 1)
    learner = make_learner(config, env)
    buffer = RateLimitedReplayBuffer(
        storage=LazyTensorStorage(max(25_000, config.min_sequences)),
        batch_size=config.batch_size,
        samples_per_insert=config.samples_per_insert,
    )
    run = Run(
        config, learner, config.iterations, Trial(env, learner.loss.actor_network, steps=1000, episodes=5), buffer
    )
    while buffer.can_sample():  # A resumed run has had its share of the restored rows.
        buffer.sample()
    actors = Actors(config, learner.loss.actor_network)
    iterations = iter(run)
    try:
        for _ in iterations:
            arrived, metrics, announced, goal = [], {}, -math.inf, learner.steps + config.updates
            while learner.steps < goal and not run.interrupted:
                actors.check()
                if len(buffer) >= config.min_sequences and buffer.can_sample():
                    metrics = learner.step(buffer.sample())
                    continue
                if len(buffer) < config.min_sequences and time.monotonic() - announced > 2:
                    announced = time.monotonic()
                    run.say(f"Waiting for the actors: {len(buffer)} of {config.min_sequences} sequences.")
                for batch in actors.receive(timeout=0.2):  # Only a learner with no budget left takes data in.
                    run.check(batch)
                    buffer.extend(sequences(batch, config.sequence_length))
                    arrived.append(batch)
            returns = episode_return(torch.cat(arrived)) if arrived else math.nan
            ratio = buffer.stats()["samples_per_insert"]
            run.log(sum(map(len, arrived)), metrics, returns, samples_per_insert=ratio, **run.evaluate(every=20))
    except ChildProcessError as error:
        iterations.close()  # Saves.
        sys.exit(f"Error: {error}. The checkpoint is saved: continue with resume={run.folder}")
    finally:
        actors.stop()


if __name__ == "__main__":
    launch(Config, train)
