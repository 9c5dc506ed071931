{{- /* One budget covers both roles: either serves alone, so a node's drain takes one worker at a time. */}}
{{- range $group, $components := dict "router" (list "router") "workers" (list "prefill" "decode") }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ include "weir.name" $ }}-{{ $group }}
  labels: {{- include "weir.labels" $ | nindent 4 }}
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {{- include "weir.labels" $ | nindent 6 }}
    matchExpressions:
      - {key: app.kubernetes.io/component, operator: In, values: {{ toJson $components }}}
{{- end }}
