global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files: [alerts.yaml]

scrape_configs:
  - job_name: tokenmill
    static_configs:
      - targets: [replica-1:8000, replica-2:8000]
