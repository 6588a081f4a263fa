"""Edits that seed a generator. Each function yields the edits to try, best first.

A constant seed is right only where it is used once. Where a line runs again and again, each seed is drawn from a
generator that the script has seeded, so that the draws still differ from one another.
"""

from __future__ import annotations

import ast
import contextlib
import itertools
from collections.abc import Iterator
from typing import NamedTuple

from samerun.callsite import Site
from samerun.causes.entropy import INSIDE
from samerun.causes.generators import FORKED
from samerun.diagnose.check.fixes.facts import Facts
from samerun.diagnose.check.fixes.source import (
    LOOPS,
    CannotEditError,
    Edit,
    PythonFile,
    Replacement,
    binds,
    name_of,
    new_seed,
)
from samerun.record.events import SEEDED_LATE
from samerun.record.plan import Source


class _Generator(NamedTuple):
    module: str
    seed: str
    draw: str
    """Code for a new seed, with a field for the module's name."""


# torch comes first, because it gives each worker of a DataLoader a stream of its own in every version.
_GENERATORS = {
    Source.TORCH_RNG: _Generator("torch", "manual_seed", "int({}.randint(2**32, ()))"),
    Source.NUMPY_RNG: _Generator("numpy", "random.seed", "int({}.random.randint(2**31))"),
    Source.PYTHON_RNG: _Generator("random", "seed", "{}.getrandbits(32)"),
    Source.PADDLE_RNG: _Generator("paddle", "seed", "int({}.randint(1, 2**31 - 1))"),
}
_CONSTRUCTORS = (
    "default_rng",
    "Random",
    "RandomState",
    "SeedSequence",
    "PCG64",
    "PCG64DXSM",
    "MT19937",
    "Philox",
    "SFC64",
)
_CLOCKS = ("time", "perf_counter", "monotonic", "process_time", "now", "utcnow", "today", "strftime", "getpid")
_CONVERSIONS = ("int", "float", "round", "abs", "hash", "str")
_FIRST_SEED = 1234


class _Seed(NamedTuple):
    code: str
    imports: tuple[Replacement, ...] = ()


def _is_seed_name(name: str | None) -> bool:
    return name is not None and ("seed" in name.lower() or name == "random_state")


def _seed_argument(file: PythonFile, site: Site) -> ast.expr | None:
    """What the script passes as the seed at this line, if that can be computed again without effects."""
    for call in file.calls_at(site.line):
        if _is_seed_name(name_of(call)) and call.args:
            is_plain = not any(
                isinstance(node, ast.Call | ast.NamedExpr | ast.Starred) for node in ast.walk(call.args[0])
            )
            return call.args[0] if is_plain else None
    return None


def _may_be_left_out(file: PythonFile, argument: ast.expr, node: ast.AST) -> bool:
    """Under `if args.seed is not None:`, the variable holds a seed in this run, and may hold none in the next."""
    conditions = {each for each in file.blocks_around(argument) if isinstance(each, ast.If | ast.IfExp | ast.BoolOp)}
    return not conditions.issubset(file.ancestors(node))


def _scripts_seed(facts: Facts, file: PythonFile, node: ast.AST) -> str | None:
    """A variable that holds the script's own seed at the node, so that a `--seed` option keeps its effect."""
    for site in (each.site for each in facts.earlier_seedings if each.site and facts.sources[each.site.file] is file):
        argument = _seed_argument(file, site)
        if not isinstance(argument, ast.Name | ast.Attribute | ast.Subscript):
            continue
        if not file.is_in_loop(argument) and not _may_be_left_out(file, argument, node):
            scope, root = file.scope(node), ast.unparse(argument).replace("[", ".").partition(".")[0]
            is_shadowed = binds(scope, root) or any(getattr(each, "arg", None) == root for each in ast.walk(scope))
            if file.scope(argument) is scope or (file.scope(argument) is file.tree and not is_shadowed):
                return file.code(argument)
    return None


def _constant(facts: Facts, file: PythonFile, node: ast.AST) -> _Seed:
    """It differs from the script's own seeds and from those of other edits, or two generators would draw the same."""
    if (own := _scripts_seed(facts, file, node)) is not None:
        code = f"{own} + {_FIRST_SEED + 1000 * facts.number}"
    else:
        used = {each.value for each in ast.walk(file.tree) if isinstance(each, ast.Constant)}
        unused = (seed for seed in itertools.count(_FIRST_SEED, 1000) if seed not in used)
        code = str(next(itertools.islice(unused, facts.number, None)))
    if facts.rank_variable is None:
        return _Seed(code)
    name, imports = file.module("os", node)
    return _Seed(f'{code} + int({name}.environ.get("{facts.rank_variable}", 0))', imports)


def _drawn(facts: Facts, node: ast.AST) -> _Seed | None:
    seeded = {each.source for each in facts.earlier_seedings}
    for source, generator in _GENERATORS.items():
        if source in seeded:
            name, imports = facts.file.module(generator.module, node)
            return _Seed(generator.draw.format(name), imports)
    return None


def _seeds_for(facts: Facts, node: ast.AST) -> list[_Seed]:
    """For an expression on the blamed line."""
    file, drawn = facts.file, _drawn(facts, node)
    fresh = [] if drawn is None else [drawn]
    callers = [(facts.sources[site.file], site.line) for each in facts.at_site[:1] for site in each.callers[:-1]]
    in_loop = file.is_in_loop(node) or any(
        isinstance(statement := caller.statement_at(line), LOOPS) or caller.is_in_loop(statement)
        for caller, line in callers
    )
    # Each rank passes the line, and one call of a library may take entropy several times.
    counts_passes = facts.rank_variable is None and INSIDE not in facts.cause.what("")
    has_repeated = len(facts.at_site) > 1 and (counts_passes or in_loop)
    if has_repeated or (in_loop and not facts.complete):
        return fresh
    # A library may call a function again in a later epoch, which a run that was stopped early has not shown.
    if not facts.complete and getattr(file.scope(node), "name", "__init__") not in ("__init__", "main"):
        return fresh or [_constant(facts, file, node)]
    return [_constant(facts, file, node), *fresh]


def _seeding(source: Source, file: PythonFile, near: ast.stmt, seed: _Seed, *, after: bool = False) -> Edit:
    generator = _GENERATORS[source]
    name, imports = file.module(generator.module, near)
    call = f"{name}.{generator.seed}({new_seed(seed.code)})"
    line = file.insert_after(near, call) if after else file.insert_before(near, call)
    return Edit.of(f"call `{call}` {'after' if after else 'before'} {file.place(near)}", *imports, *seed.imports, line)


def _before_any_repeat(file: PythonFile, statement: ast.stmt, scope: ast.AST) -> ast.stmt:
    """The statement in `scope` before which a line runs once, and ahead of `statement`."""
    for block in itertools.takewhile(lambda each: each is not scope, file.ancestors(statement)):
        is_main_guard = isinstance(block, ast.If) and "__main__" in file.code(block.test)
        if isinstance(block, ast.stmt) and not is_main_guard:
            statement = block
    return statement


def global_generator(facts: Facts) -> Iterator[Edit]:
    source = facts.cause.source
    assert source is not None
    if facts.cause.what("") == FORKED:  # it needs a seed for each task, which only the script can number
        return
    # Beside the script's other seeds. On several ranks that would give them all the draws that now differ.
    for site in [each.site for each in facts.earlier_seedings if each.site and not facts.rank_variable][-1:]:
        with contextlib.suppress(CannotEditError):
            file = facts.sources[site.file]
            if (argument := _seed_argument(file, site)) is not None and not file.is_in_loop(argument):
                yield _seeding(source, file, file.statement_of(argument), _Seed(file.code(argument)), after=True)
    # A draw is seen as the next line begins, so the innermost of its callers is not to be trusted.
    lines = [*(site for each in facts.at_site[:1] for site in each.callers[:-1]), facts.site]
    with contextlib.suppress(CannotEditError):
        yield from _seed_earlier(facts, source, lines)
    file = facts.sources[lines[0].file]
    first = _before_any_repeat(file, file.statement_at(lines[0].line), file.tree)
    yield _seeding(source, file, first, _constant(facts, file, first))


def _seed_earlier(facts: Facts, source: Source, lines: list[Site]) -> Iterator[Edit]:
    """The script seeds too late, from a variable. Use that variable before the draw, if it is known by then."""
    late = next((each.site for each in facts.cause.sightings if each.what == SEEDED_LATE), None)
    if late is None or facts.rank_variable:
        return
    file = facts.sources[late.file]
    if (argument := _seed_argument(file, late)) is None or isinstance(argument, ast.Constant):
        return
    scope = file.scope(argument)
    for site in (site for site in lines if site.file == late.file):
        if file.scope(statement := file.statement_at(site.line)) is scope:
            first = _before_any_repeat(file, statement, scope)
            names = {node.id for node in ast.walk(argument) if isinstance(node, ast.Name)}
            later = (node for node in ast.walk(scope) if isinstance(node, ast.Name) and node.lineno >= first.lineno)
            is_set_later = any(node.id in names and isinstance(node.ctx, ast.Store) for node in later)
            if not is_set_later and not _may_be_left_out(file, argument, first):
                # With the same seed twice, the later draws would repeat the earlier ones.
                code = (
                    file.code(argument)
                    if isinstance(argument, ast.Name | ast.Attribute)
                    else f"({file.code(argument)})"
                )
                yield _seeding(source, file, first, _Seed(f"{code} + {_FIRST_SEED}"))
                return


def _with_seed(file: PythonFile, call: ast.Call, seed: _Seed, keyword: str | None = None) -> Edit:
    """Give a seed to a call that has none, or whose argument was None."""
    given = next((each.value for each in call.keywords if each.arg in (keyword or "seed", "a", "x")), None)
    given = given or (call.args[0] if call.args and keyword is None else None)
    if given is None:
        code = f"{keyword}={new_seed(seed.code)}" if keyword else new_seed(seed.code)
        change = file.add_argument(call, code)
    elif isinstance(given, ast.Constant):
        change = file.replace(given, code := new_seed(seed.code))
    elif isinstance(given, ast.Name | ast.Attribute | ast.Subscript):
        code = f"{new_seed(seed.code)} if {file.code(given)} is None else {file.code(given)}"
        change = file.replace(given, code)
    else:
        raise CannotEditError
    return Edit.of(f"pass `{code}` to `{file.code(call.func)}` at {file.place(call)}", *seed.imports, change)


def _reseeding(facts: Facts, call: ast.Call) -> Iterator[Edit]:
    """For `seed()` without a value."""
    file, statement = facts.file, facts.file.statement_of(call)
    if not isinstance(file.parent(call), ast.Expr):  # `torch.seed()` returns the seed, and `manual_seed` does not
        return
    function = file.code(call.func)
    if facts.cause.what("").startswith(("torch", "paddle")):
        function = function.removesuffix("seed") + "manual_seed"
    if call.args or call.keywords:
        yield from (_with_seed(file, call, seed) for seed in _seeds_for(facts, call))
        return
    siblings = getattr(file.parent(statement), "body", [])
    earlier = siblings[: siblings.index(statement)] if statement in siblings else []
    fixed = [each for each in earlier if any(_is_seed_name(name_of(call)) for call in file.calls_at(each.lineno))]
    if fixed and (drawn := _drawn(facts, fixed[0])) is not None and not binds(file.tree, "next_seed"):
        # The script has set a fixed seed for a while. A seed that was drawn under that one would always be the same.
        keep, use = f"next_seed = {drawn.code}", f"{function}({new_seed('next_seed')})"
        words = f"draw `{keep}` before {file.place(fixed[0])}, and call `{use}` in place of `{file.code(call)}`"
        yield Edit.of(words, *drawn.imports, file.insert_before(fixed[0], keep), file.replace(call, use))
        return
    for seed in _seeds_for(facts, call):
        use = f"{function}({new_seed(seed.code)})"
        yield Edit.of(f"call `{use}` in place of `{file.code(call)}`", *seed.imports, file.replace(call, use))


def _owner_of_generator(facts: Facts, used_at: Site) -> Iterator[Edit]:
    """Seed the object whose method first returned differing values, as in `env.action_space.seed(...)`."""
    file = facts.sources[used_at.file]
    for call in file.calls_at(used_at.line):
        if not isinstance(call.func, ast.Attribute) or not all(map(str.isidentifier, file.code(call.func).split("."))):
            continue
        owner = file.code(call.func.value)
        root = owner.partition(".")[0]
        if not binds(file.tree, root) and root != "self":  # a module
            continue
        built = facts.file.statement_at(facts.site.line)
        targets = [facts.file.code(each) for each in built.targets] if isinstance(built, ast.Assign) else []
        if any(f"{owner}.".startswith(f"{target}.") for target in targets):
            for seed in _seeds_for(facts, built):
                code = f"{owner}.seed({new_seed(seed.code)})"
                line = facts.file.insert_after(built, code)
                yield Edit.of(f"call `{code}` after {facts.file.place(built)}", *seed.imports, line)
        elif not binds(first := _before_any_repeat(file, file.statement_of(call), file.scope(call)), root):
            seed = _constant(facts, file, first)
            code = f"{owner}.seed({new_seed(seed.code)})"
            yield Edit.of(f"call `{code}` before {file.place(first)}", *seed.imports, file.insert_before(first, code))


def entropy(facts: Facts) -> Iterator[Edit]:
    file, line, what = facts.file, facts.site.line, facts.cause.what("")
    if INSIDE in what:
        for function, keyword in dict.fromkeys(tuple(each.value.split()) for each in facts.at_site if each.value):
            for call in file.calls_at(line, function):
                yield from (_with_seed(file, call, seed, keyword) for seed in _seeds_for(facts, call))
        if facts.cause.first_value is not None:
            yield from _owner_of_generator(facts, facts.cause.first_value[0])
        return
    calls = [call for call in file.calls_at(line, "seed", *_CONSTRUCTORS) if not _has_seed(call)]
    for call in calls:
        if name_of(call) == "seed":
            yield from _reseeding(facts, call)
        else:
            yield from (_with_seed(file, call, seed) for seed in _seeds_for(facts, call))


def _has_seed(call: ast.Call) -> bool:
    return bool(call.args) and not isinstance(call.args[0], ast.Name | ast.Attribute | ast.Subscript) and (
        getattr(call.args[0], "value", True) is not None
    )  # fmt: skip


def _seed_around(file: PythonFile, node: ast.expr) -> ast.expr | None:
    """The largest expression around the node that is used as a seed and as nothing else."""
    for parent in file.ancestors(node):
        if isinstance(parent, ast.keyword) and _is_seed_name(parent.arg):
            return node
        if isinstance(parent, ast.Call) and node in parent.args:
            if _is_seed_name(name_of(parent)) or name_of(parent) in _CONSTRUCTORS:
                return node
        elif isinstance(parent, ast.Assign | ast.AnnAssign):
            targets = parent.targets if isinstance(parent, ast.Assign) else [parent.target]
            return node if all(_is_seed_name(name_of(target)) for target in targets) else None
        if not isinstance(parent, ast.expr):
            return None
        node = parent
    return None


def _is_reading(node: ast.AST) -> bool:
    """Whether the expression is made of nothing but the clock or the process id, and constants."""
    if isinstance(node, ast.BinOp):
        sides = (node.left, node.right)
        constants = [not any(isinstance(each, ast.Name) for each in ast.walk(side)) for side in sides]
        return any(map(_is_reading, sides)) and all(
            is_constant or _is_reading(side) for side, is_constant in zip(sides, constants, strict=True)
        )
    if isinstance(node, ast.Call):
        if name_of(node).removesuffix("_ns") in _CLOCKS:
            return True
        return _is_reading(node.args[0] if name_of(node) in _CONVERSIONS and node.args else node.func)
    return isinstance(node, ast.Attribute) and _is_reading(node.value)


def varying_seed(facts: Facts) -> Iterator[Edit]:
    """For a seed from the clock or the process id. A time limit or a schedule has no edit that keeps its meaning."""
    file = facts.file
    readings = [node for node in file.expressions_at(facts.site.line) if _is_reading(node)]
    for reading in (node for node in readings if not any(each in readings for each in file.ancestors(node))):
        if (whole := _seed_around(file, reading)) is None:
            continue
        (start, end), (first, last) = file.span(whole), file.span(reading)
        for seed in _seeds_for(facts, reading):
            inner = f"({seed.code})" if "+" in seed.code and isinstance(file.parent(reading), ast.BinOp) else seed.code
            code = file.text[start:first] + inner + file.text[last:end]
            if isinstance(whole, ast.BoolOp) and isinstance(whole.op, ast.Or) and whole.values[1:] == [reading]:
                given = whole.values[0]
                if isinstance(given, ast.Name | ast.Attribute | ast.Subscript):  # `or` also passes over a seed of 0
                    code = f"{seed.code} if {file.code(given)} is None else {file.code(given)}"
            words = f"use `{code}` in place of `{file.code(whole)}`"
            yield Edit.of(words, *seed.imports, file.replace(whole, new_seed(code)))
