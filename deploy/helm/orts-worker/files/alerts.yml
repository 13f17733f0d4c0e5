# Every selector names the job, which the Helm chart replaces with its own. docs/runbook.md has an entry per alert.
groups:
  - name: orts-worker
    interval: 1m
    rules:
      # An experiment's series move between workers, so growth is taken from the least value that any of them showed.
      - record: experiment:orts_batches_fitted:growth2h
        expr: |
          max by (job, experiment) (last_over_time(orts_batches_fitted_total{job="orts-worker"}[2m]))
          - min by (job, experiment) (min_over_time(orts_batches_fitted_total{job="orts-worker"}[2h]))
      - record: experiment:orts_batches_skipped:growth2h
        expr: |
          sum by (job, experiment) (
            max by (job, experiment, reason) (last_over_time(orts_batches_skipped_total{job="orts-worker", reason!="excluded"}[2m]))
            - min by (job, experiment, reason) (min_over_time(orts_batches_skipped_total{job="orts-worker", reason!="excluded"}[2h]))
          )
      - record: experiment:orts_arm_exposures:sum
        expr: sum by (job, experiment) (max by (job, experiment, arm) (last_over_time(orts_arm_exposures{job="orts-worker"}[2m])))
      - record: experiment:orts_arm_conversions:sum
        expr: sum by (job, experiment) (max by (job, experiment, arm) (last_over_time(orts_arm_conversions{job="orts-worker"}[2m])))
      - record: experiment:orts_arm_exposures:growth2h
        expr: experiment:orts_arm_exposures:sum{job="orts-worker"} - min_over_time(experiment:orts_arm_exposures:sum{job="orts-worker"}[2h])
      - record: experiment:orts_arm_conversions:growth2h
        expr: experiment:orts_arm_conversions:sum{job="orts-worker"} - min_over_time(experiment:orts_arm_conversions:sum{job="orts-worker"}[2h])
      - record: experiment:orts_exposures:growth2h
        expr: |
          max by (job, experiment) (last_over_time(orts_exposures_total{job="orts-worker"}[2m]))
          - min by (job, experiment) (min_over_time(orts_exposures_total{job="orts-worker"}[2h]))
      - record: experiment:orts_late_exposures:growth2h
        expr: |
          max by (job, experiment) (last_over_time(orts_exposures_dropped_total{job="orts-worker", reason="late"}[2m]))
          - min by (job, experiment) (min_over_time(orts_exposures_dropped_total{job="orts-worker", reason="late"}[2h]))
      - record: experiment:orts_late_conversions:growth2h
        expr: |
          max by (job, experiment) (last_over_time(orts_conversions_dropped_total{job="orts-worker", reason="late"}[2m]))
          - min by (job, experiment) (min_over_time(orts_conversions_dropped_total{job="orts-worker", reason="late"}[2h]))

      # A quiet night skips batches too, so the skipped ones must hold traffic that should have converted.
      - alert: OrtsBatchesSkipped
        expr: |
          experiment:orts_batches_skipped:growth2h{job="orts-worker"} > 0
          and experiment:orts_batches_fitted:growth2h{job="orts-worker"} == 0
          and (
            experiment:orts_arm_exposures:growth2h{job="orts-worker"} >= 10000
            or experiment:orts_arm_exposures:growth2h{job="orts-worker"}
              * experiment:orts_arm_conversions:sum{job="orts-worker"}
              / experiment:orts_arm_exposures:sum{job="orts-worker"} >= 20
          )
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.experiment }} has traffic, but every batch of the last two hours was skipped."
      - alert: OrtsContrastsDrifting
        expr: |
          max by (job, experiment) (last_over_time(orts_drifting{job="orts-worker"}[2m])) == 1
          unless on (job, experiment) orts_experiment_info{job="orts-worker", status=~"ended|concluded"}
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The differences between the arms of {{ $labels.experiment }} are changing."
      - alert: OrtsArmStoppedConverting
        expr: |
          max by (job, experiment, arm) (last_over_time(orts_arm_stalled{job="orts-worker"}[2m])) == 1
          unless on (job, experiment) orts_experiment_info{job="orts-worker", status=~"ended|concluded"}
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.arm }} in {{ $labels.experiment }} has stopped converting while the other arms go on."
      - alert: OrtsSampleRatioMismatch
        expr: |
          max by (job, experiment) (last_over_time(orts_sample_ratio_mismatch{job="orts-worker"}[2m])) == 1
          unless on (job, experiment) orts_experiment_info{job="orts-worker", status=~"ended|concluded"}
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The exposures of {{ $labels.experiment }} do not follow the published shares."
      # Equal arms gain nothing and are looked at after every batch, so the loss must be twice the interval's reach.
      - alert: OrtsLosingToEvenSplit
        expr: |
          2 * max by (job, experiment) (last_over_time(orts_gain{job="orts-worker", bound="high"}[2m]))
          < (max by (job, experiment) (last_over_time(orts_gain{job="orts-worker", bound="estimate"}[2m])) < 0)
          unless on (job, experiment) orts_experiment_info{job="orts-worker", status=~"ended|concluded"}
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.experiment }} has earned less than an even split would have."
      # The lifetime test keeps a long batch, which may not have closed in these two hours, from setting it off.
      - alert: OrtsEventsLate
        expr: |
          (
            experiment:orts_late_exposures:growth2h{job="orts-worker"} >= 100
            > 0.05 * experiment:orts_exposures:growth2h{job="orts-worker"}
          ) or (
            experiment:orts_late_conversions:growth2h{job="orts-worker"} >= 20
            > 0.05 * experiment:orts_arm_conversions:growth2h{job="orts-worker"}
            and max by (job, experiment) (orts_conversions_dropped_total{job="orts-worker", reason="late"})
            > 0.01 * experiment:orts_arm_conversions:sum{job="orts-worker"}
          )
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Many events of {{ $labels.experiment }} come after their batch has closed."
      # Waiting for a sparse topic is no fault, and a topic that has died has an alert of its own.
      - alert: OrtsBatchesNotClosing
        expr: |
          max by (job, experiment) (last_over_time(orts_batch_overdue_seconds{job="orts-worker"}[2m])) > 2 * 3600
          unless on (job) (
            orts_topic_silence_seconds{job="orts-worker"} > 600
            and on (job, topic) orts_event_time_held_seconds{job="orts-worker"}
          )
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "A batch of {{ $labels.experiment }} should have closed over two hours ago."

      - record: topic:orts_topic_records:max
        expr: max by (job, topic) (orts_topic_records_total{job="orts-worker"})
      # Silent for as long as it usually takes to get 100 records, or for half of the default ORTS_OUTAGE.
      - alert: OrtsTopicSilent
        expr: |
          (
            max by (job, topic) (last_over_time(orts_topic_silence_seconds{job="orts-worker"}[2m])) > 1800
            > 100 / rate(topic:orts_topic_records:max{job="orts-worker"}[1d])
          ) or max by (job, topic) (last_over_time(orts_topic_silence_seconds{job="orts-worker"}[2m])) > 12 * 3600
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.topic }} is silent while other topics deliver, which holds event time back."
      - alert: OrtsEventsRejected
        expr: |
          sum by (job) (increase(orts_events_total{job="orts-worker", outcome="rejected"}[15m])) >= 100
          > 0.01 * sum by (job) (increase(orts_events_total{job="orts-worker", outcome=~"accepted|rejected"}[15m]))
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Over 1% of the events are rejected.
      - alert: OrtsLagGrowing
        expr: |
          sum by (job) (orts_consumer_lag_records{job="orts-worker"}) > 100000
          > sum by (job) (orts_consumer_lag_records{job="orts-worker"} offset 10m)
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Events arrive faster than the workers read them.
      - alert: OrtsWorkerWaiting
        expr: max by (job, instance) (orts_waiting{job="orts-worker"}) == 1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "The worker at {{ $labels.instance }} is waiting for Kafka, Redis or the schema registry."
      - alert: OrtsWorkerRestarting
        expr: max by (job, instance) (changes(orts_process_start_time_seconds{job="orts-worker"}[30m])) >= 3
        labels: {severity: warning}
        annotations:
          summary: "The worker at {{ $labels.instance }} keeps restarting."
      - alert: OrtsWorkerDown
        expr: max by (job, instance) (up{job="orts-worker"}) == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The worker at {{ $labels.instance }} does not answer."
      - alert: OrtsNoWorkers
        expr: absent(up{job="orts-worker"}) or max by (job) (up{job="orts-worker"}) == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No worker is running, so the shares stand still.
