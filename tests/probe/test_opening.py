"""Which of a script's imports may be done before it starts."""

import sys

import pytest

from samerun.probe.preload.opening import Action, statements


@pytest.fixture
def opening(project, monkeypatch):
    monkeypatch.syspath_prepend(project.folder)
    monkeypatch.setattr(sys, "path_importer_cache", {})

    def read(text, *, module=None, actions=(Action.IMPORT_LIBRARY, Action.SET_VARIABLE)):
        script = project.write("train.py", text)
        found = statements(module or str(script), {}, is_module=module is not None)
        return [each.code for each in found if each.action in actions]

    return read


def test_variables_and_libraries_come_in_the_order_of_the_script_and_its_modules(project, opening):
    project.write("net/__init__.py", "from . import layers\nfrom .blocks import Block")
    project.write("net/layers.py", "import second\nimport net\nif __name__ == '__main__':\n    import never")
    project.write("net/blocks.py", "from third import Base\nclass Block(Base):\n    size = Base.size()")
    project.write("loose/part.py", "import os\nos.environ.setdefault('B', '2')\ndef load():\n    import never")
    script = """
        '''A docstring.'''
        import os, first
        os.environ["A"] = "1"
        HERE = os.path.dirname(__file__)
        from net import Block
        import loose.part
        if TYPE_CHECKING:
            import never
        if __name__ == "__main__":
            import fourth.sub as last
        """
    assert opening(script) == [
        "import first",
        "os.environ['A'] = '1'",
        "import second",
        "from third import Base",
        "os.environ.setdefault('B', '2')",
        "import fourth.sub as last",
    ]


@pytest.mark.parametrize(
    "statement",
    [
        "first.seed(0)",
        "first.precision = 16",
        "found = first.load_dotenv()",
        "os.environ['THREADS'] = sys.argv[1]",
        "os.environ.update(THREADS='1')",
        "sys.modules['second'] = None",
        "sys.path.append(first.download())",
        "if first.ready: pass",
        "for name in names: pass",
        "class Settings: first.seed(0)",
        "import settings",
    ],
)
def test_the_opening_ends_at_what_might_change_a_later_import(project, opening, statement):
    project.write("settings.py", "import os\nos.chdir('..')")
    assert opening(f"import first\n{statement}\nimport second") == ["import first"]


@pytest.mark.parametrize("call", ["main()", "status = main(sys.argv)", "sys.exit(main())"])
def test_the_opening_ends_with_the_first_imports_of_a_called_function(opening, call):
    script = f"""
        def main(arguments=None):
            'A docstring.'
            import first
            from second import part
            first.configure(arguments)
            import third
        if __name__ == "__main__":
            {call}
            import fourth
        """
    assert opening(script) == ["import first", "from second import part"]


@pytest.mark.parametrize(
    "script",
    [
        "@configured\ndef main(): import first\nmain()",
        "def main():\n import first\n yield\nmain()",
        "def main(settings): import first\nmain(set_variables())",
        "def main(): import first\nmain = print\nmain()",
    ],
)
def test_a_function_is_not_read_if_other_code_may_run_first(opening, script):
    assert opening(script) == []


def test_a_module_is_read_after_its_package(project, opening):
    project.write("app/__init__.py", "import first")
    project.write("app/__main__.py", "from .data import rows\nif __name__ == '__main__':\n    import third")
    project.write("app/data.py", "import second")
    assert opening("", module="app") == ["import first", "import second", "import third"]


def test_an_installed_launcher_has_no_opening(opening):
    assert opening("", module="pytest", actions=tuple(Action)) == []
