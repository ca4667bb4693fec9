# Example alert rules for Prometheus. They assume a scrape job named mecfl.
# Every server reports the whole federation, so each rule aggregates over the servers.
groups:
  - name: mecfl
    rules:
      - alert: MecflServerDown
        expr: up{job="mecfl"} == 0
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "The server at {{ $labels.instance }} does not respond."

      - alert: MecflPeerUnreachable
        expr: min by (server) (mecfl_server_online) == 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "Another server cannot reach {{ $labels.server }}."

      - alert: MecflDiskLow
        expr: mecfl_disk_free_bytes < 500e6
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} has {{ $value | humanize }}B left for checkpoints."

      - alert: MecflJobFailed
        # Fires for one hour only, because a failed job stays listed permanently.
        expr: >-
          max by (job_name) (mecfl_job_state{state="failed"}) == 1
          and max by (job_name) (min_over_time(mecfl_job_state{state="failed"}[1h])) == 0
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.job_name }} failed; `mecfl status` says why."

      - alert: MecflJobStalled
        # The 30 minutes without a round start when the pause for min_round_interval ends.
        expr: >-
          max by (job_name) (mecfl_job_state{state=~"running|waiting"}) == 1
          and max by (job_name) (changes(mecfl_job_round[15m])) == 0
          unless max by (job_name) (mecfl_job_next_round_timestamp_seconds) > time() - 15 * 60
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.job_name }} completes no rounds; `mecfl status` says what it waits for."

      - alert: MecflScoreFell
        # Each task's primary metric. Only accuracy is a proportion; the others can be negative.
        expr: >-
          max by (model, metric) (
            max_over_time(mecfl_model_score{metric=~"accuracy|r2|skill"}[1h]) - mecfl_model_score
          ) > 0.1
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: 'The {{ $labels.metric }} of {{ $labels.model }} is {{ $value | printf "%.2f" }} below its best.'

      - alert: MecflModelNoBetterThanBaseline
        # Fires for one hour after a job is done, because it stays listed permanently.
        expr: >-
          max by (job_name, model) (mecfl_model_beats_baseline) == 0
          and on (job_name) mecfl_job_state{state="done"} == 1
          and on (job_name) min_over_time(mecfl_job_state{state="done"}[1h]) == 0
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.model }} does not beat its baseline; `mecfl status JOB` has the scores."

      - alert: MecflDeviceUnusable
        expr: max by (device) (mecfl_device_condition{condition=~"unusable|declining|absent"}) == 1
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.device }} is online and takes no part; `mecfl explain` says why."

      - alert: MecflDeviceOffline
        expr: max by (device) (mecfl_device_online) == 0
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.device }} is offline."

      - alert: MecflDeviceHot
        expr: max by (device) (mecfl_device_temperature_celsius) >= 80
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.device }} is at {{ $value | humanize }} °C."

      - alert: MecflDeviceRejected
        # An honest device is rejected occasionally, and an attacker in nearly every round.
        expr: >-
          max by (device, cluster) (avg_over_time(mecfl_device_rejected[15m])) > 0.5
          and on (cluster) (mecfl_job_round and on (job_name) mecfl_job_state{state="running"} == 1)
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "Most updates of {{ $labels.device }} are rejected; `mecfl explain` says why."

      - alert: MecflCertificateExpiring
        # A connected device's certificate is renewed long before this.
        expr: max by (device) (mecfl_device_certificate_expiry_timestamp_seconds) - time() < 7 * 86400
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.device }} must connect within 7 days, or be readmitted."
