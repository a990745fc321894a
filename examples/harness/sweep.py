"""Runs algorithms and seeds side by side, each in a folder of its own, and goes on where it was stopped."""

from __future__ import annotations

import json
import re
import shlex
import signal
import subprocess
import sys
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from harness.options import UsageError, choose_from
from harness.stored import CHECKPOINT, ENTRY, extra_of

EXAMPLES = Path(__file__).resolve().parents[1]
# A sweep's own --config-name takes the place of these files, and the option still chooses the algorithm.
BASELINES = {
    "iql": "episodic_q --config-name=epymarl_iql loss.algorithm=iql",
    "vdn": "episodic_q --config-name=epymarl_vdn loss.algorithm=vdn",
    "qmix": "episodic_q loss.algorithm=qmix",
    "ippo": "episodic_ppo --config-name=epymarl_ippo model.centralised_critic=false",
    "mappo": "episodic_ppo model.centralised_critic=true",
}
LENGTHS = ("collector.frames=", "collector.n_iters=", "iterations=", "eval.stop_at=")  # These may change between calls.
LOG, DONE = "log.txt", "done.json"


@dataclass
class Job:
    command: list[str]
    seed: int
    folder: Path

    @property
    def is_done(self) -> bool:
        done = self.folder / DONE
        is_same = done.exists() and done.read_text(encoding="utf-8") == json.dumps(self.command)
        return is_same and extra_of(self.folder / CHECKPOINT).get("finished", False)

    def run(self) -> int:
        place = json.dumps(str(self.folder), ensure_ascii=False)
        script, *options = self.command
        resume = [f"resume={place}"] if (self.folder / CHECKPOINT).exists() else []
        arguments = [sys.executable, _script(script), *options, f"seed={self.seed}", f"hydra.run.dir={place}", *resume]
        self.folder.mkdir(exist_ok=True)
        with open(self.folder / LOG, "ab") as log:
            code = subprocess.run(arguments, stdout=log, stderr=log).returncode
        if not code:
            (self.folder / DONE).write_text(json.dumps(self.command), encoding="utf-8")
        return code


def _script(name: str) -> Path:
    scripts = {path.stem: path for path in sorted(EXAMPLES.rglob("*.py")) if "launch(Config" in path.read_text("utf-8")}
    scripts.pop(Path(__file__).stem, None)
    found = Path(name) if name.endswith(".py") and Path(name).is_file() else scripts.get(name.removesuffix(".py"))
    if found is None:
        raise UsageError(f"There is no algorithm {name}. {choose_from(name, [*BASELINES, *scripts])}")
    return found


def _entry(text: str, options: Sequence[str]) -> tuple[str, list[str]]:
    """Return an algorithm's name and its command. Its own options come last, and so win."""
    name, *own = shlex.split(re.sub(r"(--config-name|-cn) +", "--config-name=", text))
    script, *usual = BASELINES[name].split() if name in BASELINES else [name]
    _script(script)
    settings = {one.lstrip("+").partition("=")[0]: one for one in (*usual, *options, *own)}
    if fixed := {"seed", "resume", "command", "hydra.run.dir", "-m", "--multirun"} & settings.keys():
        raise UsageError(f"A sweep sets {fixed.pop()} itself. Leave it out, and pass --seeds for the seeds.")
    label = re.sub(r"[^\w.=+-]+", "_", " ".join([Path(name).stem, *own]))
    return label, [script, *settings.values()]


def _claim(place: Path, command: list[str]) -> None:
    """Refuse to go on with another experiment's runs."""
    fixed, record = sorted(one for one in command if not one.startswith(LENGTHS)), place / ENTRY
    if any(place.glob(f"*/{CHECKPOINT}")):
        before = json.loads(record.read_text(encoding="utf-8")) if record.exists() else []
        if before != fixed:
            raise UsageError(
                f"{place} holds runs that differ in: {' '.join(sorted({*before} ^ {*fixed}))}. Name a new folder."
            )
        return
    place.mkdir(parents=True, exist_ok=True)
    record.write_text(json.dumps(fixed), encoding="utf-8")


def sweep(folder: Path, algorithms: Sequence[str], seeds: Sequence[int], options: Sequence[str], jobs: int) -> None:
    """Finish ``folder/<algorithm>/seed_<n>`` for each algorithm and seed, ``jobs`` at a time."""
    entries = dict(_entry(text, options) for text in algorithms)
    if jobs < 1 or len(entries) < len(algorithms) or len(set(seeds)) < len(seeds):
        raise UsageError("Pass 1 or more --jobs, and each algorithm and each seed once.")
    for name, command in entries.items():
        _claim(folder / name, command)
    every = [
        Job(one, seed, folder.resolve() / name / f"seed_{seed}") for seed in seeds for name, one in entries.items()
    ]
    waiting, stopped = [job for job in every if not job.is_done], threading.Event()
    print(f"{len(every) - len(waiting)} of {len(every)} runs are done. Each one's output is in its {LOG}.", flush=True)

    def finish(job: Job) -> bool:
        if stopped.is_set():
            return False
        code, log = job.run(), job.folder / LOG
        last = log.read_text(encoding="utf-8", errors="replace").strip().splitlines()[-1:]
        print(f"{job.folder.parent.name}, seed {job.seed}{', stopped' * bool(code)}: {''.join(last)}", flush=True)
        return not code

    # Ctrl-C reaches the runs too, which save and end.
    previous = signal.signal(signal.SIGINT, lambda *_: stopped.set())
    with ThreadPoolExecutor(jobs) as pool:
        unfinished = list(pool.map(finish, waiting)).count(False)
    signal.signal(signal.SIGINT, previous)
    if unfinished:
        raise UsageError(f"{unfinished} of {len(every)} runs are unfinished. The same command goes on with them.")
