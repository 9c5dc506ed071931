{{/* Short enough for a role to follow it in a DNS label. */}}
{{- define "weir.name" -}}
{{ .Release.Name | trunc 50 | trimSuffix "-" }}
{{- end }}

{{- define "weir.labels" -}}
app.kubernetes.io/name: weir
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{/* One role's values over those of all workers, as YAML. Takes the root and the role. */}}
{{- define "weir.role" -}}
{{- $values := (first .).Values }}
{{- mergeOverwrite (deepCopy $values.workers) (get $values (last .)) | toYaml }}
{{- end }}

{{/* A map as arguments. JSON keeps a large number from gaining an exponent. */}}
{{- define "weir.flags" -}}
{{- range $name, $value := . }}
{{- if kindIs "bool" $value }}
{{- if $value }}
- --{{ $name }}
{{- end }}
{{- else if not (kindIs "invalid" $value) }}
- {{ printf "--%s=%s" $name (kindIs "string" $value | ternary $value (toJson $value)) | quote }}
{{- end }}
{{- end }}
{{- end }}

{{- define "weir.commonFlags" -}}
- --host=0.0.0.0
- --port=30000
- --shutdown-grace-period-secs={{ int .Values.gracePeriodSeconds }}
{{- end }}

{{- define "weir.pod" -}}
# A Service named weir would otherwise set WEIR_PORT, which Weir reads as --port.
enableServiceLinks: false
automountServiceAccountToken: false
imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
securityContext:
  runAsNonRoot: true
  seccompProfile: {type: RuntimeDefault}
{{- end }}

{{/* Takes the root and a map of variables. */}}
{{- define "weir.container" -}}
{{- $env := last . }}
{{- with first . -}}
image: {{ required "set image" .Values.image | quote }}
ports:
  - {name: http, containerPort: 30000}
envFrom:
  - secretRef: {name: {{ required "set secretName" .Values.secretName | quote }}}
env:
  # Named, so that a pod without it does not start with a secret of its own.
  - name: WEIR_PEER_SECRET
    valueFrom:
      secretKeyRef: {name: {{ .Values.secretName | quote }}, key: WEIR_PEER_SECRET}
{{- end }}
  {{- range $name, $value := $env }}
  - {name: {{ $name | quote }}, value: {{ kindIs "string" $value | ternary $value (toJson $value) | quote }}}
  {{- end }}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
startupProbe:
  httpGet: {path: /liveness, port: http}
  periodSeconds: 2
  failureThreshold: {{ div (first .).Values.startupSeconds 2 }}
readinessProbe:
  httpGet: {path: /readiness, port: http}
  periodSeconds: 2
  timeoutSeconds: 2
# Load never fails this. Nor does a stuck device: the worker's own watchdog names the work and exits.
livenessProbe:
  httpGet: {path: /liveness, port: http}
  timeoutSeconds: 5
  failureThreshold: 6
volumeMounts:
  - {name: scratch, subPath: state, mountPath: /var/lib/weir}
  - {name: cache, subPath: cache, mountPath: /var/cache/weir}
  - {name: scratch, subPath: tmp, mountPath: /tmp}
{{- end }}
