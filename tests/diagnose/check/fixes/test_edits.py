"""The edits, as functions from source to source. In each script, `# here` marks the blamed line."""

import dataclasses
import subprocess
import textwrap

import pytest

from samerun.callsite import Site
from samerun.causes.generators import FORKED
from samerun.causes.hash import BY_ADDRESS, HASH_CALL
from samerun.diagnose.check.explain import Cause
from samerun.diagnose.check.fixes import edits, patches
from samerun.diagnose.check.fixes.facts import Facts
from samerun.diagnose.check.fixes.source import Sources, by_file
from samerun.diagnose.compare import StepDifference
from samerun.errors import SamerunError
from samerun.findings import Stage
from samerun.record.events import SEEDED, SEEDED_LATE, OpTraced, Sighting
from samerun.record.plan import Source
from samerun.record.results import Evaluation


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def candidates(data, source, *, what="a call", times=1, name="train.py", value="", cause=None, **facts):
    """Further marks: `# seeds torch`, `# seeds late`, and `# calls` for a line that leads to the blamed one."""
    with open(name, "wb") as file:
        file.write(data)

    def marked(mark):
        return [Site(name, number) for number, line in enumerate(data.splitlines(), 1) if mark.encode() in line]

    (site,) = marked("# here")
    here = [Sighting(source, site, what, value=value, callers=(*marked("# calls"), site))] * times
    seen = [Sighting(Source.TORCH_RNG, line, SEEDED) for line in marked("# seeds torch")] + here
    seen += [Sighting(source, line, SEEDED_LATE) for line in marked("# seeds late")]
    seen += [Sighting(source, line, what) for line in marked("# too")]
    own = tuple(each for each in seen if each.source is source)
    found = Cause(source, site, own, difference=StepDifference(0, "main", None), **(cause or {}))
    return edits.candidates(Facts(found, site, Sources(), seen, **facts))


def applied(*chosen):
    ((file, replacements),) = by_file(chosen).items()
    return file.edited(replacements)


def new_lines(script, source, **options):
    """For each candidate, the lines that it adds or changes, by their numbers, without comments."""
    script = textwrap.dedent(script).lstrip("\n")
    texts = (applied(edit).decode() for edit in candidates(script.encode(), source, **options))
    return [
        {at: line.partition("  #")[0] for at, line in enumerate(text.splitlines(), 1) if line not in script.split("\n")}
        for text in texts
    ]


ONE_LINE = [
    (Source.ENTROPY, "rng = np.random.default_rng()", "rng = np.random.default_rng(1234)"),
    (Source.ENTROPY, "rng = Random(None)", "rng = Random(1234)"),
    (
        Source.ENTROPY,
        "rng = default_rng(seed=args.seed)",
        "rng = default_rng(seed=1234 if args.seed is None else args.seed)",
    ),
    (Source.ENTROPY, "a, b = Random(1234), Random()", "a, b = Random(1234), Random(2234)"),
    (Source.ENTROPY, "random.seed()", "random.seed(1234)"),
    (Source.ENTROPY, "config['seed'] = torch.seed()", None),
    (Source.ENTROPY, "key = os.urandom(4)", None),
    (Source.CLOCK, "random.seed(int(time.time() * 1000) % 2**32)", "random.seed(1234)"),
    (Source.CLOCK, "seed = datetime.now().microsecond + rank", "seed = 1234 + rank"),
    (Source.CLOCK, "rng = Random(seed or time.time_ns())", "rng = Random(1234 if seed is None else seed)"),
    (Source.CLOCK, "split(x, random_state=int(time.time()))", "split(x, random_state=1234)"),
    (Source.CLOCK, "done = time.time() - start > 60", None),
    (Source.PROCESS_ID, "rng = Random(os.getpid())", "rng = Random(1234)"),
    (Source.HASH, "names = list(set(words))", "names = sorted(set(words))"),
    (
        Source.HASH,
        "ids = {'字': 0} | dict(zip(a - {b}, values))",
        "ids = {'字': 0} | dict(zip(sorted(a - {b}), values))",
    ),
    (Source.HASH, "ids = [f(x) for x in self.tags]", "ids = [f(x) for x in sorted(self.tags)]"),
    (Source.LISTING, "paths = list(root.glob('*.png'))", "paths = sorted(root.glob('*.png'))"),
    (Source.LISTING, "names = os.listdir(d)[:5]", "names = sorted(os.listdir(d))[:5]"),
    (Source.LISTING, "names = sorted(os.listdir(d), key=len)", None),
    (Source.MEMORY, "x = np.empty((4, 3), 'uint8')", "x = np.zeros((4, 3), 'uint8')"),
    (
        Source.MEMORY,
        "x = torch.FloatTensor((n), ) + torch.Tensor([1])",
        "x = torch.zeros((n), dtype=torch.float32, ) + torch.Tensor([1])",
    ),
    (Source.MEMORY, "m = skip_init(nn.Linear, 4, 3)", "m = nn.Linear(4, 3)"),
    (Source.ARRIVAL, "r = pool.imap_unordered(f, x)", "r = pool.imap(f, x)"),
    (Source.ARRIVAL, "r = [f.result() for f in as_completed(fs)]", "r = [f.result() for f in fs]"),
    (Source.ARRIVAL, "r = DataLoader(d, in_order=False)", "r = DataLoader(d, in_order=True)"),
    (Source.ARRIVAL, "r = xmap_readers(f, r, 4, 32)", "r = xmap_readers(f, r, 4, 32, order=True)"),
    (Source.LEFTOVER, "state = load('last.pt')", None),
]


@pytest.mark.parametrize(("source", "before", "after"), ONE_LINE)
def test_an_edit_within_the_blamed_line(source, before, after):
    assert new_lines(f"import torch\n{before}  # here\n", source) == ([{2: after}] if after else [])


def test_a_global_generator_is_seeded_beside_the_others_or_ahead_of_every_loop():
    script = """
        import torch
        def set_seed(seed):
            torch.manual_seed(seed)  # seeds torch
        def batch():
            return table.sample(4)  # here
        if __name__ == "__main__":
            for epoch in range(2):
                batch()  # calls
    """
    assert new_lines(script, Source.NUMPY_RNG) == [
        {2: "import numpy", 5: "    numpy.random.seed(seed)"},
        {2: "import numpy", 8: "    numpy.random.seed(1234)"},
    ]


def test_a_late_seed_keeps_following_the_scripts_option():
    script = """
        import torch as t
        def main(args):
            # The model.
            model = Net()  # here
            t.manual_seed(args.seed)  # seeds late
        main(parse())  # calls
    """
    assert new_lines(script, Source.TORCH_RNG)[0] == {3: "    t.manual_seed(args.seed + 1234)"}


def test_an_optional_seed_is_not_used_where_it_may_be_none():
    seeding, draw = "if args.seed is not None:\n    torch.manual_seed(args.seed)  # seeds", "rng = Random()  # here"
    assert new_lines(f"{seeding} torch\n{draw}\n", Source.ENTROPY)[0] == {3: "rng = Random(1234)"}
    assert new_lines(f"{seeding} torch\n    {draw}\n", Source.ENTROPY)[0] == {3: "    rng = Random(args.seed + 1234)"}
    late = f"import torch\nnet = Net()  # here\n{seeding} late\n"
    assert new_lines(late, Source.TORCH_RNG) == [{2: "torch.manual_seed(1234)"}]


def test_ranks_keep_drawing_differently():
    (lines,) = new_lines("import random\nx = random.random()  # here\n", Source.PYTHON_RNG, rank_variable="RANK")
    assert lines == {2: "import os", 3: 'random.seed(1234 + int(os.environ.get("RANK", 0)))'}


def test_a_name_that_means_something_else_is_not_used_for_the_module():
    (lines,) = new_lines("from numpy import random\nx = shuffled()  # here\n", Source.PYTHON_RNG)
    assert lines == {2: "import random as random_module", 3: "random_module.seed(1234)"}


IN_A_DATASET = """
    import torch
    torch.manual_seed(0)  # seeds torch
    def item(index):
        return default_rng().normal()  # here
"""


@pytest.mark.parametrize("options", [{"times": 2}, {"complete": False}])
def test_a_line_that_may_run_again_gets_no_constant_seed(options):
    drawn = "    return default_rng(int(torch.randint(2**32, ()))).normal()"
    assert new_lines(IN_A_DATASET, Source.ENTROPY, **options) == [{4: drawn}]


def test_no_edit_is_better_than_one_that_makes_all_draws_equal():
    assert new_lines(IN_A_DATASET.replace("# seeds torch", ""), Source.ENTROPY, times=2) == []
    assert new_lines("import random\nx = random.random()  # here\n", Source.PYTHON_RNG, what=FORKED) == []


def test_the_seed_after_a_fixed_one_is_drawn_before_it():
    script = """
        import torch
        torch.manual_seed(1)  # seeds torch
        def evaluate():
            torch.manual_seed(0)
            score = test()
            torch.seed()  # here
    """
    expected = {4: "    next_seed = int(torch.randint(2**32, ()))", 7: "    torch.manual_seed(next_seed)"}
    assert new_lines(script, Source.ENTROPY, what="torch.seed()", times=2) == [expected]


def test_a_library_gets_its_seed_by_a_parameter_or_by_the_object_that_draws():
    script = """
        torch.manual_seed(SEED)  # seeds torch
        envs = make("Pole")  # here
        for tick in range(9):
            action = envs.action_space.sample()
    """
    cause = {"first_value": (Site("train.py", 4), "")}
    options = {"what": "entropy inside gym", "cause": cause}
    assert new_lines(script, Source.ENTROPY, **options)[0] == {3: "envs.action_space.seed(SEED + 1234)"}
    by_parameter = new_lines(script, Source.ENTROPY, value="make seed", **options)[0]
    assert by_parameter == {2: 'envs = make("Pole", seed=SEED + 1234)'}


def test_only_what_is_known_to_be_a_set_is_sorted_beside_another():
    script = """
        tags = {tag for tag in read()}
        pairs = list(zip(tags, values))  # here
        for tag, row in zip(set(more), rows):  # too
            pass
    """
    here = {2: "pairs = list(zip(sorted(tags), values))"}
    assert new_lines(script, Source.HASH) == [here, here | {3: "for tag, row in zip(sorted(set(more)), rows):"}]
    assert new_lines(script, Source.HASH, what=BY_ADDRESS) == []


def test_a_string_hash_becomes_a_checksum():
    (lines,) = new_lines('"""Doc."""\nn = hash(word) % 97  # here\n', Source.HASH, what=HASH_CALL)
    assert lines == {2: "import zlib", 3: "n = zlib.crc32(str(word).encode()) % 97"}


def test_a_walk_is_sorted_in_place():
    (lines,) = new_lines("for root, folders, names in os.walk(d):  # here\n\tuse(names)\n", Source.LISTING)
    assert lines == {2: "\tfolders.sort()", 3: "\tnames.sort()"}


def test_a_kernel_gets_the_switch_before_it_gets_one_thread():
    script = "import torch\ntorch.set_num_threads(4)\ndef f():\n    return table[ids]  # here\n"
    op = OpTraced("main", "aten.index_put", Stage.BACKWARD, None, None, "", [], switchable=True)
    switch, one_thread = {2: "torch.use_deterministic_algorithms(True)"}, {2: "torch.set_num_threads(1)"}
    assert new_lines(script, Source.KERNELS, cause={"op": op}) == [switch, one_thread]
    assert new_lines(script, Source.KERNELS, cause={"op": dataclasses.replace(op, switchable=False)}) == [one_thread]


@pytest.mark.parametrize(
    ("steps", "expected"), [(0, {1: "net.eval()"}), (3, {2: "    net.eval()", 5: "    net.train()"})]
)
def test_eval_is_called_and_training_goes_on_in_training_mode(steps, expected):
    script = "for x in data:\n    with no_grad():\n        y = net(x)  # here\n"
    call = Evaluation(0, Site("train.py", 3), "net", "", "")
    assert new_lines(script, Source.TORCH_RNG, cause={"cured_by_eval": call}, steps=steps) == [expected]


SCRIPT = "import os\nif os:\n\ttitle = '你好'; x = 1\n\trng = ('好', Random())  # here\n\ty = 2"
EDITED = SCRIPT.replace("Random()", "Random(1234)")
FORMS = {
    "plain": lambda text: f"{text}\n".encode(),
    "without the last line end": str.encode,
    "CRLF": lambda text: f"{text}\n".replace("\n", "\r\n").encode(),
    "CR": lambda text: f"{text}\n".replace("\n", "\r").encode(),
    "BOM": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "GBK": lambda text: f"# coding: gbk\n\f\n{text}\n".encode("gbk"),
}


@pytest.mark.parametrize("name", ["train.py", "my 训练.py", 'a"b\t.py'])
@pytest.mark.parametrize("form", FORMS)
def test_the_patch_applies_and_keeps_the_form_of_the_file(tmp_path, form, name):
    saved = FORMS[form]
    chosen = [candidates(saved(SCRIPT), source, name=name)[0] for source in (Source.ENTROPY, Source.PYTHON_RNG)]
    file = chosen[0].replacements[0].file
    chosen[1] = chosen[1]._replace(replacements=tuple(each._replace(file=file) for each in chosen[1].replacements))
    subprocess.run(["patch", "-p1"], input=patches.exact(chosen), check=True, capture_output=True)
    assert (tmp_path / name).read_bytes() == saved(EDITED.replace("os\nif", "os\nimport random\nrandom.seed(1234)\nif"))


def test_what_is_shown_of_an_edit_holds_no_secret():
    (edit,) = candidates(b"rows = list(set(load(password='hunter2hunter2')))  # here\n", Source.HASH)
    assert "+rows = sorted(set(load(password=" in patches.shown(edit)
    assert "hunter2" not in patches.shown(edit) + edit.words
    assert b"hunter2" in patches.exact([edit])


def test_only_a_patch_of_ours_is_overwritten(tmp_path):
    (edit,) = candidates(b"rng = Random()  # here\n", Source.ENTROPY)
    for _ in range(2):
        patches.write(patches.exact([edit]), tmp_path / "fix.diff")
    with pytest.raises(SamerunError, match="would overwrite"):
        patches.write(b"", tmp_path / "train.py")
    assert (tmp_path / "train.py").read_text() == "rng = Random()  # here\n"
