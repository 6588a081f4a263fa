"""The edits that may cure each cause. They are guesses from the blamed line, and count for nothing until a trial."""

from __future__ import annotations

import ast
import contextlib
from collections.abc import Callable, Iterator

from samerun.causes.base import sites
from samerun.causes.hash import BY_ADDRESS, HASH_CALL
from samerun.diagnose.check.fixes import seeds
from samerun.diagnose.check.fixes.facts import Facts
from samerun.diagnose.check.fixes.source import CannotEditError, Edit, PythonFile, Replacement, binds, by_file, name_of
from samerun.record.plan import GLOBAL_GENERATORS, Source
from samerun.wording import enumerated

_MOST_EDITS = 3
"""For one cause. Each costs several runs."""
_ITERATING = (
    "list",
    "tuple",
    "enumerate",
    "zip",
    "map",
    "filter",
    "iter",
    "join",
    "extend",
    "fromkeys",
    "sum",
    "chain",
)
_SET_MAKERS = ("set", "frozenset", "union", "intersection", "difference", "symmetric_difference")
_LISTINGS = ("listdir", "glob", "iglob", "rglob", "iterdir", "scandir")
_ZEROING = {
    "empty": "zeros",
    "empty_like": "zeros_like",
    "new_empty": "new_zeros",
    "new": "new_zeros",
    "ndarray": "zeros",
}
_TORCH_TYPES = {"Tensor": None, "FloatTensor": "float32", "DoubleTensor": "float64", "LongTensor": "int64"}


def _is_iterated(file: PythonFile, node: ast.expr) -> bool:
    parent = file.parent(node)
    if isinstance(parent, ast.For | ast.comprehension):
        return parent.iter is node
    if isinstance(parent, ast.Call) and name_of(parent) in _ITERATING:
        return node in (parent.args[1:] if name_of(parent) in ("map", "filter") else parent.args)
    return isinstance(parent, ast.Starred) and isinstance(parent.ctx, ast.Load)


def _iterated(file: PythonFile, line: int) -> list[ast.expr]:
    """What the line iterates over, and may have no order of its own."""
    found = (node for node in file.expressions_at(line) if _is_iterated(file, node))
    possible = (
        node
        for node in found
        if isinstance(node, ast.Name | ast.Attribute | ast.Subscript | ast.Call | ast.BinOp | ast.Set | ast.SetComp)
    )
    return [
        node
        for node in possible
        if not isinstance(node, ast.Call) or name_of(node) not in (*_ITERATING, "range", "sorted")
    ]


def _looks_like_set(file: PythonFile, node: ast.expr) -> bool:
    if isinstance(node, ast.BinOp):
        return _looks_like_set(file, node.left) or _looks_like_set(file, node.right)
    if isinstance(node, ast.Name | ast.Attribute):
        assignments = (each for each in ast.walk(file.tree) if isinstance(each, ast.Assign))
        values = [each.value for each in assignments if file.code(node) in map(file.code, each.targets)]
        return bool(values) and all(map(_makes_set, values))
    return _makes_set(node)


def _makes_set(node: ast.expr) -> bool:
    return isinstance(node, ast.Set | ast.SetComp) or (isinstance(node, ast.Call) and name_of(node) in _SET_MAKERS)


def _sorting(file: PythonFile, node: ast.expr, key: str = "") -> tuple[Replacement, ...]:
    parent = file.parent(node)
    if isinstance(parent, ast.Call) and isinstance(parent.func, ast.Name) and parent.func.id == "list" and not key:
        return (file.replace(parent.func, "sorted"),)
    return file.wrap(node, "sorted(", f"{key})")


def _sort(file: PythonFile, node: ast.expr, key: str = "") -> Edit:
    return Edit.of(f"use `sorted({file.code(node)}{key})` at {file.place(node)}", *_sorting(file, node, key))


def _stable_hash(file: PythonFile, line: int) -> Iterator[Edit]:
    calls = [call for call in file.calls_at(line, "hash") if isinstance(call.func, ast.Name) and len(call.args) == 1]
    if calls:
        name, imports = file.module("zlib", calls[0])
        changes = [
            each
            for call in calls
            for each in (file.replace(call.func, f"{name}.crc32"), *file.wrap(call.args[0], "str(", ").encode()"))
        ]
        words = f"use `{name}.crc32(str({file.code(calls[0].args[0])}).encode())` in place of `{file.code(calls[0])}`"
        if len(calls) > 1:
            words += ", and likewise for every `hash` in that statement"
        yield Edit.of(words, *imports, *changes)


def _hash_order(facts: Facts) -> Iterator[Edit]:
    file, what = facts.file, facts.cause.what("")
    if what == BY_ADDRESS:  # such objects seldom have an order to sort by
        return
    if what == HASH_CALL:
        yield from _stable_hash(file, facts.site.line)
        return
    here = _iterated(file, facts.site.line)
    certain = [node for node in here if _looks_like_set(file, node)]
    # Sorting a list would change the script's meaning. So a guess is tried alone, and passes only if it was the set.
    yield from (_sort(file, node) for node in certain or here)
    # Any order is right for a set, so the other lines that use one can be sorted as well.
    lines = [(facts.sources[site.file], site.line) for site in sites(facts.cause.sightings)]
    sets = {node: other for other, line in lines for node in _iterated(other, line) if _looks_like_set(other, node)}
    if len(sets := sets | dict.fromkeys(certain, file)) > 1:
        places = enumerated(list(dict.fromkeys(other.place(node) for node, other in sets.items())))
        yield Edit.of(
            f"use `sorted(...)` for the sets at {places}",
            *(each for node, other in sets.items() for each in _sorting(other, node)),
        )


def _listing(facts: Facts) -> Iterator[Edit]:
    file, line = facts.file, facts.site.line
    calls = [call for call in file.calls_at(line, *_LISTINGS) if name_of(file.parent(call)) != "sorted"]
    for call in calls:
        if not isinstance(file.parent(call), ast.withitem):
            yield _sort(file, call, ", key=lambda entry: entry.name" if name_of(call) == "scandir" else "")
    loop = file.statement_at(line)
    if isinstance(loop, ast.For) and name_of(loop.iter) == "walk":
        if isinstance(loop.target, ast.Tuple) and len(loop.target.elts) == 3:
            # In place, so that the walk also descends in that order.
            lines = list(dict.fromkeys(f"{file.code(names)}.sort()" for names in loop.target.elts[1:]))
            words = f"begin the loop at {file.place(loop)} with {enumerated([f'`{code}`' for code in lines])}"
            yield Edit.of(words, *(file.insert_before(loop.body[0], code) for code in lines))
    elif not calls:  # a lazy listing is read where it is used
        yield from (_sort(file, node) for node in _iterated(file, line))


def _zeroing(file: PythonFile, call: ast.Call) -> tuple[Replacement, ...]:
    name = name_of(call)
    copies = any(isinstance(argument, ast.List | ast.ListComp | ast.Tuple) for argument in call.args)
    if name in _TORCH_TYPES and not copies:
        torch, imports = file.module("torch", call)
        dtype = [file.add_argument(call, f"dtype={torch}.{_TORCH_TYPES[name]}")] if _TORCH_TYPES[name] else []
        return *imports, file.replace(call.func, f"{torch}.zeros"), *dtype
    if name == "new":
        return (file.rename(call, _ZEROING[name]),) if not copies else ()
    return (file.rename(call, _ZEROING[name]),) if name in _ZEROING else ()


def _memory(facts: Facts) -> Iterator[Edit]:
    file = facts.file
    calls = {call: changes for call in file.calls_at(facts.site.line) if (changes := _zeroing(file, call))}
    if calls:
        named = enumerated([f"`{file.code(call)}`" for call in calls])
        words = f"allocate zeros in place of {named}; if these weights need a random start, initialise them instead"
        is_weight = any("param" in name_of(call).lower() for call in file.calls_at(facts.site.line))
        yield Edit.of(
            words if is_weight else words.partition(";")[0], *(each for changes in calls.values() for each in changes)
        )
    for call in file.calls_at(facts.site.line, "skip_init"):
        if len(call.args) > 1:
            layer = file.code(call.args[0])
            change = Replacement(file, file.span(call)[0], file.span(call.args[1])[0], f"{layer}(")
            yield Edit.of(f"build `{layer}` without `skip_init`", change)


def _arrival(facts: Facts) -> Iterator[Edit]:
    file = facts.file
    for call in file.calls_at(facts.site.line):
        name, keywords = name_of(call), {each.arg: each.value for each in call.keywords}
        if name == "imap_unordered":
            yield Edit.of("use `imap` in place of `imap_unordered`", file.rename(call, "imap"))
        elif name == "as_completed" and len(call.args) == 1 and not keywords:
            futures = file.code(call.args[0])
            yield Edit.of(f"go through `{futures}` itself, without `as_completed`", file.replace(call, futures))
        elif "in_order" in keywords:
            yield Edit.of("pass `in_order=True`", file.replace(keywords["in_order"], "True"))
        elif name == "xmap_readers":
            given = keywords.get("order") or next(iter(call.args[4:]), None)
            change = file.replace(given, "True") if given else file.add_argument(call, "order=True")
            yield Edit.of("pass `order=True` to `xmap_readers`", change)


def _kernel(facts: Facts) -> Iterator[Edit]:
    file, op = facts.file, facts.cause.op
    if op is None or facts.cause.by_remembering:
        return
    # At the top of the module that runs the op, which every worker process imports.
    top = file.top_statement(file.statement_at(facts.site.line))
    imports = [
        each for each in file.tree.body if isinstance(each, ast.Import | ast.ImportFrom) and each.lineno < top.lineno
    ]
    first = file.tree.body[file.tree.body.index(imports[-1]) + 1] if imports else top
    is_paddle = op.op.startswith("paddle.")
    name, missing = file.module("paddle" if is_paddle else "torch", first)

    def calling(code: str, cost: str = "") -> Edit:
        line = file.insert_after(imports[-1], code) if imports else file.insert_before(top, code)
        return Edit.of(f"call `{code}` after the imports{cost}", *missing, line)

    if not is_paddle and (op.switchable or facts.cause.by_switch):
        yield calling(f"{name}.use_deterministic_algorithms(True)")
    slower = ", which makes all ops on the CPU use one thread"
    counts = [call for call in ast.walk(file.tree) if isinstance(call, ast.Call) and name_of(call) == "set_num_threads"]
    if counts and all(call.args for call in counts):
        places = enumerated(list(dict.fromkeys(map(file.place, counts))))
        yield Edit.of(
            f"pass 1 to `set_num_threads` at {places}{slower}",
            *(file.replace(call.args[0], "1") for call in counts),
        )
    else:
        yield calling(f"{name}{'.base.core' if is_paddle else ''}.set_num_threads(1)", slower)


def _evaluation_mode(facts: Facts) -> Iterator[Edit]:
    call = facts.cause.cured_by_eval
    if call is None or call.site is None:
        return
    file = facts.sources[call.site.file]
    statement, root = file.statement_at(call.site.line), call.model.partition(".")[0]
    # Where steps are taken, a loop around the call may be the one that takes them.
    passable = (ast.With,) if facts.steps else (ast.With, ast.For, ast.While)
    while isinstance(parent := file.parent(statement), passable) and not binds(parent, root):
        statement = parent
    words, lines = (
        f"call `{call.model}.eval()` before {file.place(statement)}",
        [file.insert_before(statement, f"{call.model}.eval()")],
    )
    if call.steps < facts.steps or (facts.steps and not facts.complete):
        if any(isinstance(node, ast.Return | ast.Break | ast.Continue | ast.Yield) for node in ast.walk(statement)):
            return
        words += f", and `{call.model}.train()` after it"
        lines.append(file.insert_after(statement, f"{call.model}.train()"))
    yield Edit.of(words, *lines)


_EDITORS: dict[Source | None, Callable[[Facts], Iterator[Edit]]] = {
    **dict.fromkeys(GLOBAL_GENERATORS, seeds.global_generator),
    Source.ENTROPY: seeds.entropy,
    Source.CLOCK: seeds.varying_seed,
    Source.PROCESS_ID: seeds.varying_seed,
    Source.HASH: _hash_order,
    Source.LISTING: _listing,
    Source.MEMORY: _memory,
    Source.HEAP: _memory,
    Source.ARRIVAL: _arrival,
    Source.KERNELS: _kernel,
}


def candidates(facts: Facts) -> list[Edit]:
    """Best first. Each leaves valid Python."""
    editor = _evaluation_mode if facts.cause.cured_by_eval else _EDITORS.get(facts.cause.source)
    found: list[Edit] = []
    with contextlib.suppress(CannotEditError):
        for edit in editor(facts) if editor else ():
            for file, replacements in by_file([edit]).items():
                file.edited(replacements)
            found.append(edit)
    return list(dict.fromkeys(found))[:_MOST_EDITS]
