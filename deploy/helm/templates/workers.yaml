{{- range $role := list "prefill" "decode" }}
{{- $values := include "weir.role" (list $ $role) | fromYaml }}
{{- if $values.replicas }}
{{- $name := printf "%s-%s" (include "weir.name" $) $role }}
{{- $labels := printf "%s\napp.kubernetes.io/component: %s" (include "weir.labels" $) $role }}
{{- $scales := gt (int $values.autoscaling.maxReplicas) (int $values.replicas) }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}
  labels: {{- $labels | nindent 4 }}
spec:
  {{- if not $scales }}
  replicas: {{ $values.replicas }}
  {{- end }}
  progressDeadlineSeconds: {{ add $.Values.startupSeconds 600 }}
  strategy:
    rollingUpdate: {{ toJson $values.rollingUpdate }}
  selector:
    matchLabels: {{- $labels | nindent 6 }}
  template:
    metadata:
      labels: {{- $labels | nindent 8 }}
      annotations: {{ toJson $.Values.podAnnotations }}
    spec:
      {{- include "weir.pod" $ | nindent 6 }}
      # A disk cache takes up to 120 s more to be brought up to date.
      terminationGracePeriodSeconds: {{ add $.Values.gracePeriodSeconds 130 }}
      {{- with $values.runtimeClassName }}
      runtimeClassName: {{ quote . }}
      {{- end }}
      nodeSelector: {{ toJson $values.nodeSelector }}
      tolerations: {{ toJson $values.tolerations }}
      containers:
        - name: worker
          args:
            - serve
            {{- include "weir.commonFlags" $ | nindent 12 }}
            - {{ printf "--model-path=/models/%s" $.Values.model.path | quote }}
            - --disaggregation-mode={{ $role }}
            {{- include "weir.flags" $values.flags | indent 12 }}
          resources: {{ toJson $values.resources }}
          {{- include "weir.container" (list $ $values.env) | nindent 10 }}
            - {name: models, mountPath: /models, readOnly: true}
            - {name: shared-memory, mountPath: /dev/shm}
      volumes:
        - {name: scratch, emptyDir: {}}
        - {{ merge (dict "name" "cache") ($values.cacheVolume | default (dict "emptyDir" dict)) | toJson }}
        # For NCCL, which needs more than a container's 64 MB.
        - {name: shared-memory, emptyDir: {medium: Memory, sizeLimit: 1Gi}}
        - name: models
          persistentVolumeClaim:
            claimName: {{ required "set model.claimName" $.Values.model.claimName | quote }}
            readOnly: true
---
# Headless: its name gives the router the address of each ready pod.
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
  labels: {{- $labels | nindent 4 }}
spec:
  clusterIP: None
  selector: {{- $labels | nindent 4 }}
  ports:
    - {name: http, port: 30000, targetPort: http}
{{- if $scales }}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: {{ $name }}
  labels: {{- $labels | nindent 4 }}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: {{ $name }}}
  minReplicas: {{ $values.replicas }}
  maxReplicas: {{ $values.autoscaling.maxReplicas }}
  metrics:
    - type: Pods
      pods:
        metric: {name: {{ $values.autoscaling.metric | quote }}}
        target: {type: AverageValue, averageValue: {{ $values.autoscaling.target | quote }}}
  # A new worker takes minutes to load, and one that goes takes its cache with it.
  behavior:
    scaleUp:
      policies: [{type: Pods, value: 1, periodSeconds: 300}]
    scaleDown:
      stabilizationWindowSeconds: 1800
      policies: [{type: Pods, value: 1, periodSeconds: 600}]
{{- end }}
{{- end }}
{{- end }}
