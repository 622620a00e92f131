# Prometheus rules for a host. `node` and the job's name come from prometheus.yml.
groups:
  - name: vllm-poc-votes
    rules:
      - alert: PocVotesAgainstEveryone
        # Fraud is rare, so a majority of such votes points at this node.
        expr: |
          sum by (node) (increase(vllm:poc_validations_total{kind="vote", verdict="fraud"}[10m]))
            > sum by (node) (increase(vllm:poc_validations_total{kind="vote", verdict="honest"}[10m]))
          and
          sum by (node) (increase(vllm:poc_validations_total{kind="vote", verdict="fraud"}[10m])) > 2.5
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.node }} votes against most provers, so they probably vote against it."
          description: Roll back, then run `vllm poc selftest --reference FILE`.

      - alert: PocVotesLost
        expr: increase(vllm:poc_validations_total{kind="vote", verdict=~"abstained|failed"}[10m]) > 0
        labels:
          severity: warning
        annotations:
          summary: "A vote of {{ $labels.instance }} has {{ $labels.verdict }}."
          description: The log's lines that start with "PoC vote" give the cause.

      - alert: PocCallbacksDropped
        expr: increase(vllm:poc_callbacks_dropped_total[10m]) > 0
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} could not deliver a vote or a result: {{ $labels.reason }}."
          description: Check that the node reaches the network's API, and read that API's log.

      - alert: PocValidationFallsBehind
        expr: vllm:poc_queued_nonces > 0 and vllm:poc_round_active == 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} has had nonces waiting for 5 minutes."
          description: If chat keeps the engine busy, raise POC_SHARE.

      - alert: ReplaysFail
        # 503 is left out, since every replay gets it during a round.
        expr: |
          sum by (node) (increase(vllm:replays_total{status!~"200|503"}[30m]))
            > sum by (node) (increase(vllm:replays_total{status="200"}[30m]))
          and
          sum by (node) (increase(vllm:replays_total{status!~"200|503"}[30m])) > 4.5
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.node }} refuses or fails most replays of other hosts' answers."
          description: Compare its --max-model-len and its parsers with the network's.

  - name: vllm-poc-mining
    rules:
      - alert: PocRoundEarnsNothing
        # A wave of decode nonces can take a minute to finish.
        expr: vllm:poc_round_active == 1 and increase(vllm:poc_nonces_total[90s]) == 0
        for: 90s
        labels:
          severity: critical
        annotations:
          summary: "The round on {{ $labels.instance }} finishes no nonces."
          description: Read the replica's log.

      - alert: PocArtifactsLost
        # `stopped` is a round's last seconds, which come after the window has closed.
        expr: increase(vllm:poc_artifacts_dropped_total{reason!="stopped"}[10m]) > 0
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.instance }} has lost mined artifacts: {{ $labels.reason }}."
          description: The replica's log names the receiver's answer.

      - alert: PocReceiverUnreachable
        # A few attempts fail as each round's window closes.
        expr: vllm:poc_round_active == 1 and ignoring (outcome) increase(vllm:poc_callback_attempts_total{outcome="failed"}[30s]) > 0
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: "The callbacks of the round on {{ $labels.instance }} keep failing."
          description: Artifacts that are undelivered when the round ends earn nothing.

      - alert: PocNonFiniteResults
        expr: increase(vllm:poc_non_finite_vectors_total[10m]) > 0
        labels:
          severity: warning
        annotations:
          summary: "The model on {{ $labels.instance }} overflows, which loses nonces and votes."
          description: Check its dtype, its quantisation and the type of its KV cache.

      - alert: PocSelfCheckFailed
        expr: increase(vllm:poc_self_checks_total{subject="round", outcome="failed"}[1h]) > 0
        labels:
          severity: critical
        annotations:
          summary: "The last {{ $labels.scheme }} round on {{ $labels.instance }} delivered results that a validator may reject."
          description: The replica has left that path. Read the log's lines that start with "PoC self-check", and test its cards.

      - alert: PocSteppedDown
        # Not for a slower path that the operator chose, which fails no check.
        expr: |
          vllm:poc_path{path!="fast"} == 1
          and on (instance, scheme) vllm:poc_self_checks_total{outcome="failed"} > 0
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} runs the {{ $labels.scheme }} scheme on the slower {{ $labels.path }} path."
          description: The log's lines that start with "PoC self-check" say what was wrong.

      - alert: PocSchemeRefused
        expr: sum without (path) (vllm:poc_path) == 0
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.instance }} refuses the {{ $labels.scheme }} scheme, as no path is right there."
          description: The log's lines that start with "PoC self-check" give the cause.

      - alert: ReplicaDown
        expr: up{job="vllm-poc"} == 0 and max_over_time(up{job="vllm-poc"}[6h]) == 1
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: "The replica at {{ $labels.instance }} has stopped answering."
          description: Read the node manager's log.
