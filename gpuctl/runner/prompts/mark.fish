# `gpuctl shell` has fish read this after the user's own configuration.

# Some themes define their prompt only as the first one is due, so the prompt is wrapped then.
function _gpud_wrap_prompt --on-event fish_prompt
    functions --erase _gpud_wrap_prompt
    if test -n "$GPUD_NO_PROMPT"; or not functions --query fish_prompt
        return
    end
    functions --copy fish_prompt _gpud_own_prompt

    function fish_prompt
        # This comes first, so that it sees the status of the user's command.
        set --local own (_gpud_own_prompt | string collect --no-trim-newlines)
        if test -n "$GPUD_GPUS"
            printf '(gpu %s) %s' $GPUD_GPUS "$own"
        else
            printf '(job %s) %s' $GPUD_JOB_ID "$own"
        end
    end
end
