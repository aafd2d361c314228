"""Where a job could meet a file that was edited after the submit, it gets the frozen one, or its owner is told."""

import os
import time

import pytest

from tests.client.snapshots.project import Project

FILES = {
    "vit/model.py": 'V = "v1"\n',
    "w.py": "from vit.model import V\nprint(V)\n",
    "conf/base.json": "c1\n",
    "prompts.txt": "b,1\na,2\n",
    ".gitignore": "corpus/\n",
    "corpus/a.txt": "text\n",
}
EDITS = {"vit/model.py": 'V = "v2"\n', "conf/base.json": "c2\n", "prompts.txt": "z,9\n"}
EDITED = "gpud: conf/base.json has changed since the job was submitted, and the job edits it as it is now\n"


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path, FILES, name="proj")


def test_a_copy_of_live_code_is_warned_of_by_name(project):
    live = [
        "cp -r vit w.py out/r",
        "cp -r $SLURM_SUBMIT_DIR/. $T",
        "cp -a ../proj $T/",
        "cp -a .. $T/",
        "cp -r * $T/",
        "cp *.py $T/",
        "cp -u w.py $T/",
        "cp --recursive -t $T vit",
        "cp -r conf out/confcopy",
        "cp -r $(dirname $0) $T",
        "tar c vit w.py",
        "tar -czf $T/code.tgz -C $SRC .",
        "rsync -a --exclude .git ./ $T",
        "zip -r code.zip vit",
        "git clone . $T",
        "xargs cp -t $T",
    ]
    harmless = [
        "cp w.py conf/base.json $T",
        "cp -a w.py $T",
        "cp $BEST $T",
        "cp -r corpus $DATA/imagenet $T",
        "cp -r $T/results $T/*.pt .",
        "cp -r $GPUD_SNAPSHOT/files/. $T",
        "rsync -a --exclude vit corpus $T",
        "tar xf $ARCHIVE -C $T",
        "tar -xf code.tar",
        "tar czf $ARCHIVE corpus",
        "git clone https://example.org/vit",
    ]
    warnings = project.submit(texts=["\n".join(live + harmless)]).warnings
    why = "copies files as they are when the job runs, so that copy is not frozen"
    assert warnings == [f"warning: `{line}` {why}" for line in live]


def test_a_copy_is_of_one_time_and_the_frozen_files_can_be_laid_over_it(project):
    show = "(cd out/r; python -B w.py; cat corpus/a.txt)"
    text = f'mkdir -p out/r; cp -r vit corpus w.py out/r; {show}; cp -r "$GPUD_SNAPSHOT"/files/. out/r; {show}'
    job = project.submit("sh", "-c", text)
    project.write(EDITS | {"w.py": FILES["w.py"] + "print('edited')\n"})
    assert job.run().split() == ["v2", "edited", "text", "v1", "text"]
    again = project.submit("sh", "-c", text)
    assert "cp copies onto out/r/vit, out/r/w.py, but the job still reads the frozen files there" in again.said


def test_python_stays_frozen_whatever_becomes_of_its_path(project):
    (project.root.parent / "site.sh").write_text("export PYTHONPATH='/no where'")
    starts = ["time python w.py", "time -p nice python w.py", "echo x | xargs python w.py", "sh -c 'python w.py'"]
    texts = [f"{reset}; {start}" for reset in ("unset A PYTHONPATH", ". ../site.sh") for start in starts]
    commands = [(shell, text) for shell in ("sh", "bash") for text in texts if shell == "bash" or "time" not in text]
    commands += [("bash", "time PYTHONPATH=. python w.py"), ("sh", "echo x | xargs env PYTHONPATH=. python w.py")]
    jobs = {(shell, text): project.submit(shell, "-c", text) for shell, text in commands}
    project.write(EDITS)
    assert {command: job.run() for command, job in jobs.items()} == dict.fromkeys(jobs, "v1")


def test_filters_read_the_frozen_file_and_write_the_real_one(project):
    expected = {
        "cut -d, -f1 prompts.txt": "b\na",
        "f=prompts.txt; cut $f -d , -f 2": "1\n2",
        "sort -t , -k 1 prompts.txt": "a,2\nb,1",
        "wc -l prompts.txt | cut -c1": "2",
        "paste -s prompts.txt conf/base.json": "b,1\ta,2\nc1",
        "shuf -e prompts.txt": "prompts.txt",
        "uniq prompts.txt w.py; cat w.py": "b,1\na,2",
        "sort -ro conf/base.json prompts.txt; cat conf/base.json": "b,1\na,2",
        "sort prompts.txt -o prompts.txt; cat prompts.txt": "z,9",
    }
    jobs = {text: project.submit("sh", "-c", text) for text in expected}
    project.write(EDITS)
    assert {text: job.run() for text, job in jobs.items()} == expected
    (snapshot,) = project.snapshots()
    assert [name for name in EDITS if (snapshot / "files" / name).read_text() != FILES[name]] == []


@pytest.mark.parametrize(
    ("edit", "content", "log"),
    [
        ("sed -i s/c/d/ conf/base.json; sed -i s/d/e/ conf/base.json", "e2", EDITED),
        ("f=conf/base.json; sed -i s/c/d/ $f", "d2", EDITED),
        ("echo more >> conf/base.json", "c2\nmore", EDITED),
        ("""python -c "open('conf/base.json', 'r+').write('d')" """, "d2", EDITED),
        ("""python -c "open('conf/base.json', 'w+').write('d')" """, "d", ""),
        ("echo d > conf/base.json; echo >> w.py", "d", ""),
    ],
)
def test_a_change_in_place_of_an_edited_file_is_in_the_log(project, edit, content, log):
    job = project.submit("sh", "-c", edit + "; cat conf/base.json")
    project.write(EDITS)
    assert (job.run(), job.log) == (content, log)


def test_a_listing_has_settings_that_were_added_and_the_log_names_them(project):
    code = """import glob
open("conf/own.json", "w").write("own")
print(*[open(path).read() for path in sorted(glob.glob("conf/*.json"))])
"""
    job = project.submit("python", "-c", code)
    project.write({"conf/later.json": "later"})
    os.utime(project.root / "conf/later.json", (time.time() + 1,) * 2)
    assert job.run().split() == ["c1", "later", "own"]
    assert job.log == "gpud: conf/later.json is not in the snapshot, so it is read as it is now\n"
