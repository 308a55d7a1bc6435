{{- if .Values.apiKeys }}
apiVersion: v1
kind: Secret
{{ include "tokenmill.metadata" . }}
data:
  keys: {{ join "\n" .Values.apiKeys | b64enc | quote }}
{{- end }}
