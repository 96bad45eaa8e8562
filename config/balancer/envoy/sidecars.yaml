# Envoy in front of several gates, each the sidecar of one engine. A request with a session header goes
# to the gate that its id hashes to, and any other goes by load. Name your gates under `endpoints`.
#
#   envoy --config-path config/balancer/envoy/sidecars.yaml

static_resources:
  listeners:
    - address: { socket_address: { address: 0.0.0.0, port_value: 8000 } }
      filter_chains:
        - filters:
            - name: http
              typed_config:
                "@type": type.googleapis.com/envoy.extensions.filters.network.http_connection_manager.v3.HttpConnectionManager
                stat_prefix: kvgate
                use_remote_address: true # so that clients cannot set retries with x-envoy headers
                preserve_external_request_id: true
                stream_idle_timeout: 3600s # an unstreamed request is silent through its wait and its answer
                # Clients reconnect between requests, and so leave an Envoy that is about to stop.
                common_http_protocol_options: { max_connection_duration: 30s }
                http1_safe_max_connection_duration: true
                http_filters:
                  - name: router
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.filters.http.router.v3.Router
                route_config:
                  virtual_hosts:
                    - name: gates
                      domains: ["*"]
                      request_body_buffer_limit: 33554432 # kept for the next try: server.max_body_bytes
                      # A gate refuses before it starts any work. A request that a gate had when it died may
                      # have run, so it is not tried again.
                      retry_policy:
                        retry_on: connect-failure,reset-before-request,retriable-status-codes,retriable-headers
                        retriable_status_codes: [503]
                        retriable_headers: [{ name: x-try-another-gate, present_match: true }]
                        num_retries: 2
                        host_selection_retry_max_attempts: 20
                        retry_host_predicate:
                          - name: previous_hosts
                            typed_config:
                              "@type": type.googleapis.com/envoy.extensions.retry.host.previous_hosts.v3.PreviousHostsPredicate
                      routes:
                        - match: { prefix: /, headers: [{ name: x-claude-code-session-id }] }
                          route: &by_session
                            cluster: by_session
                            timeout: 0s
                            hash_policy: # the first that is sent, so that a sub-agent goes where its parent is
                              - { header: { header_name: x-claude-code-session-id }, terminal: true }
                              - { header: { header_name: session-id }, terminal: true }
                              - { header: { header_name: session_id }, terminal: true }
                              - { header: { header_name: x-codex-parent-thread-id }, terminal: true }
                              - { header: { header_name: x-parent-session-id }, terminal: true }
                              - { header: { header_name: x-session-id }, terminal: true }
                              - { header: { header_name: x-session-affinity }, terminal: true }
                              - { header: { header_name: x-opencode-session-id }, terminal: true }
                              - { header: { header_name: thread-id }, terminal: true }
                              - { header: { header_name: x-claude-code-agent-id }, terminal: true }
                        - { match: { prefix: /, headers: [{ name: session-id }] }, route: *by_session }
                        - { match: { prefix: /, headers: [{ name: session_id }] }, route: *by_session }
                        - { match: { prefix: /, headers: [{ name: x-codex-parent-thread-id }] }, route: *by_session }
                        - { match: { prefix: /, headers: [{ name: x-parent-session-id }] }, route: *by_session }
                        - { match: { prefix: /, headers: [{ name: x-session-id }] }, route: *by_session }
                        - { match: { prefix: /, headers: [{ name: x-session-affinity }] }, route: *by_session }
                        - { match: { prefix: /, headers: [{ name: x-opencode-session-id }] }, route: *by_session }
                        - { match: { prefix: /, headers: [{ name: thread-id }] }, route: *by_session }
                        - { match: { prefix: /, headers: [{ name: x-claude-code-agent-id }] }, route: *by_session }
                        - match: { prefix: / }
                          route: { cluster: by_load, timeout: 0s }

  clusters:
    - name: by_session
      lb_policy: MAGLEV # every Envoy agrees, and few sessions move when a gate comes or goes
      load_assignment: &gates
        cluster_name: gates
        endpoints:
          - lb_endpoints: # a name stands for all of its addresses
              - endpoint: { address: { socket_address: { address: kvgate-pods, port_value: 8080 } } }
      type: STRICT_DNS
      connect_timeout: 1s
      ignore_health_on_host_removal: true
      common_lb_config: &only_to_ready_gates
        healthy_panic_threshold: { value: 0 }
        update_merge_window: 0s
      health_checks: &readiness
        - http_health_check: { path: /ready }
          interval: 1s
          no_traffic_interval: 1s
          timeout: 2s
          unhealthy_threshold: 2
          healthy_threshold: 1
      circuit_breakers: &limits # the defaults allow 1,024 requests and 3 retries at once
        thresholds:
          - { max_connections: 65536, max_pending_requests: 65536, max_requests: 65536, max_retries: 65536 }
      typed_extension_protocol_options: &protocol
        envoy.extensions.upstreams.http.v3.HttpProtocolOptions:
          "@type": type.googleapis.com/envoy.extensions.upstreams.http.v3.HttpProtocolOptions
          explicit_http_config: { http_protocol_options: {} }
          common_http_protocol_options: { idle_timeout: 60s } # under the gate's server.idle_timeout_s
          http_filters:
            # The next gate starts a deadline anew, so a 429 moves only if it came at once. Keep the
            # 500 ms to a tenth of slo.ttft_s. A new session that finds no room moves in any case.
            - name: mark_refusals
              typed_config:
                "@type": type.googleapis.com/envoy.extensions.filters.http.lua.v3.Lua
                default_source_code:
                  inline_string: |
                    function envoy_on_response(response)
                      local headers = response:headers()
                      local is_quick = tonumber(headers:get("x-kvgate-wait-ms") or 0) < 500
                      local is_new_session = headers:get("x-kvgate-reason") == "too_many_sessions"
                      if headers:get(":status") == "429" and (is_quick or is_new_session) then
                        headers:add("x-try-another-gate", "true")
                      end
                    end
            - name: codec
              typed_config:
                "@type": type.googleapis.com/envoy.extensions.filters.http.upstream_codec.v3.UpstreamCodec

    - name: by_load
      # The less busy of two. A full scan would send every retry back to a gate that is idle as it refuses.
      lb_policy: LEAST_REQUEST
      load_assignment: *gates
      type: STRICT_DNS
      connect_timeout: 1s
      ignore_health_on_host_removal: true
      common_lb_config: *only_to_ready_gates
      health_checks: *readiness
      circuit_breakers: *limits
      typed_extension_protocol_options: *protocol
