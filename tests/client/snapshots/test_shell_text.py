"""A shell script that has been adapted to a snapshot does what it did before."""

import subprocess

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpuctl.client.snapshots import shell_words
from tests.client.snapshots.project import Project

PORTABLE = r"""# it's a comment, with ./step.sh
cat <<'END' - "a b.yaml"
./step.sh $0 it's
END
case ./step.sh in
    (other) ;;
    ./step.sh | x) echo "$(case a in a) ./step.sh in a case;; esac)" ;;
esac
echo './step.sh' \$0 $((1 << 2)) "${UNSET:-"it's"}" `./step.sh in backquotes` "$(basename "$0")" ${0##*/}
echo one two | awk '{print $0}'
files="c.yaml c.yaml"; cat $files $NOTHING c*.yaml
./step.sh "a b" 2>&1 >/dev/stdout || echo status $?
if ! sh -c './step.sh nested'; then PYTHONPATH= ./step.sh \
    continued; fi
echo "PYTHONPATH=x"
here=.; cat $(echo $here/c.yaml $here/$files); . ./empty.sh
"""
OF_SH = 'spaced="a b.yaml"; cat < $spaced'
OF_BASH = r"""list=(./step.sh $'it\'s' "$(basename "$BASH_SOURCE")"); echo "${list[@]}" $LINENO
[[ a < b && ./step.sh =~ (x|step) ]] && (( 1 << 2 )) && cat <(./step.sh piped) {c,c}.yaml <<< "here"
[[ -n $here && $PYTHON != x && ( $here > $here/a || a ) ]] && echo tested
while read -r line; do echo "$line"; done < <(echo ./step.sh)
"""


@pytest.mark.parametrize(
    ("shell", "script"), [("sh", PORTABLE + OF_SH), ("bash", PORTABLE + OF_BASH)], ids=["sh", "bash"]
)
def test_it_prints_the_same(tmp_path, shell, script):
    files = {"run.sh": script, "step.sh": '#!/bin/sh\necho step "$@"; exit 3', "a b.yaml": "ab\n", "c.yaml": "c\n"}
    project = Project(tmp_path, files | {"empty.sh": ""})
    live = subprocess.check_output([shell, "run.sh"], cwd=project.root, env=project.env, text=True)
    job = project.submit(shell, "run.sh")
    project.spoil(["run.sh", "step.sh"])
    assert job.run() == live.strip()
    assert job.log == ""


PIECES = [*" \n\\'\"`(){}<>|&;$#=", "$(", "${", "<<", "((", "$0", "[[ ", " ]]", "case", " in ", "esac", ";;", "a", "2"]


@given(st.lists(st.sampled_from(PIECES)).map("".join).map(str.encode))
def test_any_text_is_split_in_place_or_called_unreadable(text):
    try:
        parsed = shell_words.parse(text)
    except shell_words.Unreadable:
        return
    for word in [*(word for words in parsed.commands for word in words), *parsed.own_paths]:
        assert word.text
        assert text[word.start : word.end] == word.text
