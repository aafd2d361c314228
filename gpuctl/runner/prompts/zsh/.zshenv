# `gpuctl shell` points ZDOTDIR here. It is put back at once, so zsh goes on to read the user's own files.

if (( ${+GPUD_OWN_ZDOTDIR} )); then
    ZDOTDIR=$GPUD_OWN_ZDOTDIR
    unset GPUD_OWN_ZDOTDIR
else
    unset ZDOTDIR
fi

# It keeps itself last among the hooks, so the mark is added after a theme has rebuilt the prompt.
_gpud_mark_prompt() {
    emulate -L zsh
    [[ -n $GPUD_NO_PROMPT ]] && return
    local mark="(job $GPUD_JOB_ID) "
    [[ -n $GPUD_GPUS ]] && mark="(gpu $GPUD_GPUS) "
    [[ $PS1 == *"$mark"* ]] || PS1=$mark$PS1
    precmd_functions=(${precmd_functions:#_gpud_mark_prompt} _gpud_mark_prompt)
}

# This runs it just before the first prompt, even if .zshrc replaces the list of hooks.
if [[ -o interactive ]] && zmodload zsh/sched; then
    sched +0 _gpud_mark_prompt
fi

if [[ -r ${ZDOTDIR-$HOME}/.zshenv ]]; then
    source "${ZDOTDIR-$HOME}/.zshenv"
fi
