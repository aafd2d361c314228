# Example alerts for the figures of `gpuctl metrics`. Copy the file, and name it under rule_files in prometheus.yml.
groups:
  - name: gpud
    rules:
      - alert: GpudDown
        expr: gpud_up == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "gpud does not answer on {{ $labels.instance }}"
          description: "Running jobs go on, and no others start. See `systemctl status gpud`."
      - alert: GpudGrantsPaused
        expr: gpud_grants_paused == 1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "No GPU is being granted on {{ $labels.instance }}"
          description: "The driver or the disk is failing. `gpuctl ls` says which."
      - alert: GpudHistoryFailing
        expr: gpud_history_failing == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "gpud cannot keep its history on {{ $labels.instance }}"
          description: "Jobs go on, and the journal grows. `gpud check` has the remedy."
      - alert: GpudGpuFaulty
        expr: gpud_gpu_state{state="faulty"} == 1 unless on (instance) gpud_grants_paused == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "GPU {{ $labels.gpu }} of {{ $labels.instance }} is faulty"
          description: "`gpuctl ls` gives the reason."
      - alert: GpudGpuBlocked
        expr: gpud_gpu_state{state=~"stuck|busy"} == 1
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "GPU {{ $labels.gpu }} of {{ $labels.instance }} is {{ $labels.state }}"
          description: "Something without a lease keeps it from being granted. `gpuctl ls` names it."
      - alert: GpudFenceOff
        expr: gpud_enforcement_lapsed == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The fence or the lock is off on {{ $labels.instance }}"
          description: "`sudo gpud check` says how to mend it."
      - alert: GpudResumeFailed
        expr: increase(gpud_suspend_failures_total{step="resume"}[1h]) > 0
        labels: {severity: warning}
        annotations:
          summary: "A suspended job could not be resumed on {{ $labels.instance }}"
          description: "`gpuctl events` names the job, and gives the driver's error."
      - alert: GpudIdleWhileOthersWait
        expr: gpud_idle_gpus > 0 and on (instance) gpud_longest_wait_seconds > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.user }} holds idle GPUs on {{ $labels.instance }} while jobs wait"
          description: "Ask them to end the job, or set `reclaim` under `[idle]`."
      - alert: GpudLongWait
        expr: gpud_longest_wait_seconds > 2 * 86400
        labels: {severity: info}
        annotations:
          summary: "A job of {{ $labels.user }} has waited over two days on {{ $labels.instance }}"
          description: "`gpuctl show` says who is in its way."
