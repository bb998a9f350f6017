openapi: 3.1.0
info:
  title: kvferry server
  version: "1"
  description: >
    One rank's cache pool and transceiver. server.md explains the flows. An unknown request field or query parameter
    is refused, and a null field counts as absent. Later releases may add response fields, error codes, paths, links,
    phases and stages. The values of `state` and `remedy` are fixed.
  license: {name: Apache-2.0, identifier: Apache-2.0}
servers:
  - url: http://127.0.0.1:8400
    description: From loopback, and for the two probes.
  - url: https://{host}:8400
    description: From anywhere, if the server has a secret or a certificate. `kvferry certificate` prints what to trust.
    variables:
      host: {default: localhost}
security:
  - bearer: []
  - {}

paths:
  /v1/sequences:
    post:
      operationId: allocate
      summary: Allocate blocks for a request, reusing its cached prefix
      parameters: [{$ref: "#/components/parameters/IdempotencyKey"}]
      requestBody:
        required: true
        content:
          application/json:
            schema:
              type: object
              description: Needs `tokens` or `num_tokens`.
              properties:
                tokens: {$ref: "#/components/schemas/TokenIds"}
                num_tokens: {type: integer, minimum: 1, description: Without ids no prefix is reused or kept.}
                salt: {$ref: "#/components/schemas/Salt"}
                cross_tokens: {$ref: "#/components/schemas/CrossTokens"}
                input_key: {$ref: "#/components/schemas/InputKey"}
                ttl: {$ref: "#/components/schemas/Ttl"}
                attachment: {$ref: "#/components/schemas/Owner"}
      responses:
        "200": {$ref: "#/components/responses/Sequence"}
        default: {$ref: "#/components/responses/Error"}

  /v1/sequences/{id}:
    parameters: [{$ref: "#/components/parameters/Id"}]
    get:
      operationId: getSequence
      summary: Read a sequence's state, or wait for it
      parameters:
        - name: wait
          in: query
          description: The longest to wait, such as `5s`, up to an hour. The answer is 200 either way.
          schema: {type: string}
        - name: until
          in: query
          description: "`ready` waits for `ready` or `failed`; `offer_ended` for every offer to end."
          schema: {type: string, enum: [ready, offer_ended], default: ready}
      responses:
        "200": {$ref: "#/components/responses/Sequence"}
        default: {$ref: "#/components/responses/Error"}
    delete:
      operationId: deleteSequence
      summary: Cancel what is in flight, and free the blocks. Safe to repeat
      responses:
        "200":
          description: The sequence is gone.
          content:
            application/json:
              schema:
                type: object
                required: [deleted]
                properties:
                  deleted: {type: boolean, description: False if there was no such sequence.}
        default: {$ref: "#/components/responses/Error"}

  /v1/sequences/{id}/kv:
    parameters:
      - {$ref: "#/components/parameters/Id"}
      - name: start_token
        in: query
        description: Leaves the tokens before this one out of the body. For a PUT, at most those that are cached, marked or put.
        schema: {type: integer, minimum: 0, default: 0}
    put:
      operationId: putKv
      summary: Write this rank's shard of an allocated sequence, which makes it ready
      description: The bytes of the cached prefix are read and ignored.
      parameters: [{$ref: "#/components/parameters/IdempotencyKey"}]
      requestBody:
        required: true
        content:
          application/octet-stream:
            schema: {$ref: "#/components/schemas/Shard"}
      responses:
        "200": {$ref: "#/components/responses/Sequence"}
        default: {$ref: "#/components/responses/Error"}
    get:
      operationId: getKv
      summary: Read this rank's shard of a ready sequence
      responses:
        "200":
          description: The shard.
          content:
            application/octet-stream:
              schema: {$ref: "#/components/schemas/Shard"}
        default: {$ref: "#/components/responses/Error"}

  /v1/sequences/{id}/append:
    parameters: [{$ref: "#/components/parameters/Id"}]
    post:
      operationId: append
      summary: Add tokens to a sequence, and blocks for them
      description: It is `allocated` until they are marked or put. Its last block may be replaced by a copy.
      parameters: [{$ref: "#/components/parameters/IdempotencyKey"}]
      requestBody:
        required: true
        content:
          application/json:
            schema:
              type: object
              description: Needs `tokens` or `num_tokens`.
              properties:
                tokens: {$ref: "#/components/schemas/TokenIds"}
                num_tokens: {type: integer, minimum: 1, description: Without ids neither these nor later tokens become a prefix.}
      responses:
        "200": {$ref: "#/components/responses/Sequence"}
        default: {$ref: "#/components/responses/Error"}

  /v1/sequences/{id}/truncate:
    parameters: [{$ref: "#/components/parameters/Id"}]
    post:
      operationId: truncate
      summary: Keep a sequence's leading tokens
      description: It is `ready` if all of those were marked or put.
      parameters: [{$ref: "#/components/parameters/IdempotencyKey"}]
      requestBody:
        required: true
        content:
          application/json:
            schema:
              type: object
              required: [num_tokens]
              properties:
                num_tokens: {type: integer, minimum: 1}
      responses:
        "200": {$ref: "#/components/responses/Sequence"}
        default: {$ref: "#/components/responses/Error"}

  /v1/sequences/{id}/fork:
    parameters: [{$ref: "#/components/parameters/Id"}]
    post:
      operationId: fork
      summary: Make a second sequence with the contents of one that is ready
      description: The answer is the new sequence.
      parameters: [{$ref: "#/components/parameters/IdempotencyKey"}]
      requestBody:
        content:
          application/json:
            schema:
              type: object
              properties:
                ttl: {$ref: "#/components/schemas/Ttl"}
                attachment: {$ref: "#/components/schemas/Owner"}
      responses:
        "200": {$ref: "#/components/responses/Sequence"}
        default: {$ref: "#/components/responses/Error"}

  /v1/sequences/{id}/ready:
    parameters: [{$ref: "#/components/parameters/Id"}]
    post:
      operationId: markReady
      summary: Say that data written through the mapped pool is complete
      description: >
        The sequence is ready once all its layers and tokens are. 409 unless an engine has been attached since the
        sequence was allocated.
      parameters: [{$ref: "#/components/parameters/IdempotencyKey"}]
      requestBody:
        content:
          application/json:
            schema:
              type: object
              properties:
                layers:
                  type: array
                  items: {type: integer}
                  minItems: 2
                  maxItems: 2
                  description: The model's layers from the first number up to, but not including, the second. All by default.
                num_tokens: {type: integer, description: How many leading tokens of those layers. All by default.}
                payload: {$ref: "#/components/schemas/Payload"}
      responses:
        "200": {$ref: "#/components/responses/Sequence"}
        default: {$ref: "#/components/responses/Error"}

  /v1/sequences/{id}/offer:
    parameters: [{$ref: "#/components/parameters/Id"}]
    post:
      operationId: offer
      summary: Hold a sequence's blocks for the generation side
      description: Repeating it with the same `transfer` gives the same ticket.
      parameters: [{$ref: "#/components/parameters/IdempotencyKey"}]
      requestBody:
        content:
          application/json:
            schema:
              type: object
              properties:
                transfer: {$ref: "#/components/schemas/TransferId"}
                lease: {$ref: "#/components/schemas/Duration"}
                payload: {$ref: "#/components/schemas/Payload"}
                streaming: {type: boolean, description: Allows offering before the sequence is ready. Data moves as it is marked.}
                delete_when_done: {type: boolean, description: "Deletes the sequence when its offers have ended, however they end."}
                hold: {type: boolean, description: "Fetches do not end the offer, so that another node can retry. It ends when every rank of one generation node has released its ticket, or with its lease."}
      responses:
        "200": {$ref: "#/components/responses/Ticket"}
        default: {$ref: "#/components/responses/Error"}

  /v1/fetches:
    post:
      operationId: fetch
      summary: Allocate a sequence, and start to fetch what is not cached
      parameters: [{$ref: "#/components/parameters/IdempotencyKey"}]
      requestBody:
        required: true
        content:
          application/json:
            schema:
              type: object
              description: >
                Needs `tickets` or, before the offers exist, `descriptors` with `transfer` and `tokens` or `num_tokens`.
                With a look-up's ticket, `tokens` may be all that were looked up.
              properties:
                prefetch: {type: boolean, description: It gives way to all other fetches.}
                tickets: {$ref: "#/components/schemas/Tickets"}
                descriptors: {$ref: "#/components/schemas/Descriptors"}
                transfer: {$ref: "#/components/schemas/TransferId"}
                tokens: {$ref: "#/components/schemas/TokenIds"}
                num_tokens: {type: integer, minimum: 1}
                timeout: {$ref: "#/components/schemas/Duration"}
                salt: {$ref: "#/components/schemas/Salt"}
                cross_tokens: {$ref: "#/components/schemas/CrossTokens"}
                input_key: {$ref: "#/components/schemas/InputKey"}
                ttl: {$ref: "#/components/schemas/Ttl"}
                attachment: {$ref: "#/components/schemas/Owner"}
      responses:
        "200": {$ref: "#/components/responses/Sequence"}
        default: {$ref: "#/components/responses/Error"}

  /v1/lookups:
    post:
      operationId: lookup
      summary: Find the longest prefix that all ranks of a peer hold, and have them offer it
      description: A dead or slow peer or directory is a miss. With no `descriptors`, the server needs --directory.
      requestBody:
        required: true
        content:
          application/json:
            schema:
              type: object
              required: [tokens]
              properties:
                tokens: {$ref: "#/components/schemas/TokenIds"}
                salt: {$ref: "#/components/schemas/Salt"}
                input_key: {$ref: "#/components/schemas/InputKey"}
                descriptors: {$ref: "#/components/schemas/Descriptors"}
                only_longer: {type: boolean, description: A prefix no longer than `cached_tokens` is a miss.}
                timeout: {$ref: "#/components/schemas/Duration", description: By default 250 ms.}
      responses:
        "200": {$ref: "#/components/responses/Lookup"}
        default: {$ref: "#/components/responses/Error"}

  /v1/tickets:
    post:
      operationId: buildTicket
      summary: Build a ticket before its offers exist
      parameters: [{$ref: "#/components/parameters/IdempotencyKey"}]
      requestBody:
        required: true
        content:
          application/json:
            schema:
              type: object
              description: With no `descriptors`, the ticket names this rank.
              required: [num_tokens]
              properties:
                descriptors: {$ref: "#/components/schemas/Descriptors"}
                transfer: {$ref: "#/components/schemas/TransferId"}
                num_tokens: {type: integer, minimum: 1}
      responses:
        "200": {$ref: "#/components/responses/Ticket"}
        default: {$ref: "#/components/responses/Error"}

  /v1/tickets/renew:
    post:
      operationId: renew
      summary: Restart the leases of the offers that this generation rank would fetch. Best effort
      parameters: [{$ref: "#/components/parameters/IdempotencyKey"}]
      requestBody: {$ref: "#/components/requestBodies/Tickets"}
      responses:
        "200": {$ref: "#/components/responses/Ticket"}
        default: {$ref: "#/components/responses/Error"}

  /v1/tickets/release:
    post:
      operationId: release
      summary: Tell the offers that this generation rank will not fetch them. Best effort
      parameters: [{$ref: "#/components/parameters/IdempotencyKey"}]
      requestBody: {$ref: "#/components/requestBodies/Tickets"}
      responses:
        "200": {$ref: "#/components/responses/Ticket"}
        default: {$ref: "#/components/responses/Error"}

  /v1/attachments:
    post:
      operationId: attach
      summary: Open an attachment, which lasts as long as this connection
      description: >
        The response is one line of JSON, and then stays open. When the client closes it, the attachment's sequences are
        deleted. When the server closes it, the client must unmap the pool.
      responses:
        "200":
          description: The attachment.
          content:
            application/x-ndjson:
              schema:
                type: object
                required: [id, pool]
                properties:
                  id: {type: string}
                  pool: {type: string, description: "What the C++ client maps. Of no use to another user or host."}
        default: {$ref: "#/components/responses/Error"}

  /v1/holders:
    get:
      operationId: listHolders
      summary: List who holds blocks, oldest first
      parameters:
        - {name: block_tables, in: query, description: Also lists the block ids., schema: {type: boolean, default: false}}
      responses:
        "200":
          description: Every transfer that has not ended, and every sequence with blocks.
          content:
            application/json:
              schema:
                type: object
                required: [holders]
                properties:
                  holders: {type: array, items: {$ref: "#/components/schemas/Holder"}}
        default: {$ref: "#/components/responses/Error"}

  /v1/status:
    get:
      operationId: getStatus
      summary: Read this rank's settings, blocks, staging, counters and peers
      responses:
        "200":
          description: The status.
          content:
            application/json:
              schema: {$ref: "#/components/schemas/Status"}
        default: {$ref: "#/components/responses/Error"}

  /v1/trace:
    get:
      operationId: takeTrace
      summary: Take the trace events since the last call. 404 without --trace-events
      responses:
        "200":
          description: Times are on the host's monotonic clock.
          content:
            application/json:
              schema:
                type: object
                required: [events, now_ns, unix_ns]
                properties:
                  events: {type: array, items: {$ref: "#/components/schemas/TraceEvent"}}
                  now_ns: {type: integer, description: The monotonic clock at this answer.}
                  unix_ns: {type: integer, description: "The wall clock at this answer, for lining up hosts."}
        default: {$ref: "#/components/responses/Error"}

  /metrics:
    get:
      operationId: getMetrics
      summary: Read the metrics in Prometheus's text format. monitoring.md lists them
      responses:
        "200": {$ref: "#/components/responses/Text"}
        default: {$ref: "#/components/responses/Error"}

  /healthz:
    get:
      operationId: getHealth
      summary: 200 unless the process must be restarted
      security: []
      responses:
        "200": {$ref: "#/components/responses/Text"}
        default: {$ref: "#/components/responses/Error"}

  /readyz:
    get:
      operationId: getReadiness
      summary: 200 if the process is healthy and not draining
      security: []
      responses:
        "200": {$ref: "#/components/responses/Text"}
        default: {$ref: "#/components/responses/Error"}

components:
  securitySchemes:
    bearer:
      type: http
      scheme: bearer
      description: >
        Needed if the server has a secret. The token is the SHA-256, in hexadecimal, of "kvferry-http:" followed by the
        secret. The secret itself is accepted too. Beyond loopback, plain HTTP gets 426 whatever the token.

  parameters:
    Id: {name: id, in: path, required: true, schema: {type: string}}
    IdempotencyKey:
      name: Idempotency-Key
      in: header
      description: A request that succeeded with this key is answered again, and not done again.
      schema: {type: string, maxLength: 256}

  requestBodies:
    Tickets:
      required: true
      content:
        application/json:
          schema:
            type: object
            required: [tickets]
            properties:
              tickets: {$ref: "#/components/schemas/Tickets"}

  responses:
    Sequence:
      description: The sequence.
      content:
        application/json:
          schema: {$ref: "#/components/schemas/Sequence"}
    Ticket:
      description: The ticket.
      content:
        application/json:
          schema:
            type: object
            required: [ticket, transfer]
            properties:
              ticket: {type: string}
              transfer: {type: string}
    Lookup:
      description: A hit or a miss.
      content:
        application/json:
          schema:
            type: object
            required: [num_tokens, cached_tokens, bytes]
            properties:
              num_tokens: {type: integer, description: 0 for a miss.}
              ticket: {type: string, description: For a hit. It names all the peer's ranks.}
              reason: {type: string, description: For a miss.}
              cached_tokens: {type: integer, description: What this rank has of the tokens.}
              bytes: {type: integer, description: What this rank's fetch would move.}
              expected_seconds: {type: number, description: How long that would take. Absent until a fetch from those ranks has succeeded.}
    Text:
      description: Plain text.
      content:
        text/plain:
          schema: {type: string}
    Error:
      description: Any 4xx or 5xx.
      content:
        application/json:
          schema:
            type: object
            required: [error]
            properties:
              error: {$ref: "#/components/schemas/Error"}

  schemas:
    TokenIds: {type: array, minItems: 1, items: {type: integer, format: int32}}
    Duration: {type: [string, number], description: "`250ms`, `30s`, or a number of seconds."}
    Ttl:
      type: [string, number]
      description: >
        How long the sequence may lie unused. By default --sequence-ttl, or for ever with an attachment. An engine that
        is attached before it runs out keeps the sequence until that engine has gone.
    Salt: {type: string, maxLength: 1024, description: "The tenant or adapter. Only equal salts share blocks, or transfer."}
    CrossTokens: {type: integer, description: The length of the input that cross-attention groups hold.}
    InputKey: {type: string, maxLength: 1024, description: "A digest of other input that the cache depends on. Only equal keys share blocks, or transfer."}
    Owner: {type: string, description: The attachment whose end deletes the sequence.}
    TransferId:
      type: [string, integer]
      description: Shared by the ranks of a request, and used once. Up to 256 printable characters. An offer generates one if absent.
    Payload: {type: string, contentEncoding: base64, description: "Up to 1 MiB for the receiver, such as the first token."}
    Tickets: {type: array, minItems: 1, items: {type: string}, description: One from each context rank.}
    Descriptors: {type: array, minItems: 1, items: {type: string}, description: From each context rank's status or ready line.}
    Shard:
      type: string
      format: binary
      description: Ordered layer, part (K then V), head, token, element. It has `kv_bytes` bytes.
    BlockTables:
      type: array
      description: Block ids in token order, for each of the model's groups. -1 is a block that has left a window.
      items: {type: array, items: {type: integer}}

    Error:
      type: object
      required: [code, message, remedy]
      properties:
        code: {type: string, description: The library's name for the error.}
        message: {type: string}
        remedy: {type: string, enum: [retry, recompute, reconfigure, restart]}

    Sequence:
      type: object
      required: [id, state, num_tokens, cached_tokens, block_tables, kv_bytes, bytes, wire_bytes]
      properties:
        id: {type: string}
        state: {type: string, enum: [allocated, receiving, ready, failed]}
        num_tokens: {type: integer}
        cached_tokens: {type: integer, description: "A reused prefix, whose blocks must not be written."}
        cross_tokens: {type: integer}
        block_tables: {$ref: "#/components/schemas/BlockTables"}
        kv_bytes: {type: integer, description: The size of this rank's shard.}
        path: {type: string, description: "Of the last fetch or offer to end: direct, tcp, ucx, ucx-tcp or nccl."}
        link: {type: string, description: Likewise.}
        bytes: {type: integer, description: Moved by that transfer. 0 until one ends.}
        wire_bytes: {type: integer, description: What `bytes` came to after compression.}
        error: {$ref: "#/components/schemas/Error", description: Why the state is `failed`.}
        fetch: {$ref: "#/components/schemas/Transfer"}
        offer: {$ref: "#/components/schemas/Transfer", description: The latest.}

    Transfer:
      type: object
      description: Fields other than `transfer` and `state` appear when it has ended.
      required: [transfer, state]
      properties:
        transfer: {type: string}
        state: {type: string, enum: [active, succeeded, failed]}
        path: {type: string}
        link: {type: string}
        reason: {type: string, description: Why nothing faster was used.}
        encrypted: {type: boolean}
        bytes: {type: integer}
        wire_bytes: {type: integer, description: What `bytes` came to after compression.}
        skipped_bytes: {type: integer}
        vouched: {type: boolean, description: "Of a fetch: every sender vouched for its token ids, so it can become a cached prefix."}
        payload: {$ref: "#/components/schemas/Payload"}
        waiting_seconds: {type: number, description: From the call until bytes began to move.}
        elapsed_seconds: {type: number}
        error: {$ref: "#/components/schemas/Error"}

    Holder:
      type: object
      required: [id, kind, phase, peers, blocks, age_seconds]
      properties:
        id: {type: string, description: Of the transfer or the sequence.}
        kind: {type: string, enum: [offer, fetch, sequence]}
        phase: {type: string, description: "A transfer's phase, which is `pending` for the moment at either end, or a sequence's state."}
        peers: {type: array, items: {type: string}}
        blocks: {type: integer}
        age_seconds: {type: number}
        sequence: {type: string}
        attachment: {type: string}
        block_tables: {$ref: "#/components/schemas/BlockTables"}

    BlockCounts:
      type: object
      description: total = free + cached + used + pinned.
      required: [total, free, cached, used, pinned]
      properties:
        total: {type: integer}
        free: {type: integer}
        cached: {type: integer, description: "Hold a reusable prefix, and are evicted when none is free."}
        used: {type: integer, description: Held by sequences only.}
        pinned: {type: integer, description: "Held by a transfer, a PUT or a GET."}

    Counters:
      type: object
      required: [succeeded, failed, active, bytes, wire_bytes, skipped_bytes, waiting_seconds, moving_seconds]
      properties:
        succeeded: {type: integer}
        failed: {type: object, additionalProperties: {type: integer}, description: By error code.}
        active: {type: integer}
        bytes: {type: integer}
        wire_bytes: {type: integer, description: What `bytes` came to after compression.}
        skipped_bytes: {type: integer}
        waiting_seconds: {type: number}
        moving_seconds: {type: number}

    LookupCounters:
      type: object
      required: [hits, misses, tokens]
      properties:
        hits: {type: integer}
        misses: {type: integer}
        tokens: {type: integer, description: Of the hits.}

    Status:
      type: object
      required: [version, role, model, revision, identity, spec, parallel, rank, memory, block_size, listen, descriptor,
                 draining, uptime_seconds, sequences, attachments, blocks, host_tier, prefix, staging, offers, fetches,
                 stage_seconds, peers]
      properties:
        version: {type: string}
        role: {type: string, enum: [context, generation, both]}
        model: {type: string}
        revision: {type: string}
        identity:
          type: object
          additionalProperties: {type: string}
          description: >
            What decides the cache's values, by name. Peers must agree on the entries that both have. With no revision
            and no name that contains `weights`, nothing identifies the weights.
        spec: {type: object, description: What CacheSpec::fromJson reads.}
        parallel: {type: string, description: As --parallel takes it.}
        rank: {type: integer}
        memory: {type: string}
        block_size: {type: integer}
        listen: {type: string}
        descriptor: {type: string}
        draining: {type: boolean}
        uptime_seconds: {type: number}
        sequences: {type: integer}
        attachments: {type: integer}
        blocks: {$ref: "#/components/schemas/BlockCounts"}
        host_tier: {$ref: "#/components/schemas/BlockCounts"}
        prefix:
          type: object
          properties:
            queries: {type: integer}
            hits: {type: integer}
            queried_tokens: {type: integer}
            reused_tokens: {type: integer}
            evictions: {type: integer}
        staging:
          type: object
          properties:
            allocated_bytes: {type: integer, description: Also the peak.}
            limit_bytes: {type: integer}
            used_bytes: {type: integer}
            fallback_bytes: {type: integer}
            fallback_uses: {type: integer}
            chunk_bytes: {type: integer}
            lanes: {type: integer}
        offers: {$ref: "#/components/schemas/Counters"}
        fetches: {$ref: "#/components/schemas/Counters"}
        lookups:
          type: object
          properties:
            asked: {$ref: "#/components/schemas/LookupCounters"}
            served: {$ref: "#/components/schemas/LookupCounters", description: Each round counts.}
        directory_connected: {type: boolean, description: Only with --directory.}
        stage_seconds: {type: object, additionalProperties: {type: number}, description: "By stage, summed over chunks."}
        peers:
          type: array
          items:
            type: object
            required: [address, rank, kind, path, link, reason, encrypted]
            properties:
              address: {type: string}
              rank: {type: integer}
              kind: {type: string, enum: [offer, fetch], description: What this rank does on the connection.}
              path: {type: string}
              link: {type: string}
              reason: {type: string}
              encrypted: {type: boolean}

    TraceEvent:
      type: object
      required: [transfer, kind, stage, lane, bytes, begin_ns, end_ns]
      properties:
        transfer: {type: string}
        kind: {type: string, enum: [offer, fetch]}
        stage: {type: string, description: "pack, wire, unpack or copy."}
        lane: {type: integer}
        bytes: {type: integer}
        begin_ns: {type: integer}
        end_ns: {type: integer}
