"""Every name, argument, flag and `params` path that release 5896f11 offered is still there. More may be added."""

import json
from pathlib import Path

import pytest

import zoo
from tests.release import interface, programs

OFFERED = json.loads(Path(__file__).with_name("interface.json").read_text())


def offered(kind):
    found = {key.partition(" ")[2]: value for key, value in OFFERED.items() if key.startswith(f"{kind} ")}
    assert found
    return found


def lost_arguments(then, now):
    """A call that was valid must bind as it did."""
    by_name = {name: (kind, default) for name, kind, default in now}
    kinds, lost = {kind for _, kind, _ in now}, []
    for place, (name, kind, default) in enumerate(then):
        if kind.startswith("var_"):
            is_kept = kind in kinds
        elif kind == "keyword_only":
            is_kept = name in by_name and default in (None, by_name[name][1])
        else:
            is_kept = place < len(now) and now[place][:2] == [name, kind] and default in (None, now[place][2])
        lost += [] if is_kept else [name]
    known = {name for name, _, _ in then}
    required = [name for name, kind, default in now if default is None and not kind.startswith("var_")]
    return lost + [name for name in required if name not in known]


def test_the_comparison_of_arguments_sees_each_kind_of_break():
    def lost(function):
        return lost_arguments(interface.arguments(lambda a, b=1, *, c=2: 0), interface.arguments(function))

    assert lost(lambda a, b=1, d=0, *, c=2, e=0: 0) == []
    assert lost(lambda a, d=0, b=1, *, c=2: 0) == lost(lambda a, b=2, *, c=2: 0) == ["b"]
    assert lost(lambda a, b=1: 0) == ["c"] and lost(lambda a, b=1, *, c=2, e: 0) == ["e"]


def test_names_and_arguments():
    objects, lost = interface.objects(), {}
    for name, arguments in offered("name").items():
        found = interface.find(name, objects)
        if arguments is not None and (missing := lost_arguments(arguments, interface.arguments(found))):
            lost[name] = missing
    assert not lost


def test_errors_keep_their_bases():
    for name, bases in offered("bases").items():
        assert set(bases) <= {base.__name__ for base in getattr(zoo, name).__mro__}


def test_commands_and_flags():
    commands = programs.plain(interface.commands())
    for name, then in offered("command").items():
        now = commands[name]
        assert now["positionals"] == then["positionals"], name
        for flag, facts in then["flags"].items():
            choices = now["flags"][flag]["choices"]
            assert now["flags"][flag] | {"choices": None} == facts | {"choices": None}, f"{name} {flag}"
            assert choices is None or set(facts["choices"]) <= set(choices), f"{name} {flag}"
        assert not [flag for flag, facts in now["flags"].items() if facts["required"] and flag not in then["flags"]]


@pytest.mark.parametrize("folder", offered("params"))
def test_paths_and_shapes_of_params(folder):
    assert interface.params_paths(programs.load(folder).params) == offered("params")[folder]


@pytest.mark.parametrize("preset", offered("preset"))
def test_presets(preset):
    assert interface.preset_paths(preset) == offered("preset")[preset]
