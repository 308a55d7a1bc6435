groups:
  - name: tokenmill
    rules:
      - alert: TokenmillDown
        expr: up{job="tokenmill"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} does not answer."
      - alert: TokenmillFailingRequests
        expr: increase(tokenmill_responses_total{status="500"}[10m]) > 0
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} failed on a request. Its log has the traceback."
      - alert: TokenmillRefusingRequests
        expr: rate(tokenmill_responses_total{status="429"}[2m]) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The queue of {{ $labels.instance }} keeps filling. Add replicas."
      - alert: TokenmillSlowFirstToken
        expr: histogram_quantile(0.95, rate(tokenmill_time_to_first_token_seconds_bucket[5m])) > 10
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "One request in twenty on {{ $labels.instance }} waits over 10 s for its first token."
      - alert: TokenmillShortOfKvCache
        expr: rate(tokenmill_preemptions_total[5m]) > 0.1 and tokenmill_kv_cache_usage_ratio > 0.8
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} keeps recomputing requests. Give it a larger KV cache."
