{{- /* Values that do not go together. values.schema.json checks each by itself. */}}
{{- with .Values }}
{{- if eq .layout "central" }}
  {{- if ne .router "envoy" }}
    {{- fail "A central pair needs `router: envoy`. The other routers are for `layout: sidecars`." }}
  {{- else if not (or .models (.gate.config).backends) }}
    {{- fail "There is no engine. Add an entry to models, or name your own engines in gate.config.backends." }}
  {{- end }}
{{- else if or (ne (.models | default list | len) 1) (.gate.config).backends }}
  {{- fail "Sidecars take exactly one entry in models, and no gate.config.backends. Install a release for each model." }}
{{- end }}
{{- $names := list }}
{{- range .models }}
  {{- if has .name $names }}{{ fail (printf "Two entries of models are named %s." .name) }}{{ end }}
  {{- $names = append $names .name }}
  {{- range .args | default $.Values.engine.args }}
    {{- if regexMatch "^--(host|port|served.model.name|kv.offloading.size)(=|$)" (toString .) }}
      {{- fail (printf "%s is up to the chart. Use servedName for the name, and hostTierGiB for the host tier." .) }}
    {{- end }}
  {{- end }}
{{- end }}
{{- if and .httpRoute.enabled (or (eq .router "none") (not .httpRoute.parentRefs)) }}
  {{- fail "An HTTPRoute needs a router behind it, and a Gateway in httpRoute.parentRefs." }}
{{- end }}
{{- if and .limitStore.enabled ((.gate.config).limits).store }}
  {{- fail "There are two limit stores. Keep either limitStore.enabled or gate.config.limits.store." }}
{{- end }}
{{- end }}
