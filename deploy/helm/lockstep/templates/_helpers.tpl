{{/* Short enough that a StatefulSet's revision label, which adds a hash to it, fits in 63. */}}
{{- define "lockstep.name" -}}
{{- $name := ternary .Release.Name (printf "%s-lockstep" .Release.Name) (contains "lockstep" .Release.Name) -}}
{{- if gt (len $name) 40 -}}
{{- printf "%s-%s" (trunc 33 $name | trimSuffix "-") (sha256sum $name | trunc 6) -}}
{{- else -}}
{{- $name -}}
{{- end -}}
{{- end }}

{{- define "lockstep.secret" -}}
{{- .Values.credentials.existingSecret | default (printf "%s-credentials" (include "lockstep.name" .)) -}}
{{- end }}

{{- define "lockstep.host" -}}
{{ include "lockstep.name" . }}-coordinator.{{ .Release.Namespace }}.svc
{{- end }}

{{/* Empty if the pods have no shared volume. */}}
{{- define "lockstep.sharedPath" -}}
{{- if or (not .Values.bucket.path) .Values.shared.existingClaim }}{{ .Values.shared.mountPath }}{{ end -}}
{{- end }}

{{/* The rest take (list $ COMPONENT). */}}
{{- define "lockstep.selector" -}}
app.kubernetes.io/name: lockstep
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{- define "lockstep.metadata" -}}
{{- $ := first . -}}
name: {{ include "lockstep.name" $ }}-{{ last . }}
namespace: {{ $.Release.Namespace | quote }}
labels:
  {{- include "lockstep.selector" . | nindent 2 }}
  app.kubernetes.io/version: {{ $.Chart.AppVersion | quote }}
  app.kubernetes.io/managed-by: {{ $.Release.Service }}
{{- end }}

{{- define "lockstep.podMetadata" -}}
labels:
  {{- include "lockstep.selector" . | nindent 2 }}
annotations: {{ toJson (get (first .).Values (last .)).podAnnotations }}
{{- end }}

{{- define "lockstep.pod" -}}
{{- $ := first . -}}
{{- $own := get $.Values (last .) -}}
automountServiceAccountToken: false
{{- with $.Values.bucket.serviceAccountName }}
serviceAccountName: {{ quote . }}
{{- end }}
enableServiceLinks: false
securityContext: {{ toJson $.Values.podSecurityContext }}
imagePullSecrets: {{ toJson $.Values.image.pullSecrets }}
nodeSelector: {{ toJson $own.nodeSelector }}
affinity: {{ toJson $own.affinity }}
{{- with $own.priorityClassName }}
priorityClassName: {{ quote . }}
{{- end }}
{{- end }}

{{/* It ends in the list `env`, to which the caller may add. */}}
{{- define "lockstep.container" -}}
{{- $ := first . -}}
{{- $scheme := ternary "HTTPS" "HTTP" (eq (last .) "coordinator") -}}
name: {{ last . }}
image: {{ printf "%s:%s" $.Values.image.repository ($.Values.image.tag | default $.Chart.AppVersion) | quote }}
imagePullPolicy: {{ $.Values.image.pullPolicy }}
command: [lockstep]
securityContext: {{ toJson $.Values.securityContext }}
terminationMessagePolicy: FallbackToLogsOnError
startupProbe:
  httpGet: {path: /healthz, port: metrics, scheme: {{ $scheme }}}
  periodSeconds: 2
  timeoutSeconds: 2
  failureThreshold: 150
livenessProbe:
  httpGet: {path: /healthz, port: metrics, scheme: {{ $scheme }}}
  timeoutSeconds: 10
  failureThreshold: 6
readinessProbe:
  httpGet: {path: /readyz, port: metrics, scheme: {{ $scheme }}}
  periodSeconds: 5
  timeoutSeconds: 5
env:
  - {name: XDG_CACHE_HOME, value: /var/cache/lockstep}
  - {name: LOCKSTEP_CA_FILE, value: /etc/lockstep/ca.pem}
  {{- with $.Values.hubTokenSecret }}
  - name: HF_TOKEN
    valueFrom:
      secretKeyRef: {name: {{ quote . }}, key: token}
  {{- end }}
  {{- with $.Values.bucket.endpoint }}
  - {name: AWS_ENDPOINT_URL, value: {{ quote . }}}
  {{- end }}
  {{- with $.Values.bucket.region }}
  - {name: AWS_REGION, value: {{ quote . }}}
  {{- end }}
  {{- with $secret := $.Values.bucket.credentialsSecret }}
  {{- range list "AWS_ACCESS_KEY_ID" "AWS_SECRET_ACCESS_KEY" }}
  - name: {{ . }}
    valueFrom:
      secretKeyRef: {name: {{ quote $secret }}, key: {{ . }}}
  {{- end }}
  {{- end }}
  {{- range (get $.Values (last .)).extraEnv }}
  - {{ toJson . }}
  {{- end }}
{{- end }}

{{- define "lockstep.volumes" -}}
- {name: cache, emptyDir: {}}
- {name: tmp, emptyDir: {}}
{{- if include "lockstep.sharedPath" . }}
- name: shared
  persistentVolumeClaim:
    claimName: {{ .Values.shared.existingClaim | default (printf "%s-shared" (include "lockstep.name" .)) | quote }}
{{- end }}
{{- end }}
