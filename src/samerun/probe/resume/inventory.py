"""Describe the pieces of a run's state for the diagnosis, which sees no tensor."""

from __future__ import annotations

from collections.abc import Iterable

from samerun.frameworks.protocols import Dial, Framework
from samerun.probe.resume import variables
from samerun.probe.resume.generators import Generators
from samerun.probe.resume.pieces import Piece, Pieces
from samerun.probe.resume.values import Values
from samerun.record.credentials import may_name_a_secret
from samerun.record.events import Held
from samerun.record.resuming import FITS_HALF, Role
from samerun.record.secrets import private_digest

_SHORTEST_PIN = 4
"""A shorter number is no password, whatever its variable is called."""


class Inventory:
    def __init__(self, framework: Framework, pieces: Pieces, generators: Generators) -> None:
        self._resuming, self._values = framework.resuming, Values(framework)
        self._pieces, self._generators = pieces, generators

    def take(self, *, gradients: bool) -> list[Piece]:
        def of_generator(name: str, dial: Dial) -> Piece:
            return Piece(name, Role.GENERATOR, dial, {"": dial.read()}, lambda entries: dial.write(entries[""]))

        generators = [of_generator(name, dial) for name, dial in self._generators.find().items()]
        pieces = [*self._pieces.of_training(), *generators, *self._pieces.of_variables()]
        pieces = [piece for piece in pieces if piece.entries or piece.role is Role.OPTIMIZER]
        return [*pieces, self._pieces.of_gradients()] if gradients else pieces

    def describe(self, pieces: Iterable[Piece]) -> list[Held]:
        names: dict[int, str] = {}
        for name, value, _ in variables.walk():
            names.setdefault(id(value), name)
        return [self._held(piece, names.get(id(piece.owner), "")) for piece in pieces]

    def _held(self, piece: Piece, name: str) -> Held:
        key, role = piece.key, piece.role
        if role is Role.GENERATOR:
            # The global one anew: the code that saves it depends on whether the script has come to use a GPU.
            dial: Dial = self._resuming.global_generator() if key == self._resuming.GLOBAL_GENERATOR else piece.owner
            entries, site = {"": dial.mark(piece.entries[""])}, self._generators.drawn_at.get(key)
            return Held(key, role, key, "", entries, dial.save, dial.load, site, detail=str(dial.seed()))
        entries = {entry: self._values.describe(value) for entry, value in piece.entries.items()}
        if piece.owner is None:
            if may_name_a_secret(key) and len(entries[""]) >= _SHORTEST_PIN:
                entries = {"": "#" + private_digest(entries[""])}
            return Held(key, role, key.removeprefix("variable "), "", entries, "{name}", "{name} = {saved}")
        method = "load_state_dict" if role is Role.SCALER else self._resuming.LOAD_METHOD
        code = "{name}.state_dict()", f"{{name}}.{method}({{saved}})"
        rounded = role is Role.WEIGHTS and all(map(self._resuming.fits_half, piece.entries.values()))
        held = Held(key, role, name, type(piece.owner).__name__, entries, *code, *self._pieces.sites(piece))
        return held._replace(detail=FITS_HALF if rounded else "", saved_with=piece.saved_with)
