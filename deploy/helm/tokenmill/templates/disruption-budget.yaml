apiVersion: policy/v1
kind: PodDisruptionBudget
{{ include "tokenmill.metadata" . }}
spec:
  maxUnavailable: 1
  selector:
    matchLabels:
      {{- include "tokenmill.selector" . | nindent 6 }}
