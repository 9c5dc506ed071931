{{- $name := include "weir.name" . }}
{{- $labels := printf "%s\napp.kubernetes.io/component: router" (include "weir.labels" .) }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}-router
  labels: {{- $labels | nindent 4 }}
spec:
  replicas: {{ .Values.router.replicas }}
  selector:
    matchLabels: {{- $labels | nindent 6 }}
  template:
    metadata:
      labels: {{- $labels | nindent 8 }}
      annotations: {{ toJson .Values.podAnnotations }}
    spec:
      {{- include "weir.pod" . | nindent 6 }}
      terminationGracePeriodSeconds: {{ add .Values.gracePeriodSeconds 15 }}
      containers:
        - name: router
          args:
            - router
            {{- include "weir.commonFlags" . | nindent 12 }}
            - --dns-discovery-interval=2
            {{- range $role := list "prefill" "decode" }}
            {{- if (include "weir.role" (list $ $role) | fromYaml).replicas }}
            - --{{ $role }}=http://{{ $name }}-{{ $role }}.{{ $.Release.Namespace }}.svc:30000
            {{- end }}
            {{- end }}
            {{- with .Values.router.flags }}{{ include "weir.flags" . | indent 12 }}{{ end }}
          resources: {{ toJson .Values.router.resources }}
          lifecycle:
            # New connections keep coming until every node has seen the pod leave the Service.
            preStop:
              exec: {command: [sleep, "5"]}
          {{- include "weir.container" (list $ dict) | nindent 10 }}
      volumes:
        - {name: scratch, emptyDir: {}}
        - {name: cache, emptyDir: {}}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
  labels: {{- $labels | nindent 4 }}
spec:
  type: {{ .Values.router.serviceType }}
  selector: {{- $labels | nindent 4 }}
  ports:
    - {name: http, port: 30000, targetPort: http}
