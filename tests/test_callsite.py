"""Which files are the user's own."""

from samerun.callsite import user_file


def test_a_package_that_was_installed_into_the_project_is_not_the_users(project):
    installed = [project.write(name, "") for name in ("vendor/tool/core.py", "vendor/six.py", "lib, v2.py")]
    own = [project.write(name, "") for name in ("train.py", "vendor/mine.py", "vendor/tool/added.py", "tool/core.py")]
    project.write("vendor/tool-1.0.dist-info/RECORD", "tool/core.py,sha256=x,1\nsix.py,,\n")
    project.write("lib-2.dist-info/RECORD", '"lib, v2.py",,\n')
    project.write("broken.dist-info/METADATA", "")
    assert [user_file(str(path)) for path in installed] == [None] * 3
    assert [user_file(str(path)) for path in own] == list(map(str, own))
