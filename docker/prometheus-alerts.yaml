# Alerts for kvferry's servers, and for vLLM and SGLang with kvferry's connectors. Name this file under `rule_files` in
# Prometheus's configuration, and scrape at least once a minute. docs/monitoring.md explains each alert.
groups:
  - name: kvferry
    rules:
      # One request with the wrong salt is a mismatch too, so it takes a few.
      - alert: KvferryMisconfigured
        expr: |
          sum without (kind) (
            increase(kvferry_transfers_failed_total{kind="fetch", code=~"mismatch|unauthenticated|link_refused"}[5m])
          ) >= 3
          or
          max without (engine, rank) ({__name__=~"(vllm|sglang):kvferry_misconfigured"}) > 0
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} cannot fetch from a peer ({{ $labels.code }})."
          description: >-
            The two sides differ in their model, secret, path or required links, and retrying will not help. The log
            of {{ $labels.instance }} names the peer and the difference.

      # A link that is nearly idle moves mostly small requests, whose rate says nothing of it.
      - alert: KvferrySlowLink
        expr: |
          rate(kvferry_link_wire_bytes_total[5m]) / rate(kvferry_link_busy_seconds_total[5m]) < 125e6
          and
          rate(kvferry_link_busy_seconds_total[5m]) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} fetches over {{ $labels.link }} at {{ $value | humanize }}B/s."
          description: >-
            That is under 1 Gb/s. Run `kvferry status` on this server to see why it uses no faster link, and
            `kvferry doctor --peer` on its host to time the link alone.

      # A connector lists a counter only once it has counted something, which `unless` allows for.
      - alert: KvferryLeasesExpiring
        expr: |
          sum without (kind, code, engine) (
            increase({__name__=~"(vllm:|sglang:)?kvferry_transfers_failed_total", kind="offer", code="lease_expired"}[10m])
          )
          >= 3
          unless
          sum without (kind, code, engine) (
            increase({__name__=~"(vllm:|sglang:)?kvferry_transfers_failed_total", kind="offer", code="lease_expired"}[10m])
          )
          < 0.05 * sum without (kind, link, engine) (
            increase({__name__=~"(vllm:|sglang:)?kvferry_transfers_succeeded_total", kind="offer"}[10m])
          )
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Offers of {{ $labels.instance }} expire before they are fetched."
          description: >-
            Each holds its blocks for a whole lease, and its prompt must then be computed again. Look for a queue on the
            generation side, or for a scheduler that drops tickets without releasing them.

      # One peer alone can take two thirds of the slots.
      - alert: KvferryStagingFull
        expr: avg_over_time(kvferry_staging_used_ratio[5m]) > 0.75
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The staging of {{ $labels.instance }} is {{ $value | humanizePercentage }} full."
          description: >-
            Its peers are waiting for slots. Look for a slow peer with `kvferry status`, and if there is none, raise
            --staging-size.

      # The other codes have alerts of their own, or are the caller's doing.
      - alert: KvferryFetchesFailing
        expr: |
          sum without (kind, code, engine) (
            increase({__name__=~"(vllm:|sglang:)?kvferry_transfers_failed_total", kind="fetch",
                      code!~"mismatch|unauthenticated|link_refused|lease_expired|cancelled"}[5m])
          )
          >= 3
          unless
          sum without (kind, code, engine) (
            increase({__name__=~"(vllm:|sglang:)?kvferry_transfers_failed_total", kind="fetch",
                      code!~"mismatch|unauthenticated|link_refused|lease_expired|cancelled"}[5m])
          )
          < 0.05 * sum without (kind, link, engine) (
            increase({__name__=~"(vllm:|sglang:)?kvferry_transfers_succeeded_total", kind="fetch"}[5m])
          )
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Fetches of {{ $labels.instance }} keep failing."
          description: A peer may be down or out of reach. The dashboard shows the error codes, and the log names the peer.
