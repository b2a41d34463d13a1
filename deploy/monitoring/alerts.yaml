# Prometheus alert rules. They need the target labels `deployment`, `pool` and `process`.
groups:
  - name: kvferry
    rules:
      - alert: KvferryRouterDown
        expr: up{pool="router"} == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.deployment }}: the router does not answer. See `kvferry logs FILE router`."

      - alert: KvferryNoRoute
        # A first start can take hours, so this waits until the deployment has been ready once.
        expr: kvferry_ready == 0 and max_over_time(kvferry_ready[1d]) == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.deployment }}: no engine can serve. The router's /ready says why."

      - alert: KvferryEngineOut
        expr: kvferry_engine_ready == 0 and max_over_time(kvferry_engine_ready[1d]) == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.deployment }}: {{ $labels.engine }} is out of service. See `kvferry status`."

      - alert: KvferryEngineFlapping
        expr: changes(kvferry_engine_ready[1h]) >= 6
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.deployment }}: {{ $labels.engine }} keeps leaving service. See its log."

      - alert: KvferryPairAvoided
        expr: kvferry_pair_healthy == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.deployment }}: handoffs from {{ $labels.prefill }} to {{ $labels.decode }} fail. Run `kvferry doctor` between their nodes."

      - alert: KvferryWrongAnswers
        expr: kvferry_pair_quarantined == 1
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.deployment }}: {{ $labels.prefill }} to {{ $labels.decode }} gave wrong answers, and is quarantined."

      - alert: KvferryCanariesBehind
        expr: kvferry_canary_age_seconds > 1800
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.deployment }}: a rank has had no canary for {{ $value | humanizeDuration }}."

      - alert: KvferryRequestsFailing
        expr: >
          sum by (deployment) (rate(kvferry_requests_total{status=~"5.."}[5m]))
          / sum by (deployment) (rate(kvferry_requests_total[5m])) > 0.01
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.deployment }}: {{ $value | humanizePercentage }} of requests fail."

      - alert: KvferryStreamsBreaking
        expr: sum by (deployment) (increase(kvferry_broken_streams_total{outcome="failed"}[10m])) > 5
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.deployment }}: streams break off, and cannot be resumed."

      - alert: KvferryOverloaded
        expr: >
          sum by (deployment) (rate(kvferry_requests_total{status="429"}[5m]))
          / sum by (deployment) (rate(kvferry_requests_total[5m])) > 0.01
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.deployment }}: {{ $value | humanizePercentage }} of requests are turned away. Add replicas."

      - alert: KvferryHandoffsSlow
        # The longest prompts cross a fast path in well under a second, and TCP in several.
        expr: histogram_quantile(0.5, sum by (deployment, le) (rate(kvferry_handoff_seconds_bucket[5m]))) > 2
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.deployment }}: most handoffs take over 2 s. Decode is full, or caches cross TCP."

      - alert: KvferryCacheFull
        expr: min by (deployment) (vllm:kv_cache_usage_perc{pool=~"decode|aggregated"}) > 0.95
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.deployment }}: every decoding rank's KV cache is full. Add replicas."
