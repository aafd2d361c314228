"""A job runs its code as it was submitted, finds its data, and writes where it would have."""

import os
import subprocess
import sys
import sysconfig
import time

import pytest

from tests.client.snapshots.project import Project
from tests.support.harness import need, need_program

TRAIN = """#!/usr/bin/env python
import sys
from pkg import mod
print(mod.WORD, *[open(word.rpartition("=")[2]).read() for word in sys.argv[1:]])
"""
CHILDREN = """import multiprocessing, os, subprocess, sys
def word(_):
    from pkg.mod import WORD
    return WORD
if __name__ == "__main__":
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        said = pool.map(word, [0])
    said.append(subprocess.check_output([sys.executable, "train.py"], env={}, text=True).strip())
    said.append(subprocess.check_output(["./run.sh"], text=True).strip())
    os.environ["PYTHONPATH"] = "."
    said.append(os.popen("sh run.sh").read().strip())
    print(*set(said))
"""
PLUGINS = """import glob, importlib, inspect, os, pkgutil, runpy, pkg
assert [module.name for module in pkgutil.iter_modules(pkg.__path__)] == ["mod"]
assert sorted(glob.glob("pkg/*.py")) == ["pkg/__init__.py", "pkg/mod.py"]
assert os.path.isfile("conf/a.yaml") and os.path.isdir("conf")
assert "frozen" in inspect.getsource(importlib.import_module("pkg.mod"))
print(runpy.run_path("pkg/mod.py")["WORD"])
"""
SOURCES = {
    "train.py": TRAIN,
    "children.py": CHILDREN,
    "plugins.py": PLUGINS,
    "pkg/__init__.py": "",
    "pkg/mod.py": 'WORD = "frozen"\nif __name__ == "__main__":\n    print(WORD)\n',
    "lib/space/helper.py": 'print("frozen")\n',
    "app/__main__.py": 'print("frozen")\n',
    "run.sh": "#!/bin/sh\npython train.py\n",
    "step0.sh": "#!/bin/sh\necho frozen\n",
    "scripts/outer.sh": '#!/bin/bash\nset -eu\nHERE=$(dirname "${BASH_SOURCE[0]}")\nsource "$HERE/common.sh"\n'
    'cd "$HERE/.."\nexport PYTHONPATH=$LIB\n"$HERE"/inner.sh\n',
    "scripts/common.sh": '[ "${BASH_SOURCE[0]}" != "$0" ] && LIB=lib\n',
    "scripts/inner.sh": '#!/bin/sh\ncd "$(dirname "$0")/../sub"\nPYTHONPATH=../lib python -c "import space.helper"\n',
    "bin/tool": "#!/bin/bash\necho frozen\n",
    "conf/a.yaml": "frozen",
    "conf/0.yaml": "frozen",
}
COMMANDS = {
    "script": (["python", "train.py"], {}),
    "executed script": (["./train.py"], {}),
    "folder": (["python", "app"], {}),
    "module": (["python", "-m", "pkg.mod"], {}),
    "text": (["python", "-c", "from pkg.mod import WORD; print(WORD)"], {}),
    "shell script": (["./run.sh"], {}),
    "script of a shell": (["bash", "-e", "run.sh"], {}),
    "script for each task": (["sh", "step{task}.sh"], {}),
    "scripts that find each other": (["scripts/outer.sh"], {}),
    "shell text": (["sh", "-c", "cd sub && for f in ../step0.sh; do sh $f; done"], {}),
    "shell text that unsets": (["sh", "-c", "unset PYTHONPATH; python train.py"], {}),
    "line of a file": ([], {"texts": ["test -n $HOME && ./step{task}.sh"]}),
    "wrappers": (["nice", "env", "PYTHONPATH=lib", "timeout", "60", "python", "-m", "space.helper"], {}),
    "wrapper that changes folder": (["env", "-C", "sub", "../step0.sh"], {}),
    "PYTHONPATH": (["python", "-m", "space.helper"], {"PYTHONPATH": "lib"}),
    "PATH": (["tool"], {"PATH": "bin:/usr/bin:/bin"}),
    "subfolder": (["python", "../train.py"], {"folder": "sub"}),
    "children": (["python", "children.py"], {}),
    "plug-ins": (["python", "plugins.py"], {}),
    "settings": (["python", "train.py", "--config=conf/a.yaml", "conf/{task}.yaml"], {}),
    "settings of another program": (["cat", "conf/a.yaml"], {}),
    "settings in a shell": (["sh", "-c", "read word < conf/{task}.yaml; echo $word"], {}),
}


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)


@pytest.mark.parametrize("fate", ["broken", "deleted"])
def test_each_kind_of_command_runs_as_submitted(project, fate):
    project.write(SOURCES | {"pkg/mod.py": "WORD = 'committed'\n"})
    project.delete("children.py")
    project.commit()
    project.write(SOURCES)  # an edit, and a new file
    (project.root / "sub").mkdir()
    subprocess.run(["python", "train.py"], cwd=project.root, env=project.env, check=True, capture_output=True)
    jobs = {name: project.submit(*argv, **options) for name, (argv, options) in COMMANDS.items()}
    if fate == "broken":
        project.spoil(SOURCES)
        project.write({"pkg/half_saved.py": "def (", "inspect.py": "def ("})
    else:
        project.delete("app", "pkg", "lib", "bin", "conf")
        project.delete(*(name for name in SOURCES if (project.root / name).exists()))
    assert {name: set(job.run().split()) for name, job in jobs.items()} == {name: {"frozen"} for name in jobs}
    assert [job.warnings for job in jobs.values() if job.warnings] == []
    assert [line for job in jobs.values() for line in job.log.splitlines() if ".yaml has changed" not in line] == []
    assert len(project.snapshots()) == 1


def test_bash_finds_the_copy_of_a_script_that_no_word_names(project):
    project.write({"a.sh": "echo frozen $1 $-\n"})
    job = project.submit("sh", "-c", "echo a.sh word | xargs bash -e")
    project.delete("a.sh")
    assert job.run().startswith("frozen word e")


def test_a_script_sees_what_it_would_without_a_snapshot(project):
    shown = "__file__, __name__, __spec__, __package__, sys.argv, sys.path, pkg.__file__, pkg.__path__"
    project.write({"pkg/__init__.py": "", "show.py": f"import sys, pkg\nprint({shown}, open('show.py').name)\n"})
    job = project.submit("python", "show.py", "a b")
    live = subprocess.check_output(["python", "show.py", "a b"], cwd=project.root, env=project.env, text=True)
    assert job.run() == live.strip()


def test_data_is_found_and_outputs_land_in_the_real_tree(project):
    script = """import pathlib, sys
here = pathlib.Path(__file__).resolve().parent
seen = [(here / name).read_text() for name in ("corpus/a.txt", "table.csv", "results/old.json", "later.txt")]
(here / "made").mkdir()
for path in (here / "made/new.txt", pathlib.Path(sys.argv[2])):
    path.write_text("written")
print(*seen, open(sys.argv[2]).read())
"""
    data = ["corpus/a.txt", "table.csv", "results/old.json"]
    project.write({"train.py": script, ".gitignore": "corpus/", "score.json": "old"} | dict.fromkeys(data, "old"))
    job = project.submit("python", "train.py", "--out", "score.json")
    reader = project.submit("cat", "score.json")
    project.write(dict.fromkeys([*data, "later.txt"], "new"))
    assert job.files == [".gitignore", "score.json", "train.py"]
    assert "data (results/old.json, table.csv)" in job.said
    assert job.run() == "new new new new written"
    assert (project.root / "made/new.txt").read_text() == (project.root / "score.json").read_text() == "written"
    assert (job.path / "files/score.json").read_text() == "old"
    assert reader.run() == "written"

    later = project.submit("python", "-c", "print(open('score.json').read())")
    project.write({"score.json": "edited"})
    assert later.run() == "written"
    assert "score.json has changed since the job was submitted" in later.log


def test_settings_that_a_shell_writes_are_read_back(project):
    script = """cd "$(dirname "$0")"
echo one > a.yaml; sed -i s/old/two/ b.yaml; cp b.yaml c.yaml; cat a.yaml
python -c "print(*(open(name + '.yaml').read() for name in 'abc'))" > "$(dirname "$0")/said.txt"
"""
    project.write({"run.sh": script, "a.yaml": "old", "b.yaml": "old", "c.yaml": "old"})
    assert project.submit("sh", "run.sh").run() == "one"
    assert (project.root / "said.txt").read_text().split() == ["one", "two", "two"]


def test_ignored_and_generated_modules_are_imported_and_named(project):
    need_program("cc")
    need(os.path.exists(sysconfig.get_path("include") + "/Python.h"), "Python's header files")
    source = """#include <Python.h>
static struct PyModuleDef module = {PyModuleDef_HEAD_INIT, "fast", "built"};
PyMODINIT_FUNC PyInit_fast(void) { return PyModule_Create(&module); }
"""
    script = """import os
open("made.py", "w").close()
assert "made.py" in os.listdir() and "later.py" not in os.listdir()
import made, local, later, pkg.fast
print(pkg.fast.__doc__)
"""
    project.write({"train.py": script, "pkg/__init__.py": "", "pkg/fast.c": source, "local.py": ""})
    project.write({".gitignore": "*.so\nlocal.py\n"})
    build = ["cc", "-shared", "-fPIC", "-I", sysconfig.get_path("include"), "-o", "pkg/fast.so", "pkg/fast.c"]
    subprocess.run(build, cwd=project.root, check=True)
    job = project.submit("python", "train.py")
    project.write({"later.py": ""})
    os.utime(project.root / "later.py", (time.time() + 1,) * 2)
    assert job.run() == "built"
    assert job.log.splitlines() == [
        f"gpud: {project.root}/{name} is not in the snapshot, so it runs as it is now"
        for name in ("made.py", "local.py", "later.py")
    ]


def test_a_console_script_of_an_editable_install_and_the_environments_own_hooks(project):
    """tests/programs has those that pip and uv really make."""
    project.write({"src/pkg/__init__.py": "WORD = 'frozen'", "hook.sh": "FROM_HOOK=1"})
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", "env"], cwd=project.root, check=True)
    packages = next(project.root.glob("env/lib/*/site-packages"))
    (packages / "editable.pth").write_text(f"{project.root}/src\n")
    (packages / "sitecustomize.py").write_text("import sys; sys.chained = 'chained'")
    project.write({"env/bin/tool": "#!/usr/bin/env python\nimport pkg, sys\nprint(pkg.WORD, sys.chained)"})
    path = f"{project.root}/env/bin:/usr/bin:/bin"
    # Without PYTHONPATH, Debian's own sitecustomize.py would hide that one.
    variables = {"PATH": path, "BASH_ENV": f"{project.root}/hook.sh", "PYTHONPATH": str(packages)}
    job = project.submit("bash", "-c", "tool; echo $FROM_HOOK", **variables)
    project.delete("src")
    assert job.files == ["hook.sh", "src/pkg/__init__.py"]
    assert job.run().split() == ["frozen", "chained", "1"]
    assert job.log == ""


def test_a_traceback_shows_the_lines_that_ran(project):
    project.write({"train.py": "import traceback\ntry:\n    1 / 0\nexcept Exception:\n    traceback.print_exc()\n"})
    job = project.submit("python", "train.py")
    project.spoil(["train.py"])
    job.run()
    assert f'File "{project.root}/train.py", line 3, in <module>\n    1 / 0' in job.log
