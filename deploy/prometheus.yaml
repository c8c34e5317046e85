# Use one job for each cluster. Make the job's token with: rdram token secrets prometheus >prometheus.token
rule_files: [alerts.yaml]
scrape_configs:
  - job_name: remotedram
    scrape_interval: 15s
    scheme: https
    authorization: {credentials_file: prometheus.token}
    tls_config: {ca_file: ca.pem, server_name: node.remotedram.invalid}
    static_configs:
      - targets: ["node1:7400", "node2:7400", "node3:7400"]
