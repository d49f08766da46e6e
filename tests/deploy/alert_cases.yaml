# For `promtool test rules`. Each case lists every alert that fires, so the others must be silent.
rule_files: [../../deploy/alerts.yaml]
tests:
  - name: a rolling upgrade, and one that is stuck
    interval: 1m
    input_series:
      - {series: 'up{job="opserve", instance="a"}', values: 1+0x70}
      - {series: 'up{job="opserve", instance="b"}', values: 0+0x70}
      - {series: 'process_start_time_seconds{job="opserve", instance="a"}', values: 1 2+0x69}
      - {series: 'opserve_requests_total{job="opserve", route="/maxpool2d", status="200"}', values: 0+1000x70}
      - {series: 'opserve_requests_total{job="opserve", route="/maxpool2d", status="422"}', values: 0+500x70}
      - {series: 'opserve_requests_total{job="opserve", route="/maxpool2d", status="429"}', values: 0+10x70}
      - {series: 'opserve_requests_total{job="opserve", route="/health/ready", status="503"}', values: 0+60x70}
      - {series: 'opserve_build_info{job="opserve", version="1"}', values: 1+0x70}
      - {series: 'opserve_build_info{job="opserve", version="2"}', values: 1+0x70}
    promql_expr_test:
      - expr: &firing count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 20m
        exp_samples: []
      - expr: *firing
        eval_time: 65m
        exp_samples: [{labels: '{alertname="OpserveMixedVersions"}', value: 1}]

  - name: few requests among many probes, on a replica that crashes and then stays down
    interval: 1m
    input_series:
      - {series: 'up{job="opserve"}', values: 1+0x20 0+0x10}
      - {series: 'process_start_time_seconds{job="opserve"}', values: 1 2 3 4+0x27}
      - {series: 'opserve_requests_total{job="opserve", route="/health/live", status="200"}', values: 0+500x30}
      - {series: 'opserve_requests_total{job="opserve", route="/maxpool2d", status="200"}', values: 0+8x30}
      - {series: 'opserve_requests_total{job="opserve", route="/maxpool2d", status="429"}', values: 0+1x30}
      - {series: 'opserve_requests_total{job="opserve", route="/maxpool2d", status="500"}', values: 0+1x30}
    promql_expr_test:
      - expr: *firing
        eval_time: 25m
        exp_samples:
          - {labels: '{alertname="OpserveDown"}', value: 1}
          - {labels: '{alertname="OpserveFailing"}', value: 1}
          - {labels: '{alertname="OpserveOverloaded"}', value: 1}
          - {labels: '{alertname="OpserveRestarting"}', value: 1}
