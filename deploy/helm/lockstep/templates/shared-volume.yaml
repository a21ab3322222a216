{{- if not (or .Values.shared.existingClaim .Values.bucket.path) }}
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  {{- include "lockstep.metadata" (list $ "shared") | nindent 2 }}
  annotations:
    # It holds the trained models.
    helm.sh/resource-policy: keep
spec:
  accessModes: [ReadWriteMany]
  {{- with .Values.shared.storageClass }}
  storageClassName: {{ quote . }}
  {{- end }}
  resources:
    requests: {storage: {{ .Values.shared.size }}}
{{- end }}
