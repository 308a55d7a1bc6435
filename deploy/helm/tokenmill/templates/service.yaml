apiVersion: v1
kind: Service
{{ include "tokenmill.metadata" . }}
spec:
  selector:
    {{- include "tokenmill.selector" . | nindent 4 }}
  ports:
    - {name: http, port: 8000, targetPort: http}
