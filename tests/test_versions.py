"""The committed sets of versions agree with pyproject.toml. If not, run `.ci/lock`."""

import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

ROOT = Path(__file__).parent.parent
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]


def specifiers(lines, python):
    platform = {"python_version": python, "python_full_version": f"{python}.1", "sys_platform": "linux"}
    requirements = (Requirement(line) for line in lines if not line.startswith(("#", "flax-zoo")))
    return {canonicalize_name(r.name): r.specifier for r in requirements if not r.marker or r.marker.evaluate(platform)}


def required(python, *extras):
    optional = [line for extra in extras for line in PROJECT["optional-dependencies"][extra]]
    return specifiers([*PROJECT["dependencies"], *optional], python)


def pins(file, python):
    found = specifiers((ROOT / file).read_text().splitlines(), python)
    return {name: Version(str(pin).removeprefix("==")) for name, pin in found.items()}


@pytest.mark.parametrize("python", ["3.11", "3.12", "3.13"])
def test_every_requirement_has_a_tested_version(python):
    tested = pins("constraints.txt", python)
    wanted = required(python, "video", "json", "notebooks", "reference", "tables", "serve", "eval", "test", "lint")
    assert [name for name, allowed in wanted.items() if name not in tested or tested[name] not in allowed] == []


def test_the_lowest_versions_are_the_lower_bounds():
    def bounds(python):
        wanted = required(python, "video", "json", "tables", "serve")
        return {name: Version(s.version) for name, allowed in wanted.items() for s in allowed if s.operator == ">="}

    assert bounds("3.11").items() <= pins(".ci/lowest.txt", "3.11").items()
    assert bounds("3.12")["flax"] == pins(".ci/lowest.txt", "3.12")["flax"]


@pytest.mark.parametrize(
    ("python", "name", "version"),
    [
        ("3.12", "jax", "0.12.2"),
        ("3.12", "flax", "0.12.8"),
        ("3.12", "flax", "0.12.9"),
        ("3.11", "optax", "0.2.7"),
        ("3.11", "orbax-checkpoint", "0.11.0"),
        ("3.11", "av", "14.0.1"),
    ],
)
def test_releases_that_are_known_to_fail_are_excluded(python, name, version):
    assert version not in required(python, "video")[name]
