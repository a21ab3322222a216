{{- $self := list $ "coordinator" -}}
{{- $tokens := dict "users" .Values.credentials.usersSecret "admins" .Values.credentials.adminsSecret -}}
{{- with .Values.policy }}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "lockstep.metadata" $self | nindent 2 }}
data:
  policy.yaml: {{ toYaml . | quote }}
---
{{- end }}
apiVersion: v1
kind: Service
metadata:
  {{- include "lockstep.metadata" $self | nindent 2 }}
spec:
  type: {{ .Values.coordinator.serviceType }}
  # So that agents reach a new pod without waiting for its probes.
  publishNotReadyAddresses: true
  selector:
    {{- include "lockstep.selector" $self | nindent 4 }}
  ports:
    - {name: api, port: 7420, targetPort: api, appProtocol: tls}
    - {name: metrics, port: 7421, targetPort: metrics, appProtocol: https}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  {{- include "lockstep.metadata" $self | nindent 2 }}
spec:
  # Jobs go on while it restarts.
  replicas: 1
  # Or an upgrade could not replace a pod that never became ready.
  podManagementPolicy: Parallel
  serviceName: {{ include "lockstep.name" . }}-coordinator
  selector:
    matchLabels:
      {{- include "lockstep.selector" $self | nindent 6 }}
  template:
    metadata:
      {{- include "lockstep.podMetadata" $self | nindent 6 }}
    spec:
      {{- include "lockstep.pod" $self | nindent 6 }}
      tolerations: {{ toJson .Values.coordinator.tolerations }}
      containers:
        - {{ include "lockstep.container" $self | indent 10 | trim }}
            # So that `kubectl exec` can submit jobs.
            - {name: LOCKSTEP_TOKEN_FILE, value: /etc/lockstep/submitter.token}
            {{- with .Values.policy }}
            # So that a new policy restarts it.
            - {name: POLICY_CHECKSUM, value: {{ toJson . | sha256sum | quote }}}
            {{- end }}
          args:
            - coordinator
            - --state-dir=/var/lib/lockstep
            - {{ printf "--listen=%s:7420" .Values.listenHost | quote }}
            - {{ printf "--metrics-listen=%s:7421" .Values.listenHost | quote }}
            - --credentials=/etc/lockstep
            {{- if .Values.policy }}
            - --policy=/etc/lockstep-policy/policy.yaml
            {{- end }}
            {{- range compact (list .Values.bucket.path (include "lockstep.sharedPath" .)) }}
            - {{ printf "--allow-path=%s" . | quote }}
            {{- end }}
            - {{ printf "--storage=%s" (.Values.bucket.path | default .Values.shared.mountPath) | quote }}
            - --log-format={{ .Values.logFormat }}
            {{- range .Values.coordinator.extraArgs }}
            - {{ quote . }}
            {{- end }}
          ports:
            - {name: api, containerPort: 7420}
            - {name: metrics, containerPort: 7421}
          resources: {{ toJson .Values.coordinator.resources }}
          volumeMounts:
            - {name: state, mountPath: /var/lib/lockstep}
            - {name: credentials, mountPath: /etc/lockstep, readOnly: true}
            {{- range $role, $secret := $tokens }}{{ if $secret }}
            - {name: {{ $role }}, mountPath: /etc/lockstep/{{ $role }}, readOnly: true}
            {{- end }}{{ end }}
            {{- if .Values.policy }}
            - {name: policy, mountPath: /etc/lockstep-policy, readOnly: true}
            {{- end }}
            {{- with include "lockstep.sharedPath" . }}
            - {name: shared, mountPath: {{ quote . }}}
            {{- end }}
            - {name: cache, mountPath: /var/cache/lockstep}
            - {name: tmp, mountPath: /tmp}
      volumes:
        {{- include "lockstep.volumes" . | nindent 8 }}
        - name: credentials
          secret: {secretName: {{ include "lockstep.secret" . | quote }}, defaultMode: 288}  # 0440
        {{- range $role, $secret := $tokens }}{{ if $secret }}
        - name: {{ $role }}
          secret: {secretName: {{ quote $secret }}, defaultMode: 288}
        {{- end }}{{ end }}
        {{- if .Values.policy }}
        - name: policy
          configMap: {name: {{ include "lockstep.name" . }}-coordinator}
        {{- end }}
  volumeClaimTemplates:
    - metadata: {name: state}
      spec:
        accessModes: [ReadWriteOnce]
        {{- with .Values.coordinator.storageClass }}
        storageClassName: {{ quote . }}
        {{- end }}
        resources:
          requests: {storage: {{ .Values.coordinator.storageSize }}}
