"""Skips, with the reason, what needs a newer torch, torchrl or tensordict than the installed one."""

import importlib
import re

import pytest
from torchrl.collectors import Collector


def _numbers(version):
    return [int(number) for number in re.findall(r"\d+", version)[:2]]


def has(requirement):
    """Say whether a package such as "torchrl 0.13" is installed in that version or a later one."""
    package, version = requirement.split()
    return _numbers(importlib.import_module(package).__version__) >= _numbers(version)


def needs(requirement, what):
    """Return a mark for a test."""
    return pytest.mark.skipif(not has(requirement), reason=f"{what} needs {requirement}")


def require(requirement, what):
    """Skip the test that is running."""
    if not has(requirement):
        pytest.skip(f"{what} needs {requirement}")


def _since(requirement, module, name):
    """Return a class; or, where it is missing, a function of its name that skips the test that calls it."""
    if has(requirement):
        return getattr(importlib.import_module(module), name)

    def missing(*args, **kwargs):
        require(requirement, name)

    missing.__name__ = name
    return missing


NextStateReconstructor = _since("torchrl 0.13", "torchrl.envs.transforms", "NextStateReconstructor")
PopArtValueNorm = _since("torchrl 0.13", "torchrl.modules", "PopArtValueNorm")
RunningValueNorm = _since("torchrl 0.13", "torchrl.modules", "RunningValueNorm")
PercentileValueNorm = _since("torchrl 0.14", "torchrl.modules", "PercentileValueNorm")


def collector(env, policy, compact_obs=False, **options):
    """Return a collector that adds no transforms to the environment, which the older ones never do."""
    if compact_obs:
        require("torchrl 0.13", "compact_obs")
    newer = {"auto_register_policy_transforms": False, "compact_obs": compact_obs} if has("torchrl 0.13") else {}
    return Collector(env, policy, **newer, **options)
