# Prometheus alerts for segmentd. Those on segmentd_concerns cover all that `segmentd status` says needs attention. Every
# server of a fleet has the same feeds, deliveries and campaigns, so alerts on those are grouped by job.
# alerts.test.yaml tests them: promtool test rules alerts.test.yaml
groups:
  - name: segmentd
    rules:
      # A target is segmentd's if its job's name says so, or if it has given segmentd's metrics in the last week.
      - alert: SegmentdDown
        expr: |
          up{job=~".*segmentd.*"} == 0
            or (up == 0 and on (job, instance) last_over_time(segmentd_ready[1w]))
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} does not answer. Look at its log, and start it again."

      - alert: SegmentdAbsent
        expr: absent(segmentd_ready)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No segmentd server gives metrics. Check that one runs, and that Prometheus scrapes it.

      - alert: SegmentdNotReady
        expr: segmentd_concerns{kind="not_ready"} > 0
        for: 15m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} is not ready for lookups. `segmentd status` says why."

      - alert: SegmentdLoaderSilent
        expr: max by (job) (segmentd_concerns{kind="loader_silent"}) > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: The replicas no longer hear from their loader, so no delivery or opt-out can arrive. Start it again.

      - alert: SegmentdCampaignPaused
        expr: max by (job) (segmentd_concerns{kind="campaign_paused"}) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Accounts with paused campaigns: {{ $value }}. `segmentd status` says why, and what to do."

      # These three name the feed. They stand for
      # segmentd_concerns of feed_stale, id_type_stale, feed_empty, writers_quiet and feed_damaged.
      - alert: SegmentdFeedStale
        expr: max by (job, feed) (segmentd_feed_stale) == 1
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.feed }} is overdue, and its listeners will expire. Run `segmentd status`, then ask the partner."

      - alert: SegmentdWritersQuiet
        expr: max by (job, feed) (segmentd_feed_quiet) == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Nobody has written {{ $labels.feed }} for its quiet_after. Check its writers, and that they reach the loader."

      - alert: SegmentdWritesFailing
        expr: sum by (job, code) (rate(segmentd_calls_total{method="Write", code=~"UNAVAILABLE|RESOURCE_EXHAUSTED"}[5m])) > 0
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "Writes keep failing with {{ $labels.code }}. `segmentd status` on the loader lists any errors."

      - alert: SegmentdFeedDamaged
        expr: segmentd_feed_damaged == 1
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} does not serve {{ $labels.feed }}. `segmentd status` names the damaged file."

      - alert: SegmentdFeedUnusable
        expr: max by (job, kind) (segmentd_concerns{kind=~"no_taxonomy|place_abroad"}) > 0
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "A feed or a place can serve nobody ({{ $labels.kind }}). `segmentd status` names it, and says what to do."

      - alert: SegmentdDeliveryHeld
        expr: max by (job) (segmentd_concerns{kind="delivery_held"}) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Deliveries held: {{ $value }}. `segmentd status held` says why; release or replace them."

      - alert: SegmentdDeliveryRefused
        expr: max by (job, kind) (segmentd_concerns{kind=~"delivery_rejected|delivery_unrecognized"}) > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "Deliveries refused: {{ $value }}. `segmentd status` says what to tell the partner."

      - alert: SegmentdDeliveryWaiting
        expr: max by (job) (segmentd_concerns{kind="delivery_waiting"}) > 0
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "Deliveries that have waited too long: {{ $value }}. `segmentd status waiting` says what they lack."

      - alert: SegmentdErrors
        expr: segmentd_concerns{kind="error"} > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has errors, such as an inbox that is away. `segmentd status` lists them."

      - alert: SegmentdReplicaLag
        expr: segmentd_replica_lag_seconds > 300
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} is {{ $value | humanizeDuration }} out of step with what is published. `segmentd status` lists any errors."

      # An idle loader confirms once a minute, or four times in --max-lag if that is more often. With --max-lag off
      # there is no segmentd_max_lag_seconds, and only the first condition applies.
      - alert: SegmentdOptOutsUnconfirmed
        expr: |
          segmentd_opt_outs_unconfirmed_seconds > 600
            or segmentd_opt_outs_unconfirmed_seconds > segmentd_max_lag_seconds / 2
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} has not confirmed its opt-outs for {{ $value | humanizeDuration }}, and refuses lookups at --max-lag. `segmentd status` says why."

      - alert: SegmentdLookupsSlow
        expr: |
          histogram_quantile(0.99, sum by (job, instance, method, le) (
            rate(segmentd_call_duration_seconds_bucket{method=~"Lookup|IsMember|Match|StreamLookup", code="OK"}[5m])
          )) > 0.01
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "Over 1% of {{ $labels.method }} calls take more than 10 ms on {{ $labels.instance }}."
