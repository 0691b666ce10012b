# Prometheus alerts for segmentd. Every server of a fleet reports the same feeds and deliveries, so those alerts are
# grouped by job. alerts.test.yaml tests them: promtool test rules alerts.test.yaml
groups:
  - name: segmentd
    rules:
      - alert: SegmentdFeedStale
        expr: max by (job, feed) (segmentd_feed_stale) == 1
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.feed }} is overdue, and its listeners will expire. Run `segmentd status`, then ask the partner."

      - alert: SegmentdFeedDamaged
        expr: segmentd_feed_damaged == 1
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} does not serve {{ $labels.feed }}. `segmentd status` names the damaged file."

      - alert: SegmentdDeliveryHeld
        expr: max by (job) (segmentd_deliveries{state="HELD"}) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Deliveries held: {{ $value }}. `segmentd status held` says why; release or replace them."

      - alert: SegmentdDeliveryRefused
        expr: max by (job, state) (segmentd_deliveries{state=~"REJECTED|UNRECOGNIZED"}) > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "Deliveries {{ $labels.state }}: {{ $value }}. `segmentd status` says what to tell the partner."

      - alert: SegmentdErrors
        expr: segmentd_errors > 0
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
