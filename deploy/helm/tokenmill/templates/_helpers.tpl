{{- define "tokenmill.selector" -}}
app.kubernetes.io/name: {{ .Chart.Name }}
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "tokenmill.metadata" -}}
metadata:
  name: {{ .Release.Name | quote }}
  labels:
    {{- include "tokenmill.selector" . | nindent 4 }}
{{- end }}
