global:
  scrape_interval: 5s
  evaluation_interval: 15s

rule_files:
  - alerts.yml

scrape_configs:
  - job_name: loramux  # The alerts and the dashboard look for this name.
    authorization:
      credentials_file: /var/lib/loramux-metrics/metrics.key  # Without it, a scrape names no tenant or adapter.
    static_configs:
      - targets: [loramux:8002]
