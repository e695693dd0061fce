{{- if not .Values.operator.enabled }}
{{- range $component := list "scheduler" "worker" }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "zsr.metadata" (list $ $component) | nindent 2 }}
spec:
  replicas: {{ eq $component "worker" | ternary $.Values.worker.replicas 1 }}
  # Two schedulers would split the cluster, and workers of two versions are refused.
  strategy: {type: Recreate}
  selector:
    matchLabels:
      {{- include "zsr.component" (list $ $component) | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "zsr.component" (list $ $component) | nindent 8 }}
      annotations:
        {{- include "zsr.scraped" $ | nindent 8 }}
    spec:
      {{- include (printf "zsr.%sPod" $component) $ | nindent 6 }}
{{- end }}
{{- end }}
