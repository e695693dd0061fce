{{- if .Values.job.experiment }}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "zsr.metadata" (list . "experiment") | nindent 2 }}
data:
  experiment.toml: {{ quote .Values.job.experiment }}
---
apiVersion: batch/v1
kind: Job
metadata:
  {{- include "zsr.metadata" (list . (include "zsr.jobSuffix" .)) | nindent 2 }}
spec:
  {{- include "zsr.jobSpec" (list . .Values.job.evaluate) | nindent 2 }}
{{- with .Values.job.schedule }}
---
apiVersion: batch/v1
kind: CronJob
metadata:
  {{- include "zsr.metadata" (list $ "refit") | nindent 2 }}
spec:
  schedule: {{ quote . }}
  timeZone: Etc/UTC
  concurrencyPolicy: Forbid
  jobTemplate:
    spec:
      {{- include "zsr.jobSpec" (list $ false) | nindent 6 }}
{{- end }}
{{- end }}
