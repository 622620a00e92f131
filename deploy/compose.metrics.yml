# Add this file to a node's compose files (Compose 2.23.1 or newer). It runs Prometheus as
# an agent, which scrapes the replicas on the node's own network, and sends their metrics
# to the fleet's Prometheus. So no port of a replica is published: whoever reaches one
# can stop its round.
services:
  poc-metrics:
    image: prom/prometheus:v2.53.3
    restart: unless-stopped
    command:
      - --enable-feature=agent
      - --config.file=/etc/prometheus/agent.yml
    configs:
      - source: poc-metrics
        target: /etc/prometheus/agent.yml

configs:
  poc-metrics:
    content: |
      global:
        # A round lasts only about three minutes.
        scrape_interval: 5s
      remote_write:
        - url: ${FLEET_PROMETHEUS:?the URL of the one Prometheus}/api/v1/write
          queue_config:
            batch_send_deadline: 1s
      scrape_configs:
        # The node manager's metrics leave out PoC's, and its proxy picks another replica
        # for each request.
        - job_name: vllm-poc
          static_configs:
            - targets: [":5001", ":5002", ":5003", ":5004", ":5005", ":5006", ":5007", ":5008"]
              labels:
                node: "${FLEET_NODE:?a name that no other node has}"
          relabel_configs:
            - source_labels: [__address__]
              regex: ":500[1-${FLEET_REPLICAS:?how many replicas the node runs, 1 to 8}]"
              action: keep
            - source_labels: [node, __address__]
              separator: ""
              target_label: instance
            - source_labels: [__address__]
              replacement: "${FLEET_MANAGER:?the service name of the node manager}$$1"
              target_label: __address__
