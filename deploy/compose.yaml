# docker compose -f deploy/compose.yaml up --build
#
# Ports are published on loopback only, since callers need no key unless LORAMUX_ADMIN_KEY is set.
name: loramux

services:
  loramux:
    build: ..
    image: loramux:0.1.0-cpu
    environment:
      LORAMUX_ALLOW_ANONYMOUS: "true"
      LORAMUX_METRICS_KEY_FILE: /var/lib/loramux-metrics/metrics.key  # It makes this, and Prometheus reads it.
      # These are passed on if your shell has them.
      LORAMUX_ADMIN_KEY:
      LORAMUX_BASES:
      LORAMUX_QUANTIZATION:
      HF_TOKEN:
    ports: ["127.0.0.1:8000:8000", "127.0.0.1:8001:8001"]
    volumes:
      - data:/var/lib/loramux
      - models:/var/cache/loramux
      - metrics-key:/var/lib/loramux-metrics
    shm_size: 1gb
    stop_grace_period: 65s
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    restart: unless-stopped

  # Its port is not published, since it would name every tenant to a caller with no key.
  prometheus:
    image: prom/prometheus:v3.5.0
    group_add: ["10001"]  # loramux's, which may read the key.
    volumes:
      - ./prometheus:/etc/prometheus:ro
      - prometheus:/prometheus
      - metrics-key:/var/lib/loramux-metrics:ro
    depends_on: [loramux]  # The key's volume takes its owner from that image.
    restart: unless-stopped

  grafana:
    image: grafana/grafana:12.1.1
    environment:
      # With keys on, log in as `admin` with the admin key. Otherwise these are empty, and grafana.ini holds.
      GF_AUTH_ANONYMOUS_ENABLED: ${LORAMUX_ADMIN_KEY:+false}
      GF_AUTH_DISABLE_LOGIN_FORM: ${LORAMUX_ADMIN_KEY:+false}
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: ${LORAMUX_ADMIN_KEY:+false}
      GF_SECURITY_ADMIN_PASSWORD: ${LORAMUX_ADMIN_KEY:-}
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/loramux.json
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_ANALYTICS_CHECK_FOR_UPDATES: "false"
      GF_ANALYTICS_CHECK_FOR_PLUGIN_UPDATES: "false"
      GF_PLUGINS_PREINSTALL_DISABLED: "true"
    ports: ["127.0.0.1:3000:3000"]
    volumes:
      - ./grafana/grafana.ini:/etc/grafana/grafana.ini:ro
      - ./grafana/datasources.yaml:/etc/grafana/provisioning/datasources/loramux.yaml:ro
      - ./grafana/dashboards.yaml:/etc/grafana/provisioning/dashboards/loramux.yaml:ro
      - ./grafana/dashboard.json:/etc/grafana/dashboards/loramux.json:ro
    depends_on: [prometheus]
    restart: unless-stopped

volumes:
  data:
  models:
  metrics-key:
  prometheus:
