# For `promtool test rules`. Each series has a sample a minute.
rule_files: [../../docker/prometheus-alerts.yaml]

tests:
  - name: a healthy fleet, with the odd failure, burst and restart, raises nothing at any time
    interval: 1m
    input_series:
      - {series: 'kvferry_transfers_succeeded_total{instance="g",kind="fetch"}', values: 0+600x15 0+600x15}
      - {series: 'kvferry_transfers_failed_total{instance="g",kind="fetch",code="mismatch"}', values: 0x5 1x9 0x15}
      - {series: 'kvferry_transfers_failed_total{instance="g",kind="fetch",code="timeout"}', values: 0+6x15 0+6x15}
      - {series: 'kvferry_transfers_failed_total{instance="g",kind="fetch",code="cancelled"}', values: 0+99x15 0+99x15}
      - {series: 'kvferry_link_wire_bytes_total{instance="g",link="tcp"}', values: 0+60000000000x15 0+60000000000x15}
      - {series: 'kvferry_link_busy_seconds_total{instance="g",link="tcp"}', values: 0+50x15 0+50x15}
      - {series: 'kvferry_link_wire_bytes_total{instance="g",link="shared-memory"}', values: 0+1000000x30}
      - {series: 'kvferry_link_busy_seconds_total{instance="g",link="shared-memory"}', values: 0+1x30}
      - {series: 'kvferry_link_wire_bytes_total{instance="g",link="rdma"}', values: 0x30}
      - {series: 'kvferry_link_busy_seconds_total{instance="g",link="rdma"}', values: 0x30}
      - {series: 'kvferry_staging_used_ratio{instance="g"}', values: 0.67x12 0.93x3 0.67x14}
      - {series: 'kvferry_transfers_succeeded_total{instance="c",kind="offer"}', values: 0+600x30}
      - {series: 'kvferry_transfers_failed_total{instance="c",kind="offer",code="lease_expired"}', values: 0+6x30}
      - {series: 'kvferry_transfers_succeeded_total{instance="idle",kind="offer"}', values: 0x30}
      - {series: 'kvferry_transfers_failed_total{instance="idle",kind="offer",code="lease_expired"}', values: 0x9 1x20}
      - {series: 'vllm:kvferry_misconfigured{instance="v",engine="0",rank="0",code="mismatch"}', values: 0x30}
      - {series: 'vllm:kvferry_transfers_succeeded_total{instance="v",engine="0",kind="offer",link="tcp"}', values: 0+600x30}
      - {series: 'vllm:kvferry_transfers_failed_total{instance="v",engine="0",kind="offer",code="lease_expired"}', values: 1+6x30}
      - {series: 'sglang:kvferry_misconfigured{instance="s",rank="0",code="mismatch"}', values: 0x30}
    promql_expr_test:
      - {expr: 'count_over_time(ALERTS{alertstate="firing"}[1h])', eval_time: 30m, exp_samples: []}

  - name: a misconfigured server, vLLM and SGLang, until they are put right
    interval: 1m
    input_series:
      - {series: 'kvferry_transfers_failed_total{instance="g",kind="fetch",code="unauthenticated"}', values: 0+2x10 20x10}
      - {series: 'vllm:kvferry_misconfigured{instance="v",engine="0",rank="0",code="mismatch"}', values: 0x20}
      - {series: 'vllm:kvferry_misconfigured{instance="v",engine="0",rank="1",code="mismatch"}', values: 1x10 0x10}
      - {series: 'sglang:kvferry_misconfigured{instance="s",rank="0",code="link_refused"}', values: 1x10 0x10}
    promql_expr_test:
      - expr: &firing count by (alertname, instance, code) (ALERTS{alertstate="firing"})
        eval_time: 3m
        exp_samples:
          - {labels: '{alertname="KvferryMisconfigured",instance="g",code="unauthenticated"}', value: 1}
          - {labels: '{alertname="KvferryMisconfigured",instance="v",code="mismatch"}', value: 1}
          - {labels: '{alertname="KvferryMisconfigured",instance="s",code="link_refused"}', value: 1}
      - {expr: *firing, eval_time: 20m, exp_samples: []}

  - name: a slow link
    interval: 1m
    input_series:
      - {series: 'kvferry_link_wire_bytes_total{instance="g",link="tcp"}', values: 0+360000000x20}
      - {series: 'kvferry_link_busy_seconds_total{instance="g",link="tcp"}', values: 0+30x20}
    alert_rule_test:
      - {alertname: KvferrySlowLink, eval_time: 5m, exp_alerts: []}
      - alertname: KvferrySlowLink
        eval_time: 15m
        exp_alerts:
          - exp_labels: {instance: g, link: tcp, severity: warning}
            exp_annotations:
              summary: g fetches over tcp at 12MB/s.
              description: >-
                That is under 1 Gb/s. Run `kvferry status` on this server to see why it uses no faster link, and
                `kvferry doctor --peer` on its host to time the link alone.

  - name: leases expire on a server, on vLLM, and on an SGLang that has never had a success
    interval: 1m
    input_series:
      - {series: 'kvferry_transfers_succeeded_total{instance="c",kind="offer"}', values: 0+100x20}
      - {series: 'kvferry_transfers_failed_total{instance="c",kind="offer",code="lease_expired"}', values: 0+10x20}
      - {series: 'vllm:kvferry_transfers_succeeded_total{instance="v",engine="0",kind="offer",link="tcp"}', values: 1+100x20}
      - {series: 'vllm:kvferry_transfers_failed_total{instance="v",engine="0",kind="offer",code="lease_expired"}', values: 1+10x20}
      - {series: 'sglang:kvferry_transfers_failed_total{instance="s",kind="offer",code="lease_expired"}', values: 1+1x20}
    promql_expr_test:
      - expr: *firing
        eval_time: 15m
        exp_samples:
          - {labels: '{alertname="KvferryLeasesExpiring",instance="c"}', value: 1}
          - {labels: '{alertname="KvferryLeasesExpiring",instance="v"}', value: 1}
          - {labels: '{alertname="KvferryLeasesExpiring",instance="s"}', value: 1}

  - name: full staging
    interval: 1m
    input_series:
      - {series: 'kvferry_staging_used_ratio{instance="c"}', values: 0.9x7 0.5 0.9x12}
    promql_expr_test:
      - expr: *firing
        eval_time: 15m
        exp_samples: [{labels: '{alertname="KvferryStagingFull",instance="c"}', value: 1}]

  - name: a peer out of reach
    interval: 1m
    input_series:
      - {series: 'kvferry_transfers_succeeded_total{instance="g",kind="fetch"}', values: 0+100x20}
      - {series: 'kvferry_transfers_failed_total{instance="g",kind="fetch",code="unreachable"}', values: 0+20x20}
      - {series: 'vllm:kvferry_transfers_failed_total{instance="v",engine="0",kind="fetch",code="timeout"}', values: 1+2x20}
    promql_expr_test:
      - expr: *firing
        eval_time: 15m
        exp_samples:
          - {labels: '{alertname="KvferryFetchesFailing",instance="g"}', value: 1}
          - {labels: '{alertname="KvferryFetchesFailing",instance="v"}', value: 1}
