# The fleet's one Prometheus. Start it with --web.enable-remote-write-receiver, since each
# node sends its own metrics, as compose.metrics.yml sets up.
global:
  # A round lasts only about three minutes.
  evaluation_interval: 5s

rule_files:
  - alerts.yml

alerting:
  alertmanagers:
    - static_configs:
        - targets: []  # Such as "alertmanager:9093".
