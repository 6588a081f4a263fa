"""Find the random generators that a script has made for itself, of Python, numpy or a framework."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

from samerun.frameworks.protocols import Framework
from samerun.generators import GeneratorAccess, private_generator
from samerun.probe.core.variables import Variable


def private_generators(
    variables: Iterable[Variable], frameworks: Sequence[Framework]
) -> Iterator[tuple[str, GeneratorAccess]]:
    """Each generator once, with the name of the first variable that holds it. The global ones are left out."""
    seen = set()
    for name, value, _ in variables:
        of_frameworks = (framework.generators.private_generator(value) for framework in frameworks)
        if id(value) not in seen and (access := private_generator(value) or next(filter(None, of_frameworks), None)):
            seen.add(id(value))
            yield name, access
