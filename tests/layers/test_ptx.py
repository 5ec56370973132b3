"""The PTX that registers write, which the emulator of the kernels passes over."""

import re

import numpy as np
import pytest

from zoo.layers.kernels.threads.machine import Machine
from zoo.layers.kernels.threads.registers import ADDRESS, INT, Assembly

INSTRUCTIONS = {
    "mov.u32": lambda x: x,
    "mov.s32": lambda x: x,
    "add.s32": lambda x, y: x + y,
    "sub.s32": lambda x, y: x - y,
    "mul.lo.s32": lambda x, y: x * y,
    "mul.hi.u32": lambda x, y: x * y >> 32,
    "shr.s32": lambda x, y: x >> y,
    "and.b32": lambda x, y: x & y,
    "cvt.u64.u32": lambda x: x,
    "add.s64": lambda x, y: x + y,
    "mul.lo.s64": lambda x, y: x * y,
    "mad.wide.u32": lambda x, y, z: x * y + z,
    "setp.lt.s32": lambda x, y: x < y,
}


def results_of(assembly, registers, given):
    values, at = {"%tid.x": 0, "%ctaid.x": 0, **given}, 0
    while at < len(assembly.lines):
        line, at = assembly.lines[at], at + 1
        if jump := re.fullmatch(r"(?:@!(\w+) )?bra.uni (\w+);", line):
            at = at if jump[1] and values[jump[1]] else assembly.lines.index(f"{jump[2]}:")
        elif not line.startswith(".reg") and not line.endswith(":"):
            name, target, *terms = re.split(r",? ", line.rstrip(";"))
            numbers = [int(term) if term.isdigit() else values[term] for term in terms]
            # ptxas would drop the high bits without a word.
            assert name.endswith("64") or all(number < 2**32 for number in numbers[:2])
            values[target] = INSTRUCTIONS[name](*numbers)
    return [values[register.name] for register in registers]


@pytest.mark.parametrize("divisor", [1, 2, 3, 7, 24, 128, 641, 772, 15_520, 2**20 + 1])
def test_division_is_exact_up_to_the_largest_integer(divisor):
    number = (assembly := Assembly()).declare(INT)
    results = number // divisor, number % divisor
    multiples = [0, 1, (2**31 - 1) // divisor, *np.random.default_rng(0).integers(2**31 // divisor, size=20).tolist()]
    for value in {min(max(one * divisor + step, 0), 2**31 - 1) for one in multiples for step in (-1, 0, 1)}:
        assert results_of(assembly, results, {number.name: value}) == list(divmod(value, divisor))


@pytest.mark.parametrize("count", [0, 1, 5])
@pytest.mark.parametrize("known", [False, True])
def test_a_loops_carry_moves_all_at_once(count, known):
    turns = (assembly := Assembly()).declare(INT)
    last = Machine(assembly).loop(count if known else turns, lambda index, pair: (pair[1], pair[0] + index), (0, 1))
    first, second = 0, 1
    for index in range(count):
        first, second = second, first + index
    assert results_of(assembly, last, {turns.name: count}) == [first, second]


def test_work_is_shared_except_with_a_branch_that_may_not_have_run():
    number = (assembly := Assembly()).declare(INT)
    assert (number + 1).name == (number + 1).name
    Machine(assembly).when(number < 3, lambda: number * 5)
    assert results_of(assembly, [number * 5], {number.name: 7}) == [35]


@pytest.mark.parametrize("stride", [2**32 - 16, 2**32, 2**33 + 16])
def test_a_row_may_have_gigabytes(stride):
    start, row = (assembly := Assembly()).declare(ADDRESS), assembly.declare(INT)
    address = Machine(assembly).advance(start, row, stride)
    assert results_of(assembly, [address], {start.name: 2**40, row.name: 3}) == [2**40 + 3 * stride]
