{{- if .Values.operator.enabled }}
{{- $revision := include "zsr.revision" . }}
apiVersion: kubernetes.dask.org/v1
kind: DaskCluster
metadata:
  {{- include "zsr.metadata" (list . $revision) | nindent 2 }}
spec:
  scheduler:
    metadata:
      labels:
        {{- include "zsr.component" (list . "scheduler") | nindent 8 }}
      annotations:
        {{- include "zsr.scraped" . | nindent 8 }}
    spec:
      {{- include "zsr.schedulerPod" . | nindent 6 }}
    service:
      type: ClusterIP
      selector:
        dask.org/cluster-name: {{ .Release.Name }}-{{ $revision }}
        dask.org/component: scheduler
      ports:
        {{- include "zsr.servicePorts" . | nindent 8 }}
  worker:
    replicas: {{ .Values.operator.minWorkers }}
    metadata:
      labels:
        {{- include "zsr.component" (list . "worker") | nindent 8 }}
      annotations:
        {{- include "zsr.scraped" . | nindent 8 }}
    spec:
      {{- include "zsr.workerPod" . | nindent 6 }}
---
apiVersion: kubernetes.dask.org/v1
kind: DaskAutoscaler
metadata:
  {{- include "zsr.metadata" (list . $revision) | nindent 2 }}
spec:
  cluster: {{ .Release.Name }}-{{ $revision }}
  minimum: {{ .Values.operator.minWorkers }}
  maximum: {{ .Values.operator.maxWorkers }}
{{- end }}
