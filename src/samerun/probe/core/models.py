"""Find the models that a step involves, and the names of their tensors."""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from samerun.frameworks.protocols import Contents, Framework, Module, Tensor

WRAPPER_NAMES = ("module", "_orig_mod", "_layers", "_fsdp_wrapped_module", "_checkpoint_wrapped_module")
"""DDP, torch.compile and their kin hold the model under these names, which users do not think of as part of it."""


class _Membership(NamedTuple):
    member: weakref.ref[Module]
    root: weakref.ref[Module]
    path: str
    learns: bool
    """The root had parameters when it was first met."""


class Models:
    """A script may call `model.encoder(x)` and never `model(x)`, so models are found from how they were built."""

    def __init__(self, framework: Framework) -> None:
        self._state = framework.state
        self._built: weakref.WeakValueDictionary[int, Module] = weakref.WeakValueDictionary()
        self.labels: dict[int, str] = {}
        """The script's names for tensors that no model holds, by id."""
        self._memberships: dict[int, _Membership] = {}
        self._owners: dict[tuple[int, ...], list[weakref.ref[Module]]] = {}

    def add(self, module: Module) -> None:
        self._built[id(module)] = module

    def modules(self) -> list[Module]:
        return list(self._built.values())

    def _walk(self, root: Module) -> Iterator[tuple[str, Module, Contents]]:
        """Each module with its path, in the order of `named_modules`. This runs at every step, so it is kept flat."""
        stack, seen, contents_of = [("", root)], set(), self._state.contents
        while stack:
            path, module = stack.pop()
            if id(module) not in seen:
                seen.add(id(module))
                contents = contents_of(module)
                yield path, module, contents
                if contents[0]:
                    for name, child in list(contents[0].items())[::-1]:
                        if child is not None:
                            stack.append((path if name in WRAPPER_NAMES else f"{path}{name}.", child))

    def _parameter_ids(self, module: Module) -> set[int]:
        return {id(tensor) for _, tensor in self._state.contents(module)[1].items() if tensor is not None}

    def _has_parameters(self, root: Module) -> bool:
        return any(contents[1] and self._parameter_ids(member) for _, member, contents in self._walk(root))

    def _known(self, module: Module) -> tuple[Module, str] | None:
        known = self._memberships.get(id(module))
        if known is None or known.member() is not module or (root := known.root()) is None:
            return None
        return root, known.path

    def _place(self, module: Module) -> tuple[Module, str]:
        if known := self._known(module):
            return known
        parents: dict[int, Module] = {}
        for parent in list(self._built.values()):
            for _, child in self._state.contents(parent)[0].items():
                parents.setdefault(id(child), parent)
        root = module
        while id(root) in parents:
            root = parents.pop(id(root))
        self._memberships = {key: known for key, known in self._memberships.items() if known.root() is not None}
        learns = self._has_parameters(root)
        for path, member, _ in self._walk(root):
            self._memberships[id(member)] = _Membership(weakref.ref(member), weakref.ref(root), path, learns)
        return self._known(module) or (module, "")

    def members(self, root: Module) -> list[Module]:
        return [member for _, member, _ in self._walk(root)]

    def tables(self, root: Module) -> list[tuple[str, Mapping[str, Tensor | None]]]:
        """The modules' own tables of parameters and of buffers, each with the start of its names."""
        return [(path, table) for path, _, contents in self._walk(root) for table in contents[1:]]

    def root(self, module: Module) -> Module:
        return self._place(module)[0]

    def name(self, module: Module) -> str:
        """The module's path in its model. Empty for a whole model."""
        return self._place(module)[1].rstrip(".")

    def model_of(self, module: Module) -> Module | None:
        """The whole model that a module belongs to. None for a loss or a transform that has no parameters."""
        if (known := self._known(module)) and self._memberships[id(module)].learns:
            return known[0]
        return self.root(module) if self._has_parameters(module) else None

    def owning(self, parameters: list[Tensor]) -> list[Module]:
        key = tuple(map(id, parameters))
        roots = [root() for root in self._owners.get(key, ())]
        if key in self._owners and not any(root is None for root in roots):
            return roots
        wanted = set(key)
        owners = [module for module in list(self._built.values()) if self._parameter_ids(module) & wanted]
        roots = list({id(root): root for root in map(self.root, owners)}.values())
        if len(self._owners) > 1000:  # a script that makes new parameters for every step
            self._owners.clear()
        self._owners[key] = [weakref.ref(root) for root in roots]
        return roots

    def others(self, roots: Iterable[Module]) -> list[Module]:
        """The living models with parameters that `roots` do not hold."""
        known = set(map(id, self.tensors(roots, [])[0].values()))
        holders = [module for module in list(self._built.values()) if self._parameter_ids(module) - known]
        return list({id(root): root for root in map(self.root, holders)}.values())

    def tensors(self, roots: Iterable[Module], loose: list[Tensor]) -> tuple[dict[str, Tensor], set[int]]:
        """The models' tensors by name, then the `loose` ones that no model holds; and the ids of the buffers."""
        named: dict[str, Tensor] = {}
        seen: set[int] = set()
        buffers: set[int] = set()

        def add(path: str, table: Mapping[str, Tensor | None]) -> None:
            for name, tensor in table.items():
                if tensor is not None and id(tensor) not in seen:
                    seen.add(id(tensor))
                    name = path + name
                    named[name if name not in named else f"{name} #{len(named)}"] = tensor

        roots = list({id(root): root for root in roots}.values())
        for root in roots:
            prefix = f"{type(root).__name__}:" if len(roots) > 1 else ""
            for path, _, (_, own_parameters, own_buffers) in self._walk(root):
                if own_parameters:
                    add(prefix + path, own_parameters)
                if own_buffers:
                    add(prefix + path, own_buffers)
                    buffers.update(id(tensor) for _, tensor in own_buffers.items())
        if not seen.issuperset(map(id, loose)):
            for index, tensor in enumerate(loose):
                add("", {self.labels.get(id(tensor), f"optimizer parameter {index}"): tensor})
        return named, buffers
