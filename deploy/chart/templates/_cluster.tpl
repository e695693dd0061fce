{{/* The scheduler's and the workers' pods, the same with and without the operator. */}}

{{- define "zsr.scraped" -}}
prometheus.io/scrape: "true"
prometheus.io/port: "8787"
{{- end }}

{{/* A busy process may answer late, so only five minutes of silence restart it. */}}
{{- define "zsr.probes" -}}
readinessProbe:
  httpGet: {path: /health, port: http-dashboard}
  periodSeconds: 5
  timeoutSeconds: 5
  failureThreshold: 12
livenessProbe:
  httpGet: {path: /health, port: http-dashboard}
  periodSeconds: 30
  timeoutSeconds: 20
  failureThreshold: 10
{{- end }}

{{/* The operator looks the ports up by these names. */}}
{{- define "zsr.servicePorts" -}}
- {name: tcp-comm, protocol: TCP, port: 8786, targetPort: tcp-comm}
- {name: http-dashboard, protocol: TCP, port: 8787, targetPort: http-dashboard}
{{- end }}

{{- define "zsr.containerPorts" -}}
ports:
  - {name: tcp-comm, protocol: TCP, containerPort: 8786}
  - {name: http-dashboard, protocol: TCP, containerPort: 8787}
{{- end }}

{{- define "zsr.schedulerPod" -}}
{{- $routes := list "scheduler.prometheus" "scheduler.info" "scheduler.json" "health" "statics" }}
{{- /* The operator has no certificate, so it scales through the HTTP API. */}}
{{- if .Values.operator.enabled }}{{ $routes = append $routes "scheduler.api" }}{{ end -}}
{{ include "zsr.pod" . }}
containers:
  - name: scheduler
    command: [dask, scheduler]
    args:
      - --protocol=tls
      - --host=0.0.0.0
      - --port=8786
      - --dashboard-address=0.0.0.0:8787
    env:
      {{- include "zsr.env" (list . "SCHEDULER") | nindent 6 }}
      - name: DASK_DISTRIBUTED__SCHEDULER__HTTP__ROUTES
        value: "['distributed.http.{{ join "', 'distributed.http." $routes }}']"
    {{- include "zsr.containerPorts" . | nindent 4 }}
    {{- include "zsr.probes" . | nindent 4 }}
    {{- include "zsr.container" (list . .Values.scheduler) | nindent 4 }}
{{- end }}

{{- define "zsr.workerPod" -}}
serviceAccountName: {{ .Release.Name }}-s3
terminationGracePeriodSeconds: 120
{{ include "zsr.pod" . }}
  - name: spill
    emptyDir:
      sizeLimit: {{ .Values.worker.spill }}
  {{- with include "zsr.caVolume" . }}{{ nindent 2 . }}{{ end }}
containers:
  - name: worker
    command: [dask, worker]
    args:
      {{- /* The kubelet restarts a dead worker, so all of the pod's memory is the worker's. */}}
      - --no-nanny
      - --preload=zsr_dask.cluster.retirement
      - --name=$(DASK_WORKER_NAME)
      - --nthreads=$(POD_CPUS)
      - --memory-limit=$(POD_MEMORY)
      - --local-directory=/var/spill
      - --host=$(POD_IP)
      - --worker-port=8786
      - --no-dashboard
      - --dashboard-address=0.0.0.0:8787
    env:
      {{- include "zsr.env" (list . "WORKER") | nindent 6 }}
      {{- include "zsr.accessEnv" . | nindent 6 }}
      {{- /* The operator sets the name itself, and scales down by it. */}}
      {{- if not .Values.operator.enabled }}
      - name: DASK_WORKER_NAME
        valueFrom: {fieldRef: {fieldPath: metadata.name}}
      {{- end }}
      - name: POD_IP
        valueFrom: {fieldRef: {fieldPath: status.podIP}}
      - name: POD_CPUS
        valueFrom: {resourceFieldRef: {resource: limits.cpu}}
      - name: POD_MEMORY
        valueFrom: {resourceFieldRef: {resource: limits.memory}}
      {{- /* Short of the volume's size, at which the pod would be evicted. */}}
      - name: DASK_DISTRIBUTED__WORKER__MEMORY__MAX_SPILL
        value: {{ trimSuffix "Gi" .Values.worker.spill | mul 900 }}MiB
    {{- include "zsr.containerPorts" . | nindent 4 }}
    {{- include "zsr.probes" . | nindent 4 }}
    {{- include "zsr.container" (list . .Values.worker) | nindent 4 }}
      - {name: spill, mountPath: /var/spill}
      {{- with include "zsr.caMount" . }}{{ nindent 6 . }}{{ end }}
{{- end }}

{{/* The operator never updates a running cluster, so changed pods get a cluster of a new name. */}}
{{- define "zsr.revision" -}}
{{ print (include "zsr.schedulerPod" .) (include "zsr.workerPod" .) | sha256sum | trunc 8 }}
{{- end }}
