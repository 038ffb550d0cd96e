# For `promtool test rules`. A check without `exp_alerts` expects silence.
# Beside each series that should fire is one just short of it, which must not.
rule_files: [../../deploy/prometheus/alerts.yml]
evaluation_interval: 15s

tests:
  - name: one gateway goes, and then the other
    interval: 1m
    input_series:
      - {series: 'up{job="loramux", instance="a"}', values: 0x30}
      - {series: 'up{job="loramux", instance="b"}', values: 1x10 0x20}
      - {series: 'up{job="other"}', values: 1x30}
    alert_rule_test:
      - {alertname: LoramuxDown, eval_time: 10m}
      - {alertname: LoramuxDown, eval_time: 14m}
      - alertname: LoramuxDown
        eval_time: 17m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations: {summary: No gateway answers scrapes.}

  - name: one base is lost to both gateways, and the other to one
    interval: 1m
    input_series:
      - {series: 'loramux_base_up{job="loramux", instance="a", base="bert"}', values: 0x30}
      - {series: 'loramux_base_up{job="loramux", instance="b", base="bert"}', values: 0x30}
      - {series: 'loramux_base_up{job="loramux", instance="a", base="llama"}', values: 0x30}
      - {series: 'loramux_base_up{job="loramux", instance="b", base="llama"}', values: 1x30}
    alert_rule_test:
      - {alertname: LoramuxBaseDown, eval_time: 9m}
      - alertname: LoramuxBaseDown
        eval_time: 11m
        exp_alerts:
          - exp_labels: {severity: critical, base: bert}
            exp_annotations: {summary: No gateway reaches a replica of bert.}

  - name: one gateway loses the database for a moment, and then for good
    interval: 15s
    input_series:
      - {series: 'loramux_catalog_up{job="loramux", instance="a"}', values: 1x20}
      - {series: 'loramux_catalog_up{job="loramux", instance="b"}', values: 1 0 0 1 1 0x15}
    alert_rule_test:
      - {alertname: LoramuxCatalogDown, eval_time: 30s}
      - alertname: LoramuxCatalogDown
        eval_time: 2m  # 45 seconds after the loss, while it still serves
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: A gateway cannot reach the database. It stops serving after store.max_stale_seconds.

  - name: failures and refusals, beside callers' own mistakes
    interval: 1m
    input_series:
      - {series: 'loramux_requests_total{job="loramux", base="bert", status="ok"}', values: 0+90x30}
      - {series: 'loramux_requests_total{job="loramux", base="bert", status="internal"}', values: 0+1.5x30}
      - {series: 'loramux_requests_total{job="loramux", base="bert", status="unavailable"}', values: 0+1.5x30}
      - {series: 'loramux_requests_total{job="loramux", base="bert", status="overloaded"}', values: 0+7x30}
      - {series: 'loramux_requests_total{job="loramux", base="llama", status="invalid_input"}', values: 0+50x30}
      - {series: 'loramux_requests_total{job="loramux", base="llama", status="rate_limited"}', values: 0+45x30}
      - {series: 'loramux_requests_total{job="loramux", base="llama", status="internal"}', values: 0+1x30}
      - {series: 'loramux_requests_total{job="loramux", base="llama", status="overloaded"}', values: 0+4x30}
      - {series: 'loramux_requests_total{job="loramux", base="idle", status="internal"}', values: 7x30}
    alert_rule_test:
      - {alertname: LoramuxServerErrors, eval_time: 4m}
      - alertname: LoramuxServerErrors
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: critical, base: bert}
            exp_annotations: {summary: Over 2% of requests to bert fail through no fault of the caller.}
      - {alertname: LoramuxOverloaded, eval_time: 9m}
      - alertname: LoramuxOverloaded
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, base: bert}
            exp_annotations:
              summary: Over 5% of requests to bert find its queue full. Add replicas, or limit the busiest tenant.

  - name: a tenth of requests wait long, and a twenty-fifth
    interval: 1m
    input_series:
      - {series: 'loramux_queue_duration_seconds_bucket{job="loramux", base="bert", le="2.5"}', values: 0+90x30}
      - {series: 'loramux_queue_duration_seconds_bucket{job="loramux", base="bert", le="5"}', values: 0+100x30}
      - {series: 'loramux_queue_duration_seconds_bucket{job="loramux", base="bert", le="+Inf"}', values: 0+100x30}
      - {series: 'loramux_queue_duration_seconds_bucket{job="loramux", base="llama", le="2.5"}', values: 0+96x30}
      - {series: 'loramux_queue_duration_seconds_bucket{job="loramux", base="llama", le="5"}', values: 0+100x30}
      - {series: 'loramux_queue_duration_seconds_bucket{job="loramux", base="llama", le="+Inf"}', values: 0+100x30}
    alert_rule_test:
      - {alertname: LoramuxSlowQueue, eval_time: 9m}
      - alertname: LoramuxSlowQueue
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, base: bert}
            exp_annotations: {summary: One request in twenty to bert waits over 2.5 seconds to start.}

  - name: a full pool matters only while requests wait
    interval: 1m
    input_series:
      - {series: 'loramux_kv_cache_usage_ratio{job="loramux", base="llama"}', values: 0.95x30}
      - {series: 'loramux_requests_waiting{job="loramux", base="llama"}', values: 3x30}
      - {series: 'loramux_kv_cache_usage_ratio{job="loramux", base="full"}', values: 0.95x30}
      - {series: 'loramux_requests_waiting{job="loramux", base="full"}', values: 0x30}
      - {series: 'loramux_kv_cache_usage_ratio{job="loramux", base="busy"}', values: 0.85x30}
      - {series: 'loramux_requests_waiting{job="loramux", base="busy"}', values: 3x30}
    alert_rule_test:
      - {alertname: LoramuxKvPoolFull, eval_time: 9m}
      - alertname: LoramuxKvPoolFull
        eval_time: 11m
        exp_alerts:
          - exp_labels: {severity: warning, base: llama}
            exp_annotations: {summary: Requests to llama wait while its KV pool is over 90% full.}

  - name: steady loading, and a burst after a restart
    interval: 1m
    input_series:
      - {series: 'loramux_adapter_load_seconds_sum{job="loramux", base="bert"}', values: 0+20x30}
      - {series: 'loramux_adapter_load_seconds_sum{job="loramux", base="llama"}', values: 0+50x5 260+10x25}
    alert_rule_test:
      - {alertname: LoramuxAdapterCacheChurn, eval_time: 14m}
      - alertname: LoramuxAdapterCacheChurn
        eval_time: 22m
        exp_alerts:
          - exp_labels: {severity: warning, base: bert}
            exp_annotations:
              summary: Loading adapters takes bert over a quarter of a second each second. Raise adapter_cache_bytes.

  - name: a canary fails beside a version that only gets bad input
    interval: 1m
    input_series:
      - series: 'loramux_adapter_requests_total{job="loramux", tenant="acme", adapter="intent", version="3", status="ok"}'
        values: 0+600x30
      - series: 'loramux_adapter_requests_total{job="loramux", tenant="acme", adapter="intent", version="3", status="invalid_input"}'
        values: 0+300x30
      - series: 'loramux_adapter_requests_total{job="loramux", tenant="acme", adapter="intent", version="4", status="ok"}'
        values: 0+85x30
      - series: 'loramux_adapter_requests_total{job="loramux", tenant="acme", adapter="intent", version="4", status="base_changed"}'
        values: 0+15x30
    alert_rule_test:
      - {alertname: LoramuxVersionFailing, eval_time: 4m}
      - alertname: LoramuxVersionFailing
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: warning, tenant: acme, adapter: intent, version: "4"}
            exp_annotations: {summary: Over 10% of requests to acme's intent@4 fail.}
