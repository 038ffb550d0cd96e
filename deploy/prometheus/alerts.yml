# Every selector names the job, and the Helm chart adds its namespace there.
# The thresholds are starting points: set them by what your callers expect.
groups:
  - name: loramux
    rules:
      - alert: LoramuxDown
        expr: absent(up{job="loramux"} == 1)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No gateway answers scrapes.

      - alert: LoramuxBaseDown
        expr: max by (namespace, base) (loramux_base_up{job="loramux"}) == 0
        for: 10m  # A new replica takes minutes to load a large base.
        labels: {severity: critical}
        annotations:
          summary: No gateway reaches a replica of {{ $labels.base }}.

      - alert: LoramuxCatalogDown
        expr: min by (namespace) (loramux_catalog_up{job="loramux"}) == 0
        for: 30s  # Before store.max_stale_seconds has passed.
        labels: {severity: critical}
        annotations:
          summary: A gateway cannot reach the database. It stops serving after store.max_stale_seconds.

      - alert: LoramuxServerErrors
        expr: |
          sum by (namespace, base) (rate(loramux_requests_total{job="loramux", status=~"internal|unavailable"}[5m]))
            / sum by (namespace, base) (rate(loramux_requests_total{job="loramux"}[5m]))
            > 0.02
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Over 2% of requests to {{ $labels.base }} fail through no fault of the caller.

      - alert: LoramuxOverloaded
        expr: |
          sum by (namespace, base) (rate(loramux_requests_total{job="loramux", status="overloaded"}[5m]))
            / sum by (namespace, base) (rate(loramux_requests_total{job="loramux"}[5m]))
            > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Over 5% of requests to {{ $labels.base }} find its queue full. Add replicas, or limit the busiest tenant.

      - alert: LoramuxSlowQueue
        expr: |
          histogram_quantile(0.95,
            sum by (namespace, base, le) (rate(loramux_queue_duration_seconds_bucket{job="loramux"}[5m]))
          ) > 2.5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: One request in twenty to {{ $labels.base }} waits over 2.5 seconds to start.

      - alert: LoramuxKvPoolFull
        expr: |
          max by (namespace, base) (loramux_kv_cache_usage_ratio{job="loramux"}) > 0.9
            and sum by (namespace, base) (loramux_requests_waiting{job="loramux"}) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Requests to {{ $labels.base }} wait while its KV pool is over 90% full.

      - alert: LoramuxAdapterCacheChurn
        expr: sum by (namespace, base) (rate(loramux_adapter_load_seconds_sum{job="loramux"}[5m])) > 0.25
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Loading adapters takes {{ $labels.base }} over a quarter of a second each second. Raise adapter_cache_bytes.

      - alert: LoramuxVersionFailing
        expr: |
          sum by (namespace, tenant, adapter, version) (
            rate(loramux_adapter_requests_total{job="loramux", status=~"internal|unavailable|base_changed|unsupported_task"}[5m])
          )
            / sum by (namespace, tenant, adapter, version) (rate(loramux_adapter_requests_total{job="loramux"}[5m]))
            > 0.1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Over 10% of requests to {{ $labels.tenant }}'s {{ $labels.adapter }}@{{ $labels.version }} fail.
