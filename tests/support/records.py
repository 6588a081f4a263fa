"""Records written without a framework, and the pages that are drawn from them."""

import re
from html.parser import HTMLParser

from samerun.api import reporting
from samerun.findings import Diagnosis, Finding, Kind, Stage, Verdict
from samerun.record import outline
from samerun.record.events import Training, write_event
from samerun.record.outline import RunRole
from samerun.record.plan import Plan, RunPlan
from samerun.record.run import Ending, RunManifest
from samerun.record.steps import Layout, Part, Step, StreamWriter, summarize, tag

NAMES = ("编码器.weight", "编码器.bias", "head.weight")
MARKUP = "</code></title></style><script>alert(1)</script><img src=x onerror=a()>\"' onload=b {{ 7*7 }} &lt;中文"


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.html, self.tags, self.pieces, self._hidden = html, [], [], False
        self.feed(html)
        self.text = "".join(self.pieces)

    def handle_starttag(self, name, attributes):
        self.tags.append((name, dict(attributes)))
        self._hidden = name == "style"

    def handle_endtag(self, name):
        self._hidden = False

    def handle_data(self, data):
        self.pieces += [] if self._hidden else [data]

    @property
    def spread(self):
        rows = re.findall(r"<div><code>(.*?)</code>(.*?)<span>", self.html)
        return {name: re.findall(r'<i class="(\w+)">', cells) for name, cells in rows}


def record(folder, losses, *, changed=lambda step, part, name: False, role=None, events=(), **fields):
    """A run whose tensors are those of any other, except where they are `changed`."""
    names, start, norms = fields.get("names", NAMES), fields.get("start", 0), fields.get("norms")
    folder.mkdir(parents=True)
    (folder / "plan.json").write_text(Plan(RunPlan()).to_json())
    if role is not None:
        outline.add(folder, role, start)
    for stream in fields.get("streams", ["main"]):
        writer, last = StreamWriter(folder, stream), stream == fields.get("streams", ["main"])[-1]
        for index, loss in enumerate(losses):
            step = start + index
            each = {
                part: [(step << 20) + 2 * at + (last and changed(step, part, name)) for at, name in enumerate(names)]
                for part in (Part.GRADIENTS, Part.WEIGHTS)
            }
            digests = {Part.BATCH: str(step), Part.LOSS: repr(loss)} | {p: summarize(d) for p, d in each.items()}
            tags, measured = {part: tag(values) for part, values in each.items()}, norms and (norms[index], 2.0)
            writer.write(Step(index, digests, Layout(tuple(names), ("xxh3",)), tags, loss, norms=measured))
        writer.close()
    for event in (Training(1, "main", fields.get("environment", {"torch": "2.0"})), *events):
        write_event(folder, event)
    manifest = RunManifest(fields.get("command", ["python", "train.py"]), "2024-05-06T07:08:09+00:00", {"cores": "2"})
    manifest.sealed(folder, fields.get("ending", Ending.FINISHED), fields.get("status", 0), 1.0).write(folder)
    return folder


def draw(*folders):
    html = folders[0].parent / "page.html"
    reporting.report(folders, html)
    return Page(html.read_text("utf-8"))


def from_step_3(step, part, name):
    return step >= (3 if name == "head.weight" else 5) and (part is Part.GRADIENTS or step > 3)


def checked(folder, text="words", **fields):
    losses = [1 / (1 + step) for step in range(8)]
    fields |= {"names": (text, "head.weight"), "command": ["python", text], "environment": {text: text}}
    record(folder / "run-1", losses, role=RunRole.CHECKED, **fields)
    record(folder / "run-2", losses[:4], role=RunRole.CHECKED, changed=from_step_3, ending=Ending.STOPPED, **fields)
    record(folder / "run-3", [777.0] * 8)
    words = dict.fromkeys(("evidence", "op", "module", "file", "code", "workaround"), text)
    finding = Finding(Kind.CLOCK, text, text, True, step=3, stage=Stage.BACKWARD, line=12, details=(text,), **words)
    summary = f"diverged at step 3: {text}"
    return Diagnosis(Verdict.DIVERGED, summary, 4, False, 3, (text,), (finding,), (text,), 3, str(folder))
