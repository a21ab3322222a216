{{- $self := list $ "agent" -}}
{{- $resources := deepCopy .Values.agent.resources -}}
{{- $tolerations := .Values.agent.tolerations -}}
{{- if .Values.agent.gpus -}}
{{- $resources = mergeOverwrite $resources (dict "limits" (dict "nvidia.com/gpu" .Values.agent.gpus)) -}}
{{- $tolerations = append $tolerations (dict "key" "nvidia.com/gpu" "operator" "Exists" "effect" "NoSchedule") -}}
{{- end -}}
apiVersion: v1
kind: Service
metadata:
  {{- include "lockstep.metadata" $self | nindent 2 }}
spec:
  clusterIP: None
  selector:
    {{- include "lockstep.selector" $self | nindent 4 }}
  ports:
    - {name: metrics, port: 7422, targetPort: metrics, appProtocol: http}
---
# A StatefulSet, so that a node keeps its name, and with it a drain or a quarantine.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  {{- include "lockstep.metadata" $self | nindent 2 }}
spec:
  replicas: {{ .Values.agent.replicas }}
  podManagementPolicy: Parallel
  serviceName: {{ include "lockstep.name" . }}-agent
  selector:
    matchLabels:
      {{- include "lockstep.selector" $self | nindent 6 }}
  template:
    metadata:
      {{- include "lockstep.podMetadata" $self | nindent 6 }}
    spec:
      {{- include "lockstep.pod" $self | nindent 6 }}
      tolerations: {{ toJson $tolerations }}
      {{- with .Values.agent.runtimeClassName }}
      runtimeClassName: {{ quote . }}
      {{- end }}
      terminationGracePeriodSeconds: {{ add .Values.agent.stopGraceSeconds 30 }}
      containers:
        - {{ include "lockstep.container" $self | indent 10 | trim }}
            - {name: LOCKSTEP_TOKEN_FILE, value: /etc/lockstep/agent.token}
            - {name: LOCKSTEP_COORDINATOR, value: "{{ include "lockstep.host" . }}:7420"}
            - name: POD_NAME
              valueFrom: {fieldRef: {fieldPath: metadata.name}}
            - name: POD_IP
              valueFrom: {fieldRef: {fieldPath: status.podIP}}
            {{- if not .Values.agent.gpus }}
            - {name: CUDA_VISIBLE_DEVICES, value: ""}
            {{- end }}
          args:
            - agent
            - --name=$(POD_NAME)
            - --advertise-address=$(POD_IP)
            - --device={{ if .Values.agent.gpus }}cuda{{ else }}cpu{{ end }}
            - --cpu-slots={{ .Values.agent.cpuSlots }}
            - --stop-grace-seconds={{ .Values.agent.stopGraceSeconds }}
            - {{ printf "--metrics-listen=%s:7422" .Values.listenHost | quote }}
            - --log-format={{ .Values.logFormat }}
            {{- range .Values.agent.extraArgs }}
            - {{ quote . }}
            {{- end }}
          ports:
            - {name: metrics, containerPort: 7422}
          resources: {{ toJson $resources }}
          volumeMounts:
            - {name: credentials, mountPath: /etc/lockstep, readOnly: true}
            {{- with include "lockstep.sharedPath" . }}
            - {name: shared, mountPath: {{ quote . }}}
            {{- end }}
            - {name: cache, mountPath: /var/cache/lockstep}
            - {name: tmp, mountPath: /tmp}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        {{- include "lockstep.volumes" . | nindent 8 }}
        - name: shm
          emptyDir: {medium: Memory, sizeLimit: {{ .Values.agent.sharedMemorySize }}}
        - name: credentials
          secret:
            secretName: {{ include "lockstep.secret" . | quote }}
            defaultMode: 288  # 0440
            items:
              - {key: ca.pem, path: ca.pem}
              - {key: agent.token, path: agent.token}
