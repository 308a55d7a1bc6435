{{- if .Values.autoscaling.enabled }}
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
{{ include "tokenmill.metadata" . }}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: {{ .Release.Name | quote }}}
  {{- with .Values.autoscaling }}
  minReplicas: {{ .minReplicas }}
  maxReplicas: {{ .maxReplicas }}
  metrics:
    - type: Pods
      pods:
        metric: {name: tokenmill_requests_waiting}
        target: {type: AverageValue, averageValue: {{ .waitingPerPod | quote }}}
    - type: Pods
      pods:
        metric: {name: tokenmill_requests_running}
        target: {type: AverageValue, averageValue: {{ .runningPerPod | quote }}}
  {{- end }}
{{- end }}
