# For `promtool test rules`: the rules with joins or range vectors fire exactly when expected.
rule_files: [../../../mec_server/monitoring/alerts.yml]
tests:
  - interval: 1m
    input_series:
      - { series: 'mecfl_job_state{job_name="busy", state="running"}', values: 1x120 }
      - { series: 'mecfl_job_round{job_name="busy", cluster="a"}', values: 0+1x120 }
      - { series: 'mecfl_job_state{job_name="stalled", state="waiting"}', values: 1x120 }
      - { series: 'mecfl_job_round{job_name="stalled", cluster="b"}', values: 7x120 }
      - { series: 'mecfl_job_state{job_name="broken", state="failed"}', values: 0x9 1x110 }
      - { series: 'mecfl_device_rejected{device="attacker", cluster="a"}', values: 1x120 }
      - { series: 'mecfl_device_rejected{device="honest", cluster="a"}', values: 0x33 1x2 0x80 }
      - { series: 'mecfl_device_rejected{device="former-attacker", cluster="b"}', values: 1x120 }
      - { series: 'mecfl_job_state{job_name="useless", state="done"}', values: 0x9 1x110 }
      - { series: 'mecfl_model_beats_baseline{job_name="useless", model="useless"}', values: 0x120 }
      - { series: 'mecfl_model_beats_baseline{job_name="busy", model="busy"}', values: 0x120 }
      - { series: 'mecfl_device_condition{device="no-a", condition="unusable"}', values: 1x120 }
      - { series: 'mecfl_device_condition{device="honest", condition="well"}', values: 1x120 }
    promql_expr_test:
      - expr: ALERTS{alertstate="firing"}
        eval_time: 40m
        exp_samples:
          - labels: ALERTS{alertname="MecflJobStalled", alertstate="firing", job_name="stalled", severity="warning"}
            value: 1
          - labels: ALERTS{alertname="MecflJobFailed", alertstate="firing", job_name="broken", severity="critical"}
            value: 1
          - labels: ALERTS{alertname="MecflDeviceRejected", alertstate="firing", cluster="a", device="attacker", severity="warning"}
            value: 1
          - labels: ALERTS{alertname="MecflModelNoBetterThanBaseline", alertstate="firing", job_name="useless", model="useless", severity="warning"}
            value: 1
          - labels: ALERTS{alertname="MecflDeviceUnusable", alertstate="firing", device="no-a", severity="warning"}
            value: 1
    alert_rule_test:
      - { alertname: MecflModelNoBetterThanBaseline, eval_time: 90m, exp_alerts: [] }
      - { alertname: MecflJobFailed, eval_time: 90m, exp_alerts: [] }

  # Both jobs pause for an hour after round 1. One then runs round 2, and the other never does.
  - interval: 1m
    input_series:
      - { series: 'mecfl_job_state{job_name="hourly", state="running"}', values: 1x120 }
      - { series: 'mecfl_job_round{job_name="hourly", cluster="a"}', values: 1x60 2x59 }
      - { series: 'mecfl_job_next_round_timestamp_seconds{job_name="hourly", cluster="a"}', values: 3600x60 7260x59 }
      - { series: 'mecfl_job_state{job_name="overdue", state="running"}', values: 1x120 }
      - { series: 'mecfl_job_round{job_name="overdue", cluster="b"}', values: 1x120 }
      - { series: 'mecfl_job_next_round_timestamp_seconds{job_name="overdue", cluster="b"}', values: 3600x120 }
    alert_rule_test:
      - { alertname: MecflJobStalled, eval_time: 59m, exp_alerts: [] }
      - { alertname: MecflJobStalled, eval_time: 85m, exp_alerts: [] }
      - alertname: MecflJobStalled
        eval_time: 115m
        exp_alerts:
          - exp_labels: { job_name: overdue, severity: warning }
            exp_annotations: { summary: "overdue completes no rounds; `mecfl status` says what it waits for." }

  - interval: 1m
    input_series:
      - { series: 'mecfl_model_score{model="rooms", metric="accuracy"}', values: 0.9x9 0.7x30 }
      - { series: 'mecfl_model_score{model="heat", metric="r2"}', values: 0.5x9 -8.36x30 }
      - { series: 'mecfl_model_score{model="improving", metric="r2"}', values: 0.5x9 0.9x30 }
      - { series: 'mecfl_model_score{model="improving", metric="rmse"}', values: 9x9 4x30 }
    alert_rule_test:
      - alertname: MecflScoreFell
        eval_time: 30m
        exp_alerts:
          - exp_labels: { model: rooms, metric: accuracy, severity: warning }
            exp_annotations: { summary: "The accuracy of rooms is 0.20 below its best." }
          - exp_labels: { model: heat, metric: r2, severity: warning }
            exp_annotations: { summary: "The r2 of heat is 8.86 below its best." }
