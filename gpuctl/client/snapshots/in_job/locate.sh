#!/bin/sh
# Tells a job's shell where a file is. view.py does the same for Python.
#   locate.sh read PATH...       prints each path, or that of its copy if it is frozen
#   locate.sh run PATH WORD...   the same for one path, but a shell script's copy is the adapted one
#   locate.sh write PATH...      prints each path, and notes that the file is to be read live from now on
#   locate.sh edit PATH...       the same, for a write that starts from what the live file has
#   locate.sh exec USES WORD...  executes the command. USES, such as 1=run,3=read, says which words are such paths
snapshot=${0%/python/*}
written=${snapshot%/*}/written
job_path=$PATH
PATH=$PATH:/usr/bin:/bin
root=$(readlink -- "$snapshot/source")

# Sets $name to the file's name in the snapshot, and fails if it was not copied.
is_copied() {
    case $1 in '' | -*) return 1 ;; esac
    # Links are followed only on the second try, since one may have been changed after the submit.
    for links in -ms -m; do
        case $links$1 in -ms*..*) continue ;; esac
        name=$(realpath "$links" -- "$1" 2>/dev/null)
        case $name in "$root"/*) name=${name#"$root"} && [ -f "$snapshot/files$name" ] && return ;; esac
    done
    return 1
}

is_written() {
    [ -f "$written$name" ] && [ "$(date -r "$written$name" +%s%N)" -ge "${GPUD_SNAPSHOT_TIME:-0}" ]
}

has_changed() {
    ! cmp -s -- "$snapshot/files$name" "$root$name"
}

# Sets $found.
find_for() {
    found=$2
    if ! is_copied "$2"; then
        [ "$1" != run ] || report_live "$2"
    elif [ "$1" = write ] || [ "$1" = edit ]; then
        if [ "$1" = edit ] && ! is_written && has_changed; then
            echo "gpud: ${name#/} has changed since the job was submitted, and the job edits it as it is now" >&2
        fi
        mkdir -p -- "$written${name%/*}" && : >"$written$name"
    elif is_written; then
        :
    elif [ "$1" = run ] && [ -f "$snapshot/shell$name" ]; then
        found=$snapshot/shell$name
    else
        found=$snapshot/files$name
        if [ "$1" = read ] && has_changed; then
            echo "gpud: ${name#/} has changed since the job was submitted, and is read as it was then" >&2
        fi
    fi
}

# A script beside frozen files is the user's own. One in a folder such as .venv is not.
report_live() {
    real=$(realpath -m -- "$1" 2>/dev/null)
    folder=${real%/*}
    case $folder/ in "$root"/*) ;; *) return ;; esac
    if [ -f "$real" ] && [ -d "$snapshot/files${folder#"$root"}" ]; then
        echo "gpud: $real is not in the snapshot, so it runs as it is now" >&2
    fi
}

use=$1
shift
if [ "$use" = exec ]; then
    uses=,$1, number=0
    shift
    for word do
        shift
        number=$((number + 1))
        case $uses in *,$number=*)
            use=${uses#*,"$number"=}
            case $word in -*=*) option=${word%%=*}= ;; *) option= ;; esac
            find_for "${use%%,*}" "${word#"$option"}"
            word=$option$found
            ;;
        esac
        set -- "$@" "$word"
    done
    PATH=$job_path
    exec "$@"
fi
for word do
    found=$word
    [ "$use" = none ] || find_for "$use" "$word"
    [ "$use" != run ] || use=none
    printf '%s\n' "$found"
done
