import sys

from projects import ROOT

SCRIPT = ROOT / "benchmarks" / "figures.py"
PAGE = """\
Before.

```console
$ python -c 'import sys; print(sys.argv[1])' $GIVEN
{}
```

```console
$ python -c 'print(1)' $NOT_GIVEN
kept
```

```console
$ python -c 'print(2); exit(3)'
kept too
```
"""


def test_only_a_benchmark_that_ran_to_its_end_changes_the_page(project):
    page = project.write("figures.md", PAGE.format("old\nfigures"))
    project.environment["GIVEN"] = r"new \1 figure"
    done = project.call(sys.executable, str(SCRIPT), "--page", str(page))
    assert page.read_text("utf-8") == PAGE.format(r"new \1 figure")
    assert (done.returncode, done.stdout.count("kept as it was")) == (1, 2)
