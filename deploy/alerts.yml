# Prometheus rules for a fleet. `node` and the job's name come from compose.metrics.yml.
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

      - alert: PocFleetVotesAgainstEveryone
        # In a large fleet, each node gets too few provers for the rule above.
        expr: |
          sum(increase(vllm:poc_validations_total{kind="vote", verdict="fraud"}[10m]))
            > sum(increase(vllm:poc_validations_total{kind="vote", verdict="honest"}[10m]))
          and
          count(sum by (node) (increase(vllm:poc_validations_total{kind="vote", verdict="fraud"}[10m])) > 0) > 2
        labels:
          severity: critical
        annotations:
          summary: The fleet votes against most provers, so they probably vote against its key.
          description: Roll back, then run `vllm poc versus`.

      - alert: PocVotesLost
        expr: increase(vllm:poc_validations_total{kind="vote", verdict=~"abstained|failed|cancelled"}[10m]) > 0
        labels:
          severity: warning
        annotations:
          summary: "A vote of {{ $labels.instance }} was lost: {{ $labels.verdict }}."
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
        # The network counts the early share at 62 s. In a round of hours, a wave of decode
        # nonces can take 96 s.
        expr: min_over_time(vllm:poc_round_active[65s]) == 1 and increase(vllm:poc_artifacts_delivered_total[100s]) == 0
        labels:
          severity: critical
        annotations:
          summary: "The round on {{ $labels.instance }} delivers no artifacts."
          description: Read the replica's log.

      - alert: PocRoundStalls
        # With --disable-log-stats no step is ever counted, and only the rule above holds.
        expr: min_over_time(vllm:poc_round_active[30s]) == 1 and increase(vllm:poc_steps_total[30s]) == 0 and vllm:poc_steps_total > 0
        labels:
          severity: critical
        annotations:
          summary: "The round on {{ $labels.instance }} has made no step for 30 s."
          description: Read the replica's log, and restart it.

      - alert: PocRoundLost
        expr: increase(vllm:poc_round_faults_total[10m]) > 0
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.instance }} has lost a round: {{ $labels.fault }}."
          description: The log's lines that start with "PoC round" give the cause.

      - alert: PocMissesRound
        # A replica that has just ended a round is only ahead of the others.
        expr: max_over_time(vllm:poc_round_active[5m]) == 0 and on () avg(min_over_time(vllm:poc_round_active[45s])) >= 0.5
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} has no round, though half of the fleet or more has one."
          description: Read the logs of the API node and of the node manager.

      # Nonces a minute, from the 100th second of a round. It has no label of the
      # build, so a new build is compared with the old one's past.
      - record: replica:poc_nonces:per_minute
        expr: |
          60 * rate(vllm:poc_nonces_total[100s])
          * on (instance) group_right () (min_over_time(vllm:poc_mining[100s]) == 1)
          * on (instance) group_left (model, cards) max by (instance, model, cards) (vllm:poc_build_info)

      # Waves make the decode scheme's rate uneven, so neither rule can be much tighter.
      - alert: PocBelowItsPeers
        expr: |
          replica:poc_nonces:per_minute
            < on (model, cards, scheme) group_left () 0.6 * quantile by (model, cards, scheme) (0.5, replica:poc_nonces:per_minute)
        for: 40s
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} mines far below the other replicas of {{ $labels.model }} on {{ $labels.cards }}."
          description: Compare their flags, paths and clocks.

      - alert: PocBelowItsPast
        expr: replica:poc_nonces:per_minute < 0.6 * quantile_over_time(0.5, replica:poc_nonces:per_minute[3d] offset 3m)
        for: 40s
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} mines far below its rate of the last 3 days."
          description: See what has changed in its build, flags, paths and clocks.

      - alert: PocEarlyShareLow
        # The network wants half of the usual share, which is a third for a steady miner.
        expr: |
          vllm:poc_round_early_share < 1 / 6 and vllm:poc_round_seconds > 60
          and max_over_time(vllm:poc_mining[10m]) > vllm:poc_mining
        for: 30s
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.instance }} delivered too little in the first third of its {{ $labels.scheme }} round."
          description: A second such round draws votes against the host. Read the replica's log.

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
        for: 30s
        labels:
          severity: critical
        annotations:
          summary: "The replica at {{ $labels.instance }} has stopped answering."
          description: Read the node manager's log.

      - alert: ReplicaNeverUp
        # A large model can take 20 minutes to load, but a round does not wait for it.
        expr: |
          max_over_time(up{job="vllm-poc"}[6h]) == 0 and up{job="vllm-poc"}
          and (up{job="vllm-poc"} offset 20m or up{job="vllm-poc"} and on () vllm:poc_round_active == 1)
        for: 30s
        labels:
          severity: critical
        annotations:
          summary: "The replica at {{ $labels.instance }} has not come up."
          description: Read the node manager's log, and check FLEET_REPLICAS and FLEET_MANAGER.

      - alert: NodeSilent
        expr: |
          count by (node) (count_over_time(up{job="vllm-poc"}[6h]))
          unless count by (node) (count_over_time(up{job="vllm-poc"}[1m]))
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.node }} has sent no metrics for a minute."
          description: Check the machine, and its poc-metrics container.

  - name: vllm-poc-epochs
    interval: 1m
    rules:
      - alert: PocNoRounds
        # For a node without peers, or a fleet that is left out whole. Keep both spans
        # longer than the network's epoch.
        expr: |
          max by (node) (max_over_time(vllm:poc_round_active[26h])) == 0
          and on (node) vllm:poc_round_active offset 26h
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.node }} has had no round for 26 hours."
          description: Read the API node's log, and check that it lists this node.
