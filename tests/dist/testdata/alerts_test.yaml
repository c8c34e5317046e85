# Each alert must fire for job remotedram, and not for remotedram-well.
rule_files: [../../../deploy/alerts.yaml]
tests:
  - interval: 1m
    input_series:
      - {series: 'up{job="remotedram", instance="a"}', values: 0x60}
      - {series: 'up{job="remotedram-well", instance="b"}', values: 1x60}
    alert_rule_test:
      - eval_time: 30m
        alertname: RemotedramNodeUnreachable
        exp_alerts:
          - exp_labels: {job: remotedram, instance: a, severity: warning}
            exp_annotations: {summary: "a cannot be scraped. See its log, and rdram status."}
  - interval: 1m
    input_series:
      - {series: 'remotedram_leased{job="remotedram", instance="a"}', values: 0x60}
      - {series: 'remotedram_leased{job="remotedram-well", instance="b"}', values: 1x60}
    alert_rule_test:
      - eval_time: 30m
        alertname: RemotedramNodeNotServing
        exp_alerts:
          - exp_labels: {job: remotedram, instance: a, severity: critical}
            exp_annotations: {summary: "a has no lease: it is cut off, or there is no quorum."}
  - interval: 1m
    input_series:
      - {series: 'remotedram_cluster_lost_partitions{job="remotedram", instance="a"}', values: 2x60}
      - {series: 'remotedram_cluster_lost_partitions{job="remotedram-well", instance="b"}', values: 0x60}
    alert_rule_test:
      - eval_time: 30m
        alertname: RemotedramDataLost
        exp_alerts:
          - exp_labels: {job: remotedram, severity: critical}
            exp_annotations: {summary: "Some partitions have no replica that is up. Bring their nodes back."}
  - interval: 1m
    input_series:
      - {series: 'remotedram_cluster_under_replicated_partitions{job="remotedram", instance="a"}', values: 9x60}
      - {series: 'remotedram_cluster_under_replicated_partitions{job="remotedram-well", instance="b"}', values: 0x60}
    alert_rule_test:
      - eval_time: 30m
        alertname: RemotedramUnderReplicated
        exp_alerts:
          - exp_labels: {job: remotedram, severity: warning}
            exp_annotations: {summary: "Some partitions lack replicas. Add a node, or free some room."}
  - interval: 1m
    input_series:
      - {series: 'remotedram_memory_used_bytes{job="remotedram", instance="a"}', values: 95x60}
      - {series: 'remotedram_memory_used_bytes{job="remotedram-well", instance="b"}', values: 95x60}
      - {series: 'remotedram_memory_bytes{job="remotedram", instance="a"}', values: 100x60}
      - {series: 'remotedram_memory_bytes{job="remotedram-well", instance="b"}', values: 100x60}
      - {series: 'remotedram_evicted_keys_total{job="remotedram", instance="a"}', values: 0x60}
      - {series: 'remotedram_evicted_keys_total{job="remotedram-well", instance="b"}', values: 0+5x60}
    alert_rule_test:
      - eval_time: 30m
        alertname: RemotedramMemoryFull
        exp_alerts:
          - exp_labels: {job: remotedram, instance: a, severity: warning}
            exp_annotations: {summary: "a is nearly full, and neither spills nor evicts. Delete keys, or add a node."}
  - interval: 1m
    input_series:
      - {series: 'remotedram_disk_used_bytes{job="remotedram", instance="a"}', values: 95x60}
      - {series: 'remotedram_disk_used_bytes{job="remotedram-well", instance="b"}', values: 50x60}
      - {series: 'remotedram_disk_bytes{job="remotedram", instance="a"}', values: 100x60}
      - {series: 'remotedram_disk_bytes{job="remotedram-well", instance="b"}', values: 100x60}
    alert_rule_test:
      - eval_time: 30m
        alertname: RemotedramDiskFull
        exp_alerts:
          - exp_labels: {job: remotedram, instance: a, severity: warning}
            exp_annotations: {summary: "The disk of a is nearly full. Delete keys, or raise --disk."}
  - interval: 1m
    input_series:
      - {series: 'remotedram_disk_stuck{job="remotedram", instance="a"}', values: 1x60}
      - {series: 'remotedram_disk_stuck{job="remotedram-well", instance="b"}', values: 0x60}
    alert_rule_test:
      - eval_time: 30m
        alertname: RemotedramDiskStuck
        exp_alerts:
          - exp_labels: {job: remotedram, instance: a, severity: critical}
            exp_annotations: {summary: "a cannot write to its disk. rdram status says why."}
  - interval: 1m
    input_series:
      - {series: 'remotedram_disk_damaged_reads_total{job="remotedram", instance="a"}', values: 0x10 1x50}
      - {series: 'remotedram_disk_damaged_reads_total{job="remotedram-well", instance="b"}', values: 0x60}
    alert_rule_test:
      - eval_time: 30m
        alertname: RemotedramDiskDamaged
        exp_alerts:
          - exp_labels: {job: remotedram, instance: a, severity: critical}
            exp_annotations: {summary: "a has read damaged data. Drain it, and check its disk."}
  - interval: 1m
    input_series:
      - {series: 'remotedram_prefix_bytes{job="remotedram", instance="a", prefix="p/"}', values: 95x60}
      - {series: 'remotedram_prefix_bytes{job="remotedram-well", instance="b", prefix="p/"}', values: 5x60}
      - {series: 'remotedram_prefix_quota_bytes{job="remotedram", instance="a", prefix="p/"}', values: 100x60}
      - {series: 'remotedram_prefix_quota_bytes{job="remotedram-well", instance="b", prefix="p/"}', values: 100x60}
    alert_rule_test:
      - eval_time: 30m
        alertname: RemotedramQuotaNearlyUsed
        exp_alerts:
          - exp_labels: {job: remotedram, prefix: p/, severity: info}
            exp_annotations: {summary: "Prefix p/ has used most of its quota, which is normal for a cache."}
  - interval: 1m
    input_series:
      - {series: 'remotedram_quarantined_bytes{job="remotedram", instance="a"}', values: 20x60}
      - {series: 'remotedram_quarantined_bytes{job="remotedram-well", instance="b"}', values: 0x60}
      - {series: 'remotedram_memory_bytes{job="remotedram", instance="a"}', values: 100x60}
      - {series: 'remotedram_memory_bytes{job="remotedram-well", instance="b"}', values: 100x60}
    alert_rule_test:
      - eval_time: 30m
        alertname: RemotedramMemoryQuarantined
        exp_alerts:
          - exp_labels: {job: remotedram, instance: a, severity: warning}
            exp_annotations: {summary: "Stopped clients hold memory of a. rdram status names them."}
  - interval: 1m
    input_series:
      - {series: 'remotedram_refusals_total{job="remotedram", instance="a", reason="access"}', values: 0+3x60}
      - {series: 'remotedram_refusals_total{job="remotedram-well", instance="b", reason="access"}', values: 7x60}
    alert_rule_test:
      - eval_time: 30m
        alertname: RemotedramRefusals
        exp_alerts:
          - exp_labels: {job: remotedram, instance: a, reason: access, severity: warning}
            exp_annotations: {summary: "a keeps refusing callers (access). Its log names them."}
  - interval: 1m
    input_series:
      - {series: 'remotedram_certificate_expiry_timestamp_seconds{job="remotedram", instance="a"}', values: 86400x60}
      - {series: 'remotedram_certificate_expiry_timestamp_seconds{job="remotedram-well", instance="b"}', values: 9000000x60}
    alert_rule_test:
      - eval_time: 30m
        alertname: RemotedramCertificateExpiring
        exp_alerts:
          - exp_labels: {job: remotedram, instance: a, severity: warning}
            exp_annotations: {summary: "The certificate of a expires within 30 days. See rdram secrets --renew."}
  - interval: 1m
    input_series:
      - {series: 'remotedram_reload_failed{job="remotedram", instance="a"}', values: 1x60}
      - {series: 'remotedram_reload_failed{job="remotedram-well", instance="b"}', values: 0x60}
    alert_rule_test:
      - eval_time: 30m
        alertname: RemotedramReloadFailed
        exp_alerts:
          - exp_labels: {job: remotedram, instance: a, severity: warning}
            exp_annotations: {summary: "a could not reload, so revoked tokens still work there. See its log."}
