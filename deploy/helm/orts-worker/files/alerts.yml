# Every selector names the job, and links begin with the address that the page has in Compose. The Helm chart replaces
# both with its own. docs/runbook.md has an entry for each alert.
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

      # The stop rule with `act` concludes at once, so a winner stays news for an hour after a conclusion.
      - alert: OrtsWinner
        expr: |
          max by (job, experiment, arm) (last_over_time(orts_advice{job="orts-worker", advice="winner"}[2m])) == 1
          and on (job, experiment) last_over_time(orts_experiment_info{job="orts-worker", status!="concluded"}[1h])
          unless on (job, experiment) last_over_time(orts_sample_ratio_mismatch{job="orts-worker"}[2m]) == 1
        labels: {severity: info}
        annotations:
          summary: "{{ $labels.arm }} has won {{ $labels.experiment }}."
          # urlquery writes a space as a plus, and a browser would take the keys . and .. for steps in the path.
          page: &page |-
            http://127.0.0.1:8016/e/{{ if match `^\.\.?$` $labels.experiment }}?key={{ end -}}
            {{ $labels.experiment | urlquery | reReplaceAll `\+` "%20" }}
      # An arm that is promised a least share is there for a purpose.
      - alert: OrtsArmCanBeDropped
        expr: |
          max by (job, experiment, arm) (last_over_time(orts_advice{job="orts-worker", advice="drop"}[2m])) == 1
          unless on (job, experiment, arm) last_over_time(orts_share_limit{job="orts-worker", bound="min"}[2m]) > 0
          unless on (job, experiment) last_over_time(orts_advice{job="orts-worker", advice="winner"}[2m]) == 1
          unless on (job, experiment) last_over_time(orts_sample_ratio_mismatch{job="orts-worker"}[2m]) == 1
          unless on (job, experiment) last_over_time(orts_experiment_info{job="orts-worker", status=~"ended|concluded"}[2m])
        labels: {severity: info}
        annotations:
          summary: "{{ $labels.arm }} in {{ $labels.experiment }} has next to no chance of being the best, and can be dropped."
          page: *page
      # A metric with a long window can show harm after the end, so no status silences this one.
      - alert: OrtsGuardBreached
        expr: max by (job, experiment, metric, arm) (last_over_time(orts_guard_breached{job="orts-worker"}[2m])) == 1
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.arm }} in {{ $labels.experiment }} has breached the guard on {{ $labels.metric }}."
          page: *page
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
          page: *page
      - alert: OrtsContrastsDrifting
        expr: |
          max by (job, experiment) (last_over_time(orts_drifting{job="orts-worker"}[2m])) == 1
          unless on (job, experiment) last_over_time(orts_experiment_info{job="orts-worker", status=~"ended|concluded"}[2m])
        for: 5m
        labels: {severity: warning}
        annotations:
          # The worker words the advice, since it depends on the policy and the decay.
          summary: |-
            The differences between the arms of {{ $labels.experiment }} are changing.
            {{- with printf "last_over_time(orts_drift_remedy_info{job=%q, experiment=%q}[2m])" $labels.job $labels.experiment | query }} {{ first . | label "remedy" }}{{ end }}
          page: *page
      - alert: OrtsArmStoppedConverting
        expr: |
          max by (job, experiment, arm) (last_over_time(orts_arm_stalled{job="orts-worker"}[2m])) == 1
          unless on (job, experiment) last_over_time(orts_experiment_info{job="orts-worker", status=~"ended|concluded"}[2m])
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.arm }} in {{ $labels.experiment }} has stopped converting while the other arms go on."
          page: *page
      # It takes over from the alert above, once the arm has recovered or been disabled.
      - alert: OrtsIncidentNotExcluded
        expr: |
          max by (job, experiment, arm) (last_over_time(orts_arm_incidents{job="orts-worker"}[2m])) > 0
          unless on (job, experiment, arm) last_over_time(orts_arm_stalled{job="orts-worker"}[2m]) == 1
          unless on (job, experiment) last_over_time(orts_experiment_info{job="orts-worker", status="concluded"}[2m])
        for: 5m
        labels: {severity: info}
        annotations:
          summary: "{{ $labels.arm }} in {{ $labels.experiment }} stopped converting for a time, and those batches are not excluded."
          page: *page
      - alert: OrtsSampleRatioMismatch
        expr: |
          max by (job, experiment) (last_over_time(orts_sample_ratio_mismatch{job="orts-worker"}[2m])) == 1
          unless on (job, experiment) last_over_time(orts_experiment_info{job="orts-worker", status=~"ended|concluded"}[2m])
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The exposures of {{ $labels.experiment }} do not follow the published shares."
          page: *page
      # Equal arms gain nothing and are looked at after every batch, so the loss must be twice the interval's reach.
      # Limits on shares can lose by design. The 5% that a guard keeps for the reference is too little for that.
      # Even shares lose or gain a little by the luck of the draw, and that little is known closely.
      - alert: OrtsLosingToEvenSplit
        expr: |
          2 * max by (job, experiment) (last_over_time(orts_gain{job="orts-worker", bound="high"}[2m]))
          < (max by (job, experiment) (last_over_time(orts_gain{job="orts-worker", bound="estimate"}[2m])) < 0)
          unless on (job, experiment) last_over_time(orts_share_limit{job="orts-worker", bound="min"}[2m]) > 0.05
          unless on (job, experiment) last_over_time(orts_share_limit{job="orts-worker", bound="max"}[2m]) < 1
          unless on (job, experiment) stddev by (job, experiment) (last_over_time(orts_allocation_share{job="orts-worker"}[2m]) > 0) < 0.001
          unless on (job, experiment) last_over_time(orts_experiment_info{job="orts-worker", status=~"ended|concluded"}[2m])
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.experiment }} has earned less than an even split would have."
          page: *page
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
          summary: "Many events of {{ $labels.experiment }} come too late to amend their batch."
          page: *page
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
          page: *page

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
      # Workers differ for a while in a rolling change of ORTS_EVENT_TOPICS.
      - alert: OrtsTopicsDiffer
        expr: max by (job, topic) (last_over_time(orts_topic_disputed{job="orts-worker"}[2m])) == 1
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "Only some workers read {{ $labels.topic }}, so batches wait for it."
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

      - alert: OrtsServeDegraded
        expr: max by (job, instance) (orts_serve_degraded{job="orts-worker-serve"}) == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The server of arms at {{ $labels.instance }} is answering without Kafka or Redis."
      - alert: OrtsServeLosingExposures
        expr: sum by (job) (increase(orts_serve_evaluations_total{job="orts-worker-serve", exposure="lost"}[10m])) > 0
        labels: {severity: critical}
        annotations:
          summary: Units are given arms, but their exposures are lost.
