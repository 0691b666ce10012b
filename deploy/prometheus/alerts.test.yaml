# Each alert fires when it should, and not before.
rule_files: [alerts.yaml]
tests:
  - name: a stale feed alerts once for the whole fleet
    interval: 1m
    input_series:
      - {series: 'segmentd_feed_stale{job="s", instance="a", feed="liveramp/shoes"}', values: 0x9 1x90}
      - {series: 'segmentd_feed_stale{job="s", instance="b", feed="liveramp/shoes"}', values: 0x9 1x90}
      - {series: 'segmentd_feed_stale{job="s", instance="a", feed="triton/Acme/1"}', values: 0x100}
    alert_rule_test:
      - {alertname: SegmentdFeedStale, eval_time: 65m}
      - alertname: SegmentdFeedStale
        eval_time: 75m
        exp_alerts:
          - exp_labels: {job: s, feed: liveramp/shoes, severity: warning}
            exp_annotations:
              summary: liveramp/shoes is overdue, and its listeners will expire. Run `segmentd status`, then ask the partner.

  - name: quiet writers alert once for the whole fleet, and failing writes only if that lasts
    interval: 1m
    input_series:
      - {series: 'segmentd_feed_quiet{job="s", instance="a", feed="events/site"}', values: 0x9 1x30}
      - {series: 'segmentd_feed_quiet{job="s", instance="b", feed="events/site"}', values: 0x9 1x30}
      - {series: 'segmentd_calls_total{job="s", instance="a", method="Write", code="UNAVAILABLE"}', values: 0+5x40}
      - {series: 'segmentd_calls_total{job="s", instance="a", method="Write", code="RESOURCE_EXHAUSTED"}', values: 0 3x40}
    alert_rule_test:
      - {alertname: SegmentdWritersQuiet, eval_time: 14m}
      - alertname: SegmentdWritersQuiet
        eval_time: 16m
        exp_alerts:
          - exp_labels: {job: s, feed: events/site, severity: warning}
            exp_annotations:
              summary: Nobody has written events/site for its quiet_after. Check its writers, and that they reach the loader.
      - {alertname: SegmentdWritesFailing, eval_time: 9m}
      - alertname: SegmentdWritesFailing
        eval_time: 12m
        exp_alerts:
          - exp_labels: {job: s, code: UNAVAILABLE, severity: critical}
            exp_annotations:
              summary: Writes keep failing with UNAVAILABLE. `segmentd status` on the loader lists any errors.

  - name: a held delivery alerts until it is released, and a rejected one later
    interval: 1m
    input_series:
      - {series: 'segmentd_concerns{job="s", instance="a", kind="delivery_held"}', values: 2x10 0x30}
      - {series: 'segmentd_concerns{job="s", instance="a", kind="delivery_rejected"}', values: 1x40}
      - {series: 'segmentd_concerns{job="s", instance="a", kind="delivery_unrecognized"}', values: 0x40}
    alert_rule_test:
      - {alertname: SegmentdDeliveryHeld, eval_time: 4m}
      - alertname: SegmentdDeliveryHeld
        eval_time: 6m
        exp_alerts:
          - exp_labels: {job: s, severity: warning}
            exp_annotations:
              summary: "Deliveries held: 2. `segmentd status held` says why; release or replace them."
      - {alertname: SegmentdDeliveryHeld, eval_time: 12m}
      - {alertname: SegmentdDeliveryRefused, eval_time: 29m}
      - alertname: SegmentdDeliveryRefused
        eval_time: 31m
        exp_alerts:
          - exp_labels: {job: s, kind: delivery_rejected, severity: warning}
            exp_annotations:
              summary: "Deliveries refused: 1. `segmentd status` says what to tell the partner."

  - name: damage alerts at once, and errors only if they last
    interval: 1m
    input_series:
      - {series: 'segmentd_feed_damaged{instance="a", feed="liveramp/shoes"}', values: 0 1x20}
      - {series: 'segmentd_concerns{instance="a", kind="error"}', values: 1x20}
      - {series: 'segmentd_concerns{instance="b", kind="error"}', values: 1x9 0 1x10}
    alert_rule_test:
      - {alertname: SegmentdFeedDamaged, eval_time: 0m}
      - alertname: SegmentdFeedDamaged
        eval_time: 1m
        exp_alerts:
          - exp_labels: {instance: a, feed: liveramp/shoes, severity: critical}
            exp_annotations:
              summary: a does not serve liveramp/shoes. `segmentd status` names the damaged file.
      - {alertname: SegmentdErrors, eval_time: 14m}
      - alertname: SegmentdErrors
        eval_time: 16m
        exp_alerts:
          - exp_labels: {instance: a, kind: error, severity: warning}
            exp_annotations:
              summary: a has errors, such as an inbox that is away. `segmentd status` lists them.

  - name: only the replica that stays behind alerts
    interval: 1m
    input_series:
      - {series: 'segmentd_replica_lag_seconds{instance="a"}', values: 0+60x20}
      - {series: 'segmentd_replica_lag_seconds{instance="b"}', values: 0+60x7 1x12}
    alert_rule_test:
      - {alertname: SegmentdReplicaLag, eval_time: 10m}
      - alertname: SegmentdReplicaLag
        eval_time: 12m
        exp_alerts:
          - exp_labels: {instance: a, severity: critical}
            exp_annotations:
              summary: a is 12m 0s out of step with what is published. `segmentd status` lists any errors.

  - name: unconfirmed opt-outs alert long before --max-lag, sooner if it is short, and also if it is off
    interval: 1m
    input_series:
      - {series: 'segmentd_opt_outs_unconfirmed_seconds{instance="default"}', values: 0+60x20}
      - {series: 'segmentd_max_lag_seconds{instance="default"}', values: 86400x20}
      - {series: 'segmentd_opt_outs_unconfirmed_seconds{instance="short"}', values: 0+60x20}
      - {series: 'segmentd_max_lag_seconds{instance="short"}', values: 600x20}
      - {series: 'segmentd_opt_outs_unconfirmed_seconds{instance="unlimited"}', values: 0+60x20}
    alert_rule_test:
      - {alertname: SegmentdOptOutsUnconfirmed, eval_time: 6m}
      - alertname: SegmentdOptOutsUnconfirmed
        eval_time: 7m
        exp_alerts:
          - exp_labels: {instance: short, severity: critical}
            exp_annotations:
              summary: short has not confirmed its opt-outs for 7m 0s, and refuses lookups at --max-lag. `segmentd status` says why.
      - alertname: SegmentdOptOutsUnconfirmed
        eval_time: 12m
        exp_alerts:
          - exp_labels: {instance: default, severity: critical}
            exp_annotations:
              summary: default has not confirmed its opt-outs for 12m 0s, and refuses lookups at --max-lag. `segmentd status` says why.
          - exp_labels: {instance: short, severity: critical}
            exp_annotations:
              summary: short has not confirmed its opt-outs for 12m 0s, and refuses lookups at --max-lag. `segmentd status` says why.
          - exp_labels: {instance: unlimited, severity: critical}
            exp_annotations:
              summary: unlimited has not confirmed its opt-outs for 12m 0s, and refuses lookups at --max-lag. `segmentd status` says why.

  - name: neither an idle loader nor a short outage counts as unconfirmed opt-outs
    interval: 1m
    input_series:
      - {series: 'segmentd_opt_outs_unconfirmed_seconds{instance="loader"}', values: 61x20}
      - {series: 'segmentd_max_lag_seconds{instance="loader"}', values: 86400x20}
      - {series: 'segmentd_opt_outs_unconfirmed_seconds{instance="replica"}', values: 0+60x9 1x10}
      - {series: 'segmentd_max_lag_seconds{instance="replica"}', values: 86400x20}
    alert_rule_test:
      - {alertname: SegmentdOptOutsUnconfirmed, eval_time: 9m}
      - {alertname: SegmentdOptOutsUnconfirmed, eval_time: 20m}

  - name: slow lookups alert, and neither quick ones nor slow reloads do
    interval: 1m
    input_series:
      - {series: 'segmentd_call_duration_seconds_bucket{instance="a", method="Lookup", code="OK", le="0.01"}', values: 0+980x20}
      - {series: 'segmentd_call_duration_seconds_bucket{instance="a", method="Lookup", code="OK", le="0.05"}', values: 0+1000x20}
      - {series: 'segmentd_call_duration_seconds_bucket{instance="a", method="Lookup", code="OK", le="+Inf"}', values: 0+1000x20}
      - {series: 'segmentd_call_duration_seconds_bucket{instance="b", method="Lookup", code="OK", le="0.01"}', values: 0+995x20}
      - {series: 'segmentd_call_duration_seconds_bucket{instance="b", method="Lookup", code="OK", le="0.05"}', values: 0+1000x20}
      - {series: 'segmentd_call_duration_seconds_bucket{instance="b", method="Lookup", code="OK", le="+Inf"}', values: 0+1000x20}
      - {series: 'segmentd_call_duration_seconds_bucket{instance="b", method="Reload", code="OK", le="0.05"}', values: 0x20}
      - {series: 'segmentd_call_duration_seconds_bucket{instance="b", method="Reload", code="OK", le="+Inf"}', values: 0+1x20}
    alert_rule_test:
      - {alertname: SegmentdLookupsSlow, eval_time: 9m}
      - alertname: SegmentdLookupsSlow
        eval_time: 15m
        exp_alerts:
          - exp_labels: {instance: a, method: Lookup, severity: critical}
            exp_annotations:
              summary: Over 1% of Lookup calls take more than 10 ms on a.

  - name: a dead server alerts whatever its job is called, and another program's does not
    interval: 1m
    input_series:
      - {series: 'up{job="ads", instance="a"}', values: 1x4 0x20}
      - {series: 'segmentd_ready{job="ads", instance="a"}', values: 1x4 stale}
      - {series: 'up{job="segmentd", instance="never-started"}', values: _x4 0x20}
      - {series: 'up{job="other", instance="c"}', values: 0x25}
    alert_rule_test:
      - {alertname: SegmentdDown, eval_time: 5m}
      - alertname: SegmentdDown
        eval_time: 8m
        exp_alerts:
          - exp_labels: {job: ads, instance: a, severity: critical}
            exp_annotations:
              summary: a does not answer. Look at its log, and start it again.
          - exp_labels: {job: segmentd, instance: never-started, severity: critical}
            exp_annotations:
              summary: never-started does not answer. Look at its log, and start it again.
      - {alertname: SegmentdAbsent, eval_time: 8m}
      - alertname: SegmentdAbsent
        eval_time: 11m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: No segmentd server gives metrics. Check that one runs, and that Prometheus scrapes it.

  - name: each further concern alerts once it has lasted, and a short start does not
    interval: 1m
    input_series:
      - {series: 'segmentd_concerns{job="s", instance="a", kind="not_ready"}', values: 1x70}
      - {series: 'segmentd_concerns{job="s", instance="b", kind="not_ready"}', values: 1x10 0x60}
      - {series: 'segmentd_concerns{job="s", instance="a", kind="loader_silent"}', values: 0x9 1x60}
      - {series: 'segmentd_concerns{job="s", instance="a", kind="campaign_paused"}', values: 0x9 2x60}
      - {series: 'segmentd_concerns{job="s", instance="a", kind="no_taxonomy"}', values: 1x70}
      - {series: 'segmentd_concerns{job="s", instance="a", kind="place_abroad"}', values: 0x70}
      - {series: 'segmentd_concerns{job="s", instance="a", kind="delivery_waiting"}', values: 3x70}
    alert_rule_test:
      - {alertname: SegmentdNotReady, eval_time: 14m}
      - alertname: SegmentdNotReady
        eval_time: 16m
        exp_alerts:
          - exp_labels: {job: s, instance: a, kind: not_ready, severity: critical}
            exp_annotations:
              summary: a is not ready for lookups. `segmentd status` says why.
      - {alertname: SegmentdLoaderSilent, eval_time: 14m}
      - alertname: SegmentdLoaderSilent
        eval_time: 16m
        exp_alerts:
          - exp_labels: {job: s, severity: critical}
            exp_annotations:
              summary: The replicas no longer hear from their loader, so no delivery or opt-out can arrive. Start it again.
      - {alertname: SegmentdCampaignPaused, eval_time: 14m}
      - alertname: SegmentdCampaignPaused
        eval_time: 16m
        exp_alerts:
          - exp_labels: {job: s, severity: warning}
            exp_annotations:
              summary: "Accounts with paused campaigns: 2. `segmentd status` says why, and what to do."
      - {alertname: SegmentdFeedUnusable, eval_time: 59m}
      - alertname: SegmentdFeedUnusable
        eval_time: 61m
        exp_alerts:
          - exp_labels: {job: s, kind: no_taxonomy, severity: warning}
            exp_annotations:
              summary: A feed or a place can serve nobody (no_taxonomy). `segmentd status` names it, and says what to do.
      - {alertname: SegmentdDeliveryWaiting, eval_time: 59m}
      - alertname: SegmentdDeliveryWaiting
        eval_time: 61m
        exp_alerts:
          - exp_labels: {job: s, severity: warning}
            exp_annotations:
              summary: "Deliveries that have waited too long: 3. `segmentd status waiting` says what they lack."
