# Scrapes each replica on its own port. The node manager's metrics leave out PoC's, and
# its proxy picks another replica for each request. Run Prometheus on the node's Docker
# network, and replace `mlnode` with the name of the node's container there.
global:
  # A round lasts only about three minutes.
  scrape_interval: 5s
  evaluation_interval: 5s

rule_files:
  - alerts.yml

scrape_configs:
  - job_name: vllm-poc
    static_configs:
      # One entry for each node. A port that has never had a replica raises no alert.
      - labels:
          node: mlnode
        targets:
          - mlnode:5001
          - mlnode:5002
          - mlnode:5003
          - mlnode:5004
          - mlnode:5005
          - mlnode:5006
          - mlnode:5007
          - mlnode:5008
