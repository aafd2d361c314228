# The job's BASH_ENV, which bash reads before its script. It catches a frozen script that was started in a way that
# could not be seen at submit, as by xargs or make, and starts bash again on the copy.
if [[ $0 != "${GPUD_SNAPSHOT-}"/* && ${0##*/} != bash && -d ${GPUD_SNAPSHOT-}/shell ]]; then
    _gpud_copy=$("$GPUD_SNAPSHOT"/python/_gpud_snapshot/locate.sh run "$0")
    if [[ $_gpud_copy == "$GPUD_SNAPSHOT"/shell/* ]]; then
        mapfile -d '' _gpud_words </proc/$$/cmdline
        _gpud_words[${#_gpud_words[@]} - $# - 1]=$_gpud_copy
        exec "$BASH" "${_gpud_words[@]:1}"
    fi
    unset _gpud_copy
fi
if [[ -f ${GPUD_SNAPSHOT_BASH_ENV-} ]]; then
    . "$GPUD_SNAPSHOT_BASH_ENV"
fi
