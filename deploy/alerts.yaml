# Prometheus rules. They expect each replica to be scraped by itself, in a job named opserve.
groups:
  - name: opserve
    rules:
      - alert: OpserveDown
        expr: absent(up{job="opserve"} == 1)
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No replica answers /metrics. Check that one runs, and that Prometheus has the API key.

      - alert: OpserveFailing
        # Probes and scrapes would dilute the share, and a replica that drains fails its probes on purpose.
        expr: |
          sum by (job) (rate(opserve_requests_total{route!~".*/health.*|/metrics", status=~"5.."}[5m]))
            / sum by (job) (rate(opserve_requests_total{route!~".*/health.*|/metrics"}[5m])) > 0.01
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: Over 1% of requests get a 5xx. The log has each one's cause.

      - alert: OpserveOverloaded
        expr: |
          sum by (job) (rate(opserve_requests_total{status="429"}[5m]))
            / sum by (job) (rate(opserve_requests_total{route!~".*/health.*|/metrics"}[5m])) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Over 5% of requests get a 429. Add replicas, or give each more room.

      - alert: OpserveRestarting
        expr: changes(process_start_time_seconds{job="opserve"}[30m]) >= 3
        labels: {severity: warning}
        annotations:
          summary: A replica keeps restarting. Look for a memory limit that is too low, or a failing GPU.

      - alert: OpserveMixedVersions
        expr: count by (job) (count by (job, version) (opserve_build_info)) > 1
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: Replicas have run different versions for an hour. Finish the upgrade, or undo it.
