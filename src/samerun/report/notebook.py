"""A result that a notebook can show."""

from __future__ import annotations

import dataclasses
from pathlib import Path

from samerun import findings
from samerun.patching import override
from samerun.report import text


class Diagnosis(findings.Diagnosis):
    """The result of `check`, `watch`, `align` or `diff`. A notebook shows it as its page does."""

    @classmethod
    def of(cls, diagnosis: findings.Diagnosis) -> Diagnosis:
        return cls(**{field.name: getattr(diagnosis, field.name) for field in dataclasses.fields(diagnosis)})

    @override
    def __repr__(self) -> str:
        """A notebook saves this text too, beside the page."""
        return findings.Diagnosis.__repr__(text.reworded(self, text.without_secrets))

    def _repr_html_(self) -> str:
        from samerun.report import result_file
        from samerun.report.page import diagnoses, rendering
        from samerun.report.page.content import PageSection

        if self.folder is not None and (result := result_file.load_if_of(self, Path(self.folder))):
            section = diagnoses.section(Path(self.folder), result)
        else:
            section = PageSection.of(self, "", self.folder or "")
        return rendering.render([section], "fragment.html")
