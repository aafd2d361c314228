"""What goes into a snapshot, how it is stored, and what is refused."""

import json
import multiprocessing
import os
import resource
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from gpuctl.client.snapshots import listing
from gpuctl.protocol.wire import Refusal
from tests.client.snapshots.project import Project, git

FILES = {"train.py": "import lib\n", "lib.py": "print('one')\n"}


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path, FILES)


def refusal(project, *argv, **options):
    with pytest.raises(Refusal) as caught:
        project.submit(*argv, **options)
    assert caught.value.message.startswith("cannot ")
    assert caught.value.hint
    assert project.snapshots() == []
    return caught.value.message


def everything(folder):
    return {path: (path.lstat().st_mtime_ns, path.is_file() and path.read_bytes()) for path in folder.rglob("*")}


def test_one_copy_for_each_content_and_the_repository_is_left_alone(project):
    project.commit()
    project.write({"new.py": ""})
    before = everything(project.root)
    first = project.submit("python", "train.py")
    assert first.run() == "one"
    assert everything(project.root) == before
    assert f"frozen: 3 files of {project.root} (1K), with train.py" in first.said

    project.write({"lib.py": "print('two')\n"})
    second = project.submit("python", "train.py")
    project.write(FILES)
    assert project.submit("python", "train.py").path == first.path != second.path
    assert (first.path / "files/train.py").samefile(second.path / "files/train.py")
    assert (first.run(), second.run()) == ("one", "two")


def test_an_edit_that_keeps_the_size_and_the_time_is_seen(project, monkeypatch):
    monkeypatch.setattr("gpuctl.client.snapshots.store._CLOCK_GRAIN", -(10**9))  # as if the files were old
    project.submit("true")
    project.spoil(["lib.py"])
    assert set((project.submit("true").path / "files/lib.py").read_text()) == {")"}


def test_a_damaged_copy_is_not_used_again(project):
    damaged = project.submit("python", "train.py").path
    (damaged / "files/lib.py").write_text("")
    job = project.submit("python", "train.py")
    assert job.path != damaged
    assert job.run() == "one"


def test_submits_at_the_same_moment_share_one_copy(project):
    project.write({f"more/{number}.py": "" for number in range(100)})
    with ThreadPoolExecutor(6) as pool:
        jobs = list(pool.map(lambda _: project.submit("python", "train.py"), range(6)))
    assert {job.path for job in jobs} == set(project.snapshots())
    assert len(jobs[0].files) == 102
    assert list(project.store.glob("*/making-*")) == []


def _die_while_copying(project):
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))
    project.submit("true")


def test_a_submit_that_is_killed_in_mid_copy_leaves_nothing_that_is_used(project):
    project.write({"large.py": "#" * 100_000})
    process = multiprocessing.get_context("fork").Process(target=_die_while_copying, args=(project,))
    process.start()
    process.join()
    assert process.exitcode == -signal.SIGXFSZ
    (unfinished,) = project.store.glob("*/making-*")
    os.utime(unfinished, (0, 0))
    assert (project.submit("true").path / "files/large.py").stat().st_size == 100_000
    assert not unfinished.exists()


def test_too_large_is_refused_with_the_largest_files_until_they_are_ignored(project):
    for name, gibibytes in {"small.bin": 1, "weights.bin": 40}.items():
        (project.root / name).touch()
        git(project.root, "add", name)
        os.truncate(project.root / name, gibibytes << 30)
    assert "the limit is 256M; the largest are weights.bin (40G), small.bin (1G)" in refusal(project, "true")
    assert "the limit is 2G" in refusal(project, "true", GPUD_SNAPSHOT_LIMIT="2G")
    project.write({".gpudignore": "*.bin\r\n"})
    assert project.submit("true").files == [".gpudignore", "lib.py", "train.py"]


def test_too_many_files_are_refused_by_folder(project, monkeypatch):
    monkeypatch.setattr(listing, "MAX_FILES", 10)
    project.write({f"samples/{number}": "" for number in range(11)})
    assert "most are in samples/ (11)" in refusal(project, "true")


def test_links_submodules_and_nested_repositories(project, tmp_path):
    (other := tmp_path / "other").mkdir()
    library = Project(other, {"inner.py": "print('submodule')", ".gitignore": "built"})
    library.commit()
    git(project.root, "submodule", "add", str(library.root), "vendor")
    project.write({"vendor/built": "", "nested/deep.py": "print('nested')", "real/linked.py": "print('linked')"})
    git(project.root / "nested", "init", "--quiet")
    for name, target in {
        "alias": "real",
        "short.py": project.root / "lib.py",
        "corpus": other,
        "loop": "loop/loop",
    }.items():
        (project.root / name).symlink_to(target)
    (tmp_path / "way").symlink_to(project.root)

    program = """import os, vendor.inner, nested.deep, alias.linked, short
assert os.path.realpath("short.py").endswith("/lib.py") and not os.path.exists("loop/a")
"""
    job = project.submit("python", "-c", program)
    from_submodule = project.submit("python", tmp_path / "way/train.py", folder="vendor")
    assert "vendor/built" not in job.files
    assert "what links lead out to (corpus, loop)" in job.said
    project.delete("vendor/inner.py", "nested", "alias", "real", "short.py", "lib.py")
    assert job.run().split() == ["submodule", "nested", "linked", "one"]
    assert from_submodule.run() == "one"


def test_a_folder_with_no_git_that_holds_the_snapshots_itself(tmp_path):
    odd = os.fsdecode(b"new\nline \xff.py")
    files = FILES | {".gitignore": "corpus/", "corpus/a.txt": "", odd: ""}
    project = Project(tmp_path, files, repository=False, name="home")
    jobs = [project.submit("python", "train.py", XDG_STATE_HOME=str(project.root / "state")) for _ in range(2)]
    project.spoil(FILES)
    assert jobs[1].files == [".gitignore", "lib.py", odd, "train.py"]
    assert jobs[1].run() == "one"
    assert not (project.root / ".git").exists()


@pytest.mark.parametrize(
    ("command", "why"),
    [
        ("python -I train.py", "`python -I` runs the live code"),
        ("./isolated.py", "`python -E` in the #! line of"),
        ("nice env -i python train.py", "`env` removes PYTHONPATH"),
        ("docker run image", "what docker starts"),
        ("python scratch/try.py", "scratch/try.py is ignored"),
        ("torchrun --nproc_per_node 2 scratch/try.py", "scratch/try.py is ignored"),
        ("scratch/simulator", "scratch/simulator is ignored"),
        ("python ../outside.py", "../outside.py lies outside"),
        ("bash trian.sh", "trian.sh is not there"),
    ],
)
def test_a_command_that_cannot_be_frozen_is_refused(project, command, why):
    project.write({".gitignore": "scratch/", "scratch/try.py": "", "scratch/simulator": "", "../outside.py": ""})
    project.write({"isolated.py": "#!/usr/bin/env -S python -E\n"})
    assert why in refusal(project, *command.split())


def test_what_would_run_live_is_named(project, tmp_path):
    inner = "python -I train.py\nmake all\ntouch a.yaml\npython train.py --config local.yaml\n"
    project.write({"run.sh": "sh inner.sh\nsh odd.sh", "inner.sh": inner, "odd.sh": "echo 'open"})
    project.write({"a.yaml": "", "local.yaml": "", ".gitignore": "local.yaml", "../common/a.py": ""})
    (record := tmp_path / "lib/python3/site-packages/friend-1.0.dist-info").mkdir(parents=True)
    (record / "direct_url.json").write_text(json.dumps({"url": "file:///src/friend", "dir_info": {"editable": True}}))
    warnings = project.submit("sh", "run.sh", PYTHONPATH="../common:.").warnings
    expected = [
        "in inner.sh, `python -I` runs the live code",
        "make reads its files as they are",
        "touch is given the live a.yaml",
        "local.yaml is not frozen, since it is ignored",
        "cannot follow the quotes of odd.sh",
        "not in the snapshot, and run live: ../common",
        "not in the snapshot, and run live: friend (/src/friend)",
    ]
    assert [words for words, warning in zip(expected, warnings, strict=True) if words not in warning] == []


def test_a_broken_repository_is_refused_in_gits_words(project):
    (project.root / ".git/index").write_text("damaged")
    assert "git cannot list" in refusal(project, "true")
