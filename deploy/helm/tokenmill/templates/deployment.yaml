{{- if eq (empty .Values.existingSecret) (empty .Values.apiKeys) }}
{{- fail "set either existingSecret or apiKeys" }}
{{- end }}
{{- $resources := deepCopy .Values.resources }}
{{- if int .Values.gpus }}
{{- $resources = merge $resources (dict "limits" (dict "nvidia.com/gpu" .Values.gpus)) }}
{{- end }}
apiVersion: apps/v1
kind: Deployment
{{ include "tokenmill.metadata" . }}
spec:
  {{- if not .Values.autoscaling.enabled }}
  replicas: {{ .Values.replicas }}
  {{- end }}
  progressDeadlineSeconds: 3600 # a new pod may have to download the model
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  selector:
    matchLabels:
      {{- include "tokenmill.selector" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "tokenmill.selector" . | nindent 8 }}
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "8000"
        # Keys are read at start-up, so a change must replace the pods.
        checksum/keys: {{ .Values.apiKeys | toJson | sha256sum | quote }}
    spec:
      terminationGracePeriodSeconds: {{ add .Values.pauseSeconds .Values.drainSeconds 10 }}
      enableServiceLinks: false # they would be read as TOKENMILL_ settings
      automountServiceAccountToken: false
      imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
      nodeSelector: {{ toJson .Values.nodeSelector }}
      tolerations: {{ toJson .Values.tolerations }}
      securityContext:
        runAsNonRoot: true
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              {{- include "tokenmill.selector" . | nindent 14 }}
      containers:
        - name: tokenmill
          image: {{ required "set image to your build of docker/Dockerfile" .Values.image | quote }}
          args:
            - {{ .Values.model | quote }}
            - --api-key-file=/run/tokenmill/keys
            - --drain-seconds={{ .Values.drainSeconds }}
            - --log-format=json
            {{- range .Values.args }}
            - {{ ternary . (toJson .) (kindIs "string" .) | quote }}
            {{- end }}
          env: {{ toJson .Values.env }}
          ports:
            - {name: http, containerPort: 8000}
          resources: {{ toJson $resources }}
          startupProbe: # /health answers while the model loads, so this need not wait for a download
            httpGet: {path: /health, port: http}
            periodSeconds: 2
            failureThreshold: 60
          livenessProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /ready, port: http}
            periodSeconds: 3
            timeoutSeconds: 3
          lifecycle:
            preStop:
              exec:
                command: [sleep, {{ .Values.pauseSeconds | quote }}]
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: cache, mountPath: /cache}
            - {name: tmp, mountPath: /tmp}
            - {name: keys, mountPath: /run/tokenmill, readOnly: true}
      volumes:
        - name: cache
          {{- if .Values.cacheClaim }}
          persistentVolumeClaim: {claimName: {{ .Values.cacheClaim | quote }}}
          {{- else }}
          emptyDir: {}
          {{- end }}
        - name: tmp
          emptyDir: {}
        - name: keys
          secret:
            secretName: {{ .Values.existingSecret | default .Release.Name | quote }}
