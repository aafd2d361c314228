# A login shell sets PATH anew. In a job of gpud's, the stand-ins that keep containers in the job must stay first.
if [ -n "${GPUD_STAND_INS:-}" ]; then
    PATH=$GPUD_STAND_INS:$PATH
fi
